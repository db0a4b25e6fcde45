"""What a model's evidence is the probability of, and whether another model's is of the same."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph, Variable
from conjmc.numerics.arrays import Array

# These have a density on fewer dimensions than they have values.
_SURFACES = {
    "Dirichlet": "a density on a simplex",
    "StickBreakingWeights": "a density on a simplex",
    "ZeroSumNormal": "a density given their sum",
    "Wishart": "a density of symmetric matrices",
    "LKJCorr": "a density of correlation matrices",
}
_MASS, _DENSITY = "a probability", "a density"
_SINGLE_PRECISION, _SHARE_OF_SD = 1e-7, 1e-5


@dataclass(frozen=True)
class _Observed:
    """One variable's values. If `exchangeable`, its density ignores the order of their rows."""

    name: str
    values: Array
    exchangeable: bool

    @functools.cached_property
    def ascending(self) -> Array:
        return np.sort(self.values, axis=None)

    def lines_up_with(self, other: "_Observed") -> bool:
        if _equal(self.values.ravel(), other.values.ravel()):
            return True
        if self.values.ndim == 2 and _equal(self.values.T, other.values):
            return True
        lengths = (len(x.values) for x in (self, other) if x.exchangeable)
        return any(_equal(_by_row(self.values, n), _by_row(other.values, n)) for n in lengths)


@dataclass(frozen=True)
class Observations:
    """The observed variables, and all their values in order, by what the model gives them."""

    variables: Sequence[_Observed]
    by_measure: dict[str, Array]

    @classmethod
    def of(cls, graph: ModelGraph) -> "Observations":
        variables, parts = [], dict[str, list[Array]]()
        for variable in graph.observed:
            values = graph.observed_value(variable)
            masses = np.broadcast_to(_has_mass(graph, variable, values), values.shape)
            parts.setdefault(_MASS, []).append(values[masses])
            parts.setdefault(_SURFACES.get(variable.label, _DENSITY), []).append(values[~masses])
            if values.size:
                shown = np.atleast_1d(variable.to_user_axes(values))
                variables.append(_Observed(variable.name, shown, _is_exchangeable(variable)))
        joined = {measure: np.sort(np.concatenate(arrays)) for measure, arrays in parts.items()}
        return cls(variables, {measure: x for measure, x in joined.items() if x.size})

    def difference(self, other: "Observations") -> str:
        """Why the two are not the same data; empty if they are."""
        ours, theirs = (
            Counter({k: len(x) for k, x in o.by_measure.items()}) for o in (self, other)
        )
        if ours.total() != theirs.total():
            return f"there are {ours.total():,} against {theirs.total():,}, without the gaps."
        if ours != theirs:
            return (
                f"the first gives {min(ours - theirs)} to values that the second gives "
                f"{min(theirs - ours)}."
            )
        for measure, values in self.by_measure.items():
            if not (close := _close(values, other.by_measure[measure])).all():
                place = close.argmin()
                return (
                    f"in ascending order, one has {values[place]} where the other has "
                    f"{other.by_measure[measure][place]}. To model a transformation of the data, "
                    "put it in the likelihood, as `LogNormal` does."
                )
        for observed in self.variables:
            alike = [x for x in other.variables if _equal(observed.ascending, x.ascending)]
            if alike and not any(map(observed.lines_up_with, alike)):
                return (
                    f"`{observed.name}` and `{alike[0].name}` hold them in another order, and the "
                    "order matters to both models. Give them the rows in the same order."
                )
        return ""


def _has_mass(graph: ModelGraph, variable: Variable, values: Array) -> Array:
    """Where the likelihood is a probability, not a density."""
    assert variable.node is not None
    if variable.label == "Censored" and not variable.discrete:
        # A bound that is itself unknown equals no value.
        bounds = [x for x in variable.node.inputs[1:3] if not free_ancestors(graph, [x])]
        at_bounds = (values == bound for bound in graph.evaluator()(bounds))
        return functools.reduce(np.logical_or, at_bounds, np.zeros((), dtype=bool))
    return np.asarray(variable.discrete | ((variable.label == "Hurdle") & (values == 0)))


def _is_exchangeable(variable: Variable) -> bool:
    if variable.distribution is None or variable.axes != tuple(sorted(variable.axes)):
        return False
    batch = len(variable.axes) - variable.support_ndim
    pairs = zip(variable.parameters.values(), variable.distribution.core_ndims, strict=True)
    return batch > 0 and all(
        x.type.ndim - core < batch or x.type.broadcastable[0] for x, core in pairs
    )


def _by_row(values: Array, count: int) -> Array:
    rows = values.reshape(count, -1)
    return np.asarray(rows[np.lexsort(rows.T)])


def _equal(first: Array, second: Array) -> bool:
    return first.shape == second.shape and bool(_close(first, second).all())


def _close(first: Array, second: Array) -> Array:
    """Equal, but for a rounding to float32 that is slight beside the sd of the values."""
    tolerance = _SINGLE_PRECISION * np.abs(first) * (first.dtype.kind == "f")
    tolerance = np.minimum(tolerance, _SHARE_OF_SD * (first.std() or np.inf))
    return np.asarray(np.abs(first - second) <= tolerance)
