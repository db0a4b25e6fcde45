"""The closed form as hyperparameters, and as text."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy

from conjmc import sparse
from conjmc.families.gamma import Gamma
from conjmc.graph.model import ModelGraph
from conjmc.planning.closed_form import ClosedForm, GaussianGroup

_MAX_DENSE = 2000


def parameters(graph: ModelGraph, closed_form: ClosedForm) -> dict[str, dict[str, Any]]:
    blocks = {name: copy.deepcopy(f.parameters()) for name, f in closed_form.families.items()}
    for group in closed_form.groups:
        blocks[", ".join(group.forms)] = _gaussian(group, closed_form)
    for name, block in blocks.items():
        variable = graph.variables.get(name)
        if (
            variable
            and block["family"] != "MvNormal"
            and variable.axes != tuple(sorted(variable.axes))
        ):
            for key, value in block.items():
                block[key] = (
                    value.transpose(variable.axes) if isinstance(value, np.ndarray) else value
                )
    return blocks


def _gaussian(group: GaussianGroup, closed_form: ClosedForm) -> dict[str, Any]:
    block, forms = group.block, list(group.forms.values())
    rows = sparse.stack([group.local(form.matrix) for form in forms])
    given = closed_form.slots.owners(block.slot)
    mean = rows @ block.mean.ravel()
    condition = (
        {"given": ", ".join(_as_precision(closed_form, name) for name in given)} if given else {}
    )
    if block.wishart:
        tau = block.precision.toarray() if len(block.mean) <= _MAX_DENSE else block.precision
        single = len(block.mean) == 1
        mu, tau = (block.mean[0], tau[0, 0]) if single else (block.mean, tau)
        return {
            "family": "MvNormal" if single else "MatrixNormal",
            "mu": mu.copy(),
            "tau": tau,
            **condition,
        }
    square = rows.shape[0] == rows.shape[1]
    if square and len(forms) == 1 and block.precision.count_nonzero() == len(mean):
        tau = block.precision.diagonal().reshape(forms[0].shape)
        spread = {"tau": tau} if given else {"sigma": tau**-0.5}
        return {"family": "Normal", "mu": mean.reshape(forms[0].shape), **spread, **condition}
    if len(mean) <= _MAX_DENSE and not (given and square):
        return {
            "family": "MvNormal",
            "mu": mean,
            "cov": block.covariance(rows, len(mean))[0],
            **condition,
        }
    tau = block.precision.toarray() if len(mean) <= _MAX_DENSE else block.precision.copy()
    basis = {} if square else {"basis": rows}
    return {"family": "MvNormal", "mu": mean, "tau": tau, **basis, **condition}


def _as_precision(closed_form: ClosedForm, name: str) -> str:
    family = closed_form.families[name]
    return f"1 / {name}" if isinstance(family, Gamma) and family.inverse else name


def describe(blocks: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    return {name: _call(**block) for name, block in blocks.items()}


def _call(family: str, given: str = "", **hyperparameters: Any) -> str:
    texts = {key: _short(value) for key, value in hyperparameters.items()}
    if given:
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
