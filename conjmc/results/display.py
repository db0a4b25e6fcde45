"""The closed form as hyperparameters, and as text."""

import copy
from typing import Any

import numpy as np
import scipy

from conjmc import sparse
from conjmc.families.gamma import Gamma
from conjmc.graph.model import ModelGraph
from conjmc.planning.closed_form import ClosedForm
from conjmc.planning.groups import FixedGroup
from conjmc.results import markup
from conjmc.solvers.solution import Solution

_MAX_DENSE = 2000
_BLOCKS_AS_TEXT = 30
_LONGEST_NAMES = 60
_NUMERICAL = "by quadrature"


def parameters(solution: Solution) -> dict[str, dict[str, Any]]:
    graph, closed_form = solution.graph, solution.plan.closed_form
    blocks = {name: copy.deepcopy(f.parameters()) for name, f in closed_form.families.items()}
    for name, block in blocks.items():
        axes = graph.variables[name].axes
        block |= {
            k: np.array(x).transpose(axes) for k, x in block.items() if np.ndim(x) == len(axes) > 1
        }
    for group in closed_form.groups:
        blocks[", ".join(group.forms)] = _gaussian(graph, group, closed_form)
    for part in (quadrature.part for quadrature in solution.quadratures):
        remainder = ", ".join(v.name for v in part.graph.free if v.name in part.remainder)
        blocks |= {remainder: {"family": "Quadrature"}} if remainder else {}
        conjugate = part.cases[0].marginal.conjugate
        for name, prior in conjugate.priors.items():
            family = {"Uniform": "Beta", "Exponential": "Gamma", "HalfFlat": "Gamma"}.get(
                prior.kind, prior.kind
            )
            blocks[name] = {"family": family, "given": remainder}
        for joint in (*conjugate.groups, *conjugate.varying):
            blocks[", ".join(joint.forms)] = {"family": "MvNormal", "given": remainder}
    return blocks


def _gaussian(graph: ModelGraph, group: FixedGroup, closed_form: ClosedForm) -> dict[str, Any]:
    block = group.block
    picks = [form.pick.transpose(graph.variables[name].axes) for name, form in group.forms.items()]
    rows = sparse.stack(
        [group.local(f.matrix[p.ravel()]) for f, p in zip(group.forms.values(), picks, strict=True)]
    )
    mean, size = rows @ block.mean.ravel(), rows.shape[0]
    owners = [_as_precision(closed_form, name) for name in closed_form.slots.owners(block.slot)]
    given = {"given": ", ".join(owners)} if owners else {}
    if owners and (len(owners) > 1 or not block.slot.all()):
        scales = [
            [*closed_form.slots.owners(slot), ""][0]
            for slot in block.slot[rows.indices[rows.indptr[:-1]] // block.columns.shape[1]]
        ]
        given["given_by_element"] = np.array(scales)  # type: ignore[assignment]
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
        return {
            "family": "Normal",
            "mu": mean.reshape(tau.shape),
            **({"tau": tau} if given else {"sigma": tau**-0.5}),
            **given,
        }
    if small and not (given and square):
        return {"family": "MvNormal", "mu": mean, "cov": block.covariance(rows, size)[0], **given}
    basis = {} if square else {"basis": rows}
    return {
        "family": "MvNormal",
        "mu": mean,
        "tau": tau.toarray() if small else tau,
        **basis,
        **given,
    }


def _as_precision(closed_form: ClosedForm, name: str) -> str:
    family = closed_form.families[name]
    return f"1 / {name}" if isinstance(family, Gamma) and family.inverse else name


def as_text(solution: Solution) -> str:
    lines = [
        f"  {name} ~ {text}" if text != _NUMERICAL else f"  {name}: {text}"
        for name, text in _describe(solution)
    ]
    if len(lines) > _BLOCKS_AS_TEXT:
        shown = _BLOCKS_AS_TEXT - 10
        lines[shown:] = [f"  and {len(lines) - shown} more"]
    return "\n".join([f"Posterior, {solution.route} route", *lines, *_hint(solution)])


def as_html(solution: Solution) -> str:
    rows = [[markup.code(name), markup.text(text)] for name, text in _describe(solution)]
    return markup.block(
        f"<p>Posterior, <b>{solution.route}</b> route</p>",
        markup.table(["variable", "distribution"], rows),
        *(f"<p>{markup.prose(hint)}</p>" for hint in _hint(solution)),
    )


def _describe(solution: Solution) -> list[tuple[str, str]]:
    lines = [(_abridged(name), _call(**block)) for name, block in parameters(solution).items()]
    # They are in no block, but a reader would miss them.
    for variable in solution.plan.forward:
        given = f" given {_abridged(', '.join(sorted(variable.parents)))}" * bool(variable.parents)
        lines.append((variable.name, f"{variable.label}{given}, as in the prior"))
    return lines


def _hint(solution: Solution) -> list[str]:
    return ["For means and intervals, call `.summary()`."] if solution.quadratures else []


def _abridged(names: str) -> str:
    """The first few names of a joint block."""
    parts = names.split(", ")
    if len(names) <= _LONGEST_NAMES or len(parts) < 6:
        return names
    return f"{', '.join(parts[:4])} and {len(parts) - 4} more"


def _call(family: str, given: str = "", **hyperparameters: Any) -> str:
    given = _abridged(given)
    if not hyperparameters:
        return f"{family} given {given}" if given else _NUMERICAL
    texts = {key: _short(value) for key, value in hyperparameters.items()}
    if given and "given_by_element" not in texts:
        key, operator = ("tau", "*") if "tau" in texts else ("cov", "/")
        texts[key] += f" {operator} ({given})" if " " in given else f" {operator} {given}"
    return f"{family}({', '.join(f'{key}={text}' for key, text in texts.items())})"


def _short(value: Any) -> str:
    if scipy.sparse.issparse(value) or (np.ndim(value) > 1 and value.size > 9):
        return f"<{' x '.join(map(str, value.shape))}>"
    formatter: Any = {"float_kind": "{:.6g}".format}
    text = np.array2string(
        np.asarray(value), separator=", ", threshold=9, edgeitems=2, formatter=formatter
    )
    return " ".join(text.split())
