"""Rejects data and fixed parameters that no value of the free variables could make valid."""

import contextlib

import numpy as np

from conjmc.eliminate.parsed import ParsedVariable
from conjmc.families.support import check_support, require
from conjmc.forms.algebra import shape_of
from conjmc.forms.base import Form, Unsupported
from conjmc.graph.density.forward import can_draw
from conjmc.graph.density.variable import Density
from conjmc.graph.distributions import is_builtin
from conjmc.graph.model import ModelGraph, Variable
from conjmc.numerics.arrays import Array


def check_parameters(parsed: ParsedVariable) -> None:
    variable, graph = parsed.variable, parsed.graph
    if variable.node is None or (
        variable.distribution is None and (variable.parents or not can_draw(variable, graph))
    ):
        return
    density = Density(variable, graph)
    if variable.distribution is None:
        inputs = graph.evaluator()(density.inputs)
    else:
        inputs = [None if isinstance(x, Form) else x for x in parsed.parameters.values()]
        for name, values in parsed.constants.items():
            if not np.isfinite(values).all():
                raise ValueError(
                    f"invalid `{name}`: it is not finite, or comes from a value out of range"
                )
    if broken := density.broken_condition(inputs):
        broken = broken.replace("posdef", "a symmetric, positive definite")
        raise ValueError(f"invalid parameters: it needs {broken}")


def check_data(parsed: ParsedVariable, y: Array, partial: bool) -> None:
    variable, known = parsed.variable, parsed.constants
    check_uncast(parsed.graph, variable)
    if partial:  # the cells are a flat list, which the parameters do not line up with
        check_support(variable.kind, y, {})
        return
    if variable.kind == "Categorical":
        with contextlib.suppress(Unsupported):
            known["width"] = np.asarray(shape_of(parsed.parameters["p"])[-1])
    if variable.kind == "ZeroSumNormal":
        for axis in range(-variable.support_ndim, 0):
            require(y, np.abs(y.mean(axis, keepdims=True)) <= 1e-9, "values that sum to zero")
    check_support(variable.kind, y, known)
    if variable.distribution is None and y.size and not variable.support_ndim:
        _check_by_formula(parsed, y)


def check_uncast(graph: ModelGraph, variable: Variable) -> None:
    if (uncast := graph.uncast_data(variable)) is not None:
        require(uncast, uncast == np.round(uncast), "whole numbers")


def _check_by_formula(parsed: ParsedVariable, y: Array) -> None:
    graph, variable = parsed.graph, parsed.variable
    if variable.node is None or not is_builtin(variable.node.op):
        return
    density, free = Density(variable, graph), {v.symbol for v in graph.free}
    values = [None if s in free else graph.evaluator()([s])[0] for s in density.inputs]
    require(y, ~density.ruled_out(y, values), "within its support")
