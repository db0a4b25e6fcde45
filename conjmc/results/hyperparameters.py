"""The closed form as families and their hyperparameters, in PyMC's names."""

import copy
from typing import Any

import numpy as np

from conjmc.eliminate.closed_form import ClosedForm
from conjmc.eliminate.groups import FixedGroup
from conjmc.families.gamma import Gamma
from conjmc.graph.model import ModelGraph
from conjmc.numerics import sparse
from conjmc.plan import Plan

_MAX_DENSE = 2000
_FAMILIES = {"Uniform": "Beta", "Exponential": "Gamma", "HalfFlat": "Gamma"}  # of special cases


def parameters(plan: Plan) -> dict[str, dict[str, Any]]:
    graph, closed_form = plan.graph, plan.closed_form
    blocks = {name: copy.deepcopy(f.parameters()) for name, f in closed_form.families.items()}
    for name, block in blocks.items():
        variable = graph.variables[name]
        block |= {
            k: variable.to_user_axes(np.array(x))
            for k, x in block.items()
            if np.ndim(x) == len(variable.axes) > 1
        }
    for group in closed_form.groups:
        blocks[", ".join(group.forms)] = _gaussian(graph, group, closed_form)
    for part in (quadrature.marginalised for quadrature in plan.quadratures):
        remainder = ", ".join(v.name for v in part.graph.free if v.name in part.remainder)
        blocks |= {remainder: {"family": "Quadrature"}} if remainder else {}
        conjugate = part.cases[0].marginal.conjugate
        for name, prior in conjugate.priors.items():
            blocks[name] = {"family": _FAMILIES.get(prior.kind, prior.kind), "given": remainder}
        for joint in (*conjugate.groups, *conjugate.varying):
            blocks[", ".join(joint.forms)] = {"family": "MvNormal", "given": remainder}
    return blocks


def _gaussian(graph: ModelGraph, group: FixedGroup, closed_form: ClosedForm) -> dict[str, Any]:
    block = group.block
    picks = [graph.variables[name].to_user_axes(form.pick) for name, form in group.forms.items()]
    rows = sparse.stack(
        [group.local(f.matrix[p.ravel()]) for f, p in zip(group.forms.values(), picks, strict=True)]
    )
    mean, size = rows @ block.mean.ravel(), rows.shape[0]
    owners = [_as_precision(closed_form, name) for name in closed_form.slots.owners(block.slot)]
    given: dict[str, Any] = {"given": ", ".join(owners)} if owners else {}
    if owners and (len(owners) > 1 or not block.slot.all()):
        slots = block.slot[rows.indices[rows.indptr[:-1]] // block.columns.shape[1]]
        given["given_by_element"] = np.array([[*closed_form.slots.owners(x), ""][0] for x in slots])
    small, square = size <= _MAX_DENSE, size == rows.shape[1]
    if block.wishart:
        tau = block.precision.toarray() if small else block.precision.copy()
        if len(block.mean) == 1:
            return {"family": "MvNormal", "mu": mean, "tau": tau[0, 0], **given}
        mean = mean.reshape(picks[0].shape) if len(picks) == 1 else block.mean.copy()
        return {"family": "MatrixNormal", "mu": mean, "tau": tau, **given}
    tau = rows @ block.precision @ rows.T if square else block.precision.copy()
    if square and len(picks) == 1 and tau.count_nonzero() == size:
        tau = tau.diagonal().reshape(picks[0].shape)
        scale = {"tau": tau} if given else {"sigma": tau**-0.5}
        return {"family": "Normal", "mu": mean.reshape(tau.shape), **scale, **given}
    if small and not (given and square):
        return {"family": "MvNormal", "mu": mean, "cov": block.covariance(rows, size)[0], **given}
    basis = {} if square else {"basis": rows}
    tau = tau.toarray() if small else tau
    return {"family": "MvNormal", "mu": mean, "tau": tau, **basis, **given}


def _as_precision(closed_form: ClosedForm, name: str) -> str:
    family = closed_form.families[name]
    return f"1 / {name}" if isinstance(family, Gamma) and family.inverse else name
