"""The rows of a `Posterior`'s model, as a plot of predictions needs them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.traversal import ancestors, graph_inputs

from conjmc.data.alignment import picked_coord
from conjmc.data.codes import Reading, as_positions
from conjmc.data.containers import unwrap
from conjmc.data.labels import Coord, listed
from conjmc.graph.model import Variable
from conjmc.graph.rows.axes import Tracer
from conjmc.graph.rows.inputs import Levels, index_levels, parameters_of
from conjmc.numerics.arrays import Array
from conjmc.results import new_data
from conjmc.results.posterior import Posterior
from conjmc.results.tree import Labels

_OF_TRIALS = ("Binomial", "BetaBinomial", "Multinomial")


@dataclass(frozen=True)
class Covariate:
    """A vector among the inputs, or a column of a table. An index has the labels of `levels`."""

    source: str
    column: int | None = None
    levels: Any = None

    def read(self, inputs: Mapping[str, Array]) -> Array:
        return inputs[self.source] if self.column is None else inputs[self.source][:, self.column]


@dataclass(frozen=True)
class Axis:
    """Where the predictions lie, and where the model's own rows do, if that is known.

    With `levels`, these are positions among those labels of groups. An axis without a label has
    one group, of all rows.
    """

    label: str
    predicted: Any
    observed: Any
    levels: Any = None

    def shown(self, places: Any) -> Any:
        return places if self.levels is None else np.asarray(self.levels)[places]


@dataclass(frozen=True)
class Rows:
    """The model's own rows of one variable.

    Attributes
    ----------
    outcomes
        The observed values, with NaN in their gaps; None if the variable is not observed.
    inputs
        The `pm.Data` that the variable's parameters read. If none of it is a covariate, also the
        plain arrays that are indexes, by the name of the dim that they pick from.
    levels
        The labels that each index among the inputs picks from.
    trials
        The inputs that give nothing but the number of trials.
    index
        The labels of the rows, if the model has any.
    complete
        Whether these are the rows that the posterior absorbed. An update keeps only statistics.
    """

    outcomes: Array | None
    inputs: Mapping[str, Array]
    levels: Mapping[str, Any]
    trials: frozenset[str]
    index: Any
    complete: bool

    @classmethod
    def of(cls, posterior: Posterior, name: str) -> "Rows":
        graph, labels = posterior._graph, posterior._labels
        variable = graph.whole(name)
        if len(variable.axes) > 1 + (variable.kind == "Multinomial") or (
            variable.support_ndim and variable.kind != "Multinomial"
        ):
            raise ValueError(f"`{name}` must have one number a row for its predictions to be drawn")
        complete = "observed_data" in posterior.sample(1, chains=1, random_seed=0)
        outcomes = graph.observed_data().get(name)
        # PyMC split it; the gaps are what follows their filling.
        if complete and name in graph.deterministics:
            gaps, point = f"{name}_unobserved", posterior._plan.any_point
            first, second = (
                graph.evaluator(point | {gaps: np.full_like(point[gaps], filling)})(
                    [graph.deterministics[name]]
                )[0]
                for filling in (0, 1)
            )
            outcomes = np.where(first == second, first, np.nan)
        dim = (
            [*labels.dims.get(name, ()), ""][0]
            if len(variable.axes) > variable.support_ndim
            else ""
        )
        index = pd.Index(labels.coords[dim], name=dim) if dim in labels.coords else None
        if outcomes is not None:
            outcomes = np.array(outcomes, ndmin=1 + variable.support_ndim)
        count = None if outcomes is None else len(outcomes)
        return cls(outcomes, *_inputs(posterior, variable, count), index, complete)


def _inputs(
    posterior: Posterior, variable: Variable, count: int | None
) -> tuple[dict[str, Array], dict[str, Any], frozenset[str]]:
    """The `inputs`, `levels` and `trials` of `Rows`."""
    graph, symbols = posterior._graph, parameters_of(variable)
    read = set(graph_inputs(symbols, blockers=graph.symbols))
    inputs = {k: x for k, x in graph.constant_data().items() if graph.named_data[k] in read}
    n = variable.parameters["n"] if variable.kind in _OF_TRIALS else None
    rest = set(graph_inputs([x for x in symbols if x is not n], blockers=graph.symbols))
    trials = frozenset(name for name in inputs if graph.named_data[name] not in rest)
    picked = index_levels(graph, variable, posterior._plan.any_point)
    levels = {
        name: _labels_of(picked[graph.named_data[name]], posterior._labels)
        for name in inputs
        if graph.named_data[name] in picked
    }
    if not any(x.shape[:1] == (count,) for name, x in inputs.items() if name not in trials):
        for symbol in (x for x in picked if x in rest and x not in graph.named_data.values()):
            if (values := np.asarray(getattr(symbol, "data", 0))).shape == (count,):
                labels = _labels_of(picked[symbol], posterior._labels)
                if (name := labels.name or "group") not in graph.named_data:
                    inputs[name], levels[name] = values, labels
    return inputs, levels, trials


def categories(posterior: Posterior, name: str) -> Any:
    """The labels of what a variable chooses among; None if it is a quantity."""
    graph, variable = posterior._graph, posterior._graph.whole(name)
    if variable.kind == "Bernoulli":
        return pd.RangeIndex(2)
    if variable.kind not in ("Categorical", "Multinomial"):
        return None
    p = variable.parameters["p"]
    tracer = Tracer(graph, [p], posterior._plan.any_point)
    count = tracer.shape(p)[-1]
    passed = tracer.trace([(p, p.ndim - 1)], count).passed
    named = [(name, len(variable.axes) - 1)] if variable.support_ndim else []
    for symbol, axis in passed:
        named += [(key, axis) for key, x in graph.deterministics.items() if x is symbol]
        named += [(v.name, v.axes.index(axis)) for v in graph.free if v.symbol is symbol]
    return _labels_of((count, named), posterior._labels)


def trials(posterior: Posterior, name: str, new: Mapping[str, Array]) -> Array | None:
    """The number of trials of each predicted row, if the variable counts successes."""
    variable = posterior._graph.whole(name)
    if variable.kind not in _OF_TRIALS:
        return None
    n, graph = variable.parameters["n"], posterior._graph.with_data(new)
    if not graph.symbols.difference(graph.observations).isdisjoint(ancestors([n])):
        return None
    return np.ravel(graph.evaluator()([n])[0])


def positions(name: str, values: Any, labels: Any, numbers: Reading | None) -> Array:
    """Where `values` lie among `labels`, as in a batch; -1 where they are missing."""
    found = as_positions(name, unwrap(values, name), Coord(labels, labels.name or name), numbers)
    if len(unknown := found[~np.isnan(found) & ~np.isin(found, range(len(labels)))]):
        raise ValueError(f"`observed` has {unknown[0]:g} for `{name}`, which has {listed(labels)}")
    return np.asarray(np.nan_to_num(found, nan=-1), dtype=int)


def _labels_of(levels: Levels, labels: Labels) -> Any:
    coord = picked_coord(levels, labels.coords, labels.dims)
    return pd.RangeIndex(levels[0]) if coord is None else coord.index.rename(coord.dim)


def new_inputs(
    posterior: Posterior, name: str, data: Any, numbers: Reading | None
) -> dict[str, Array]:
    """`data` as the arrays that `predictive` makes of it, in which an index holds positions."""
    plan, variable = posterior._plan, posterior._graph.whole(name)
    return new_data.checked(plan, posterior._labels, posterior._columns, variable, data, numbers)


def covariates(posterior: Posterior, rows: Rows) -> dict[Hashable, Covariate]:
    """What could lie along the axis, by name: the inputs that vary by row, and their columns."""
    found: dict[Hashable, Covariate] = {}
    inputs, count = rows.inputs, None if rows.outcomes is None else len(rows.outcomes)
    for name, values in inputs.items():
        if values.ndim not in (1, 2) or count not in (None, len(values)):
            continue
        if values.ndim == 1:
            found[name] = Covariate(name, levels=rows.levels.get(name))
            continue
        dim = [*posterior._labels.dims.get(name, ()), "", ""][1]
        columns = posterior._labels.coords.get(dim, range(values.shape[1]))
        for column, label in enumerate(columns):
            own = isinstance(label, str) and label not in inputs and label not in found
            found[str(label) if own else f"{name}[{label}]"] = Covariate(name, column)
    return found
