"""The user's start values, from a variable's `initval` and from `initvals`, as arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt

from conjmc.errors import quoted
from conjmc.graph.model import ModelGraph
from conjmc.numerics.arrays import Array, Shape


def start_values(
    graph: ModelGraph, shapes: Mapping[str, Shape], overrides: Mapping[str, Any] | None = None
) -> dict[str, Array]:
    """The start values that were given, untransformed and laid out as their symbols are."""
    values: dict[str, Array] = {}
    for variable in graph.free:
        name = variable.name
        given = (overrides or {}).get(name, variable.initval)
        if given is None or isinstance(given, str):  # a strategy, such as "prior"
            continue
        try:
            [value] = graph.evaluator(values)([pt.as_tensor(given).astype(variable.symbol.dtype)])
            if value.ndim == len(variable.axes):
                value = variable.from_user_axes(value)
            values[name] = np.broadcast_to(value, shapes.get(name, value.shape))
        except (NotImplementedError, TypeError, ValueError) as error:
            # An `initval` goes stale when the data changes its shape, and a transformed value may
            # depend on variables that have none.
            if name in (overrides or {}) and not hasattr(given, "owner"):
                raise _unusable(name, error) from None
    return values


def starts_by_chain(
    model: Any, graph: ModelGraph, shapes: Mapping[str, Shape], initvals: Any, chains: int
) -> list[dict[str, Array]]:
    """Each chain's start values. As in `pm.sample`, `initvals` is None, a dict or a list."""
    if initvals is None or isinstance(initvals, Mapping):
        return [start_values(graph, shapes, _by_name(model, initvals))] * chains
    if not isinstance(initvals, Sequence) or len(initvals) != chains:
        raise ValueError(f"`initvals` must be a dict, or a list of one for each of {chains} chains")
    return [start_values(graph, shapes, _by_name(model, start)) for start in initvals]


def _by_name(model: Any, start: Any) -> dict[str, Any]:
    """Transformed values, such as that of `sigma_log__`, become expressions for the variables'."""
    if start is None:
        return {}
    if not isinstance(start, Mapping):
        raise ValueError(f"`initvals` must hold dicts, not a {type(start).__name__}")
    transformed = {model.rvs_to_values[rv].name: rv for rv in model.free_RVs}
    given = {str(getattr(key, "name", key)): value for key, value in start.items()}
    if unknown := given.keys() - model.named_vars.keys() - transformed.keys():
        raise ValueError(f"`initvals` names {quoted(unknown)}, which the model lacks")
    for name in given.keys() - model.named_vars.keys():
        rv = transformed[name]
        try:
            value = model.rvs_to_values[rv].type.filter_variable(np.asarray(given[name], rv.dtype))
        except (TypeError, ValueError) as error:
            raise _unusable(name, error) from None
        given.setdefault(rv.name, model.rvs_to_transforms[rv].backward(value, *rv.owner.inputs))
    return given


def _unusable(name: str, error: Exception) -> ValueError:
    return ValueError(f"`initvals` has no usable value for `{name}`: {error}")
