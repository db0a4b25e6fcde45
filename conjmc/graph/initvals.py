"""The user's start values, from a variable's `initval` and from `initvals`, as arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.initial_point import convert_str_to_rv_dict

from conjmc.arrays import Array, Shape
from conjmc.graph.model import ModelGraph


def start_values(
    graph: ModelGraph, shapes: Mapping[str, Shape], overrides: Mapping[str, Any] | None = None
) -> dict[str, Array]:
    """Of the variables that have one: untransformed, and laid out as their symbols are."""
    values: dict[str, Array] = {}
    for variable in graph.free:
        name = variable.name
        given = (overrides or {}).get(name, variable.initval)
        if given is None or isinstance(given, str):  # a strategy, such as "prior"
            continue
        try:
            [value] = graph.evaluator(values)([pt.as_tensor(given).astype(variable.symbol.dtype)])
            if value.ndim == len(variable.axes):
                value = value.transpose(np.argsort(variable.axes))
            values[name] = np.broadcast_to(value, shapes.get(name, value.shape))
        except (NotImplementedError, TypeError, ValueError) as error:
            # An `initval` goes stale when the data changes its shape, and a transformed value may
            # depend on variables that have none.
            if name in (overrides or {}) and not hasattr(given, "owner"):
                raise ValueError(f"`initvals` has no usable value for `{name}`: {error}") from None
    return values


def starts_by_chain(
    model: Any, graph: ModelGraph, shapes: Mapping[str, Shape], initvals: Any, chains: int
) -> list[dict[str, Array]]:
    """`initvals` is as in `pm.sample`: None, a dict, or one of those for each chain."""
    if initvals is None or isinstance(initvals, Mapping):
        return [start_values(graph, shapes, _by_name(model, initvals))] * chains
    if not isinstance(initvals, Sequence) or len(initvals) != chains:
        raise ValueError(f"`initvals` must be a dict, or a list of one for each of {chains} chains")
    return [start_values(graph, shapes, _by_name(model, start)) for start in initvals]


def _by_name(model: Any, start: Mapping[Any, Any] | None) -> dict[str, Any]:
    try:
        return {rv.name: x for rv, x in convert_str_to_rv_dict(model, start or {}).items()}
    except KeyError as error:
        raise ValueError(f"`initvals` names `{error.args[0]}`, which the model lacks") from None
    except AttributeError:
        raise ValueError("`initvals` must hold dicts, keyed by the model's variables") from None
