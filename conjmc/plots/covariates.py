"""The rows of a `Posterior`'s model: outcomes, covariates and groups, for `plot_predictive`."""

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
from conjmc.graph.rows.axes import Tracer
from conjmc.graph.rows.inputs import Levels, index_levels, parameters_of
from conjmc.numerics.arrays import Array
from conjmc.plots.internals import holds_rows, model_of, plan_of
from conjmc.results.posterior import Posterior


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
    """A horizontal axis: the places of the predictions, and of the model's rows if known.

    With `levels`, these are positions among those labels of groups. An axis without a label has
    one group, of all rows.
    """

    label: str
    predicted: Any
    observed: Any
    levels: Any = None

    def shown(self, places: Any) -> Any:
        return places if self.levels is None else np.asarray(self.levels)[places]


class ModelRows:
    """The model's rows of one variable.

    Attributes
    ----------
    outcomes
        The observed values, with NaN in their gaps; None if the variable is not observed.
    inputs
        The `pm.Data` that the variable's parameters read. If none of it is a covariate, also the
        plain arrays that are indexes, by the name of the dim that they pick from.
    levels
        The labels that each index among the inputs picks from.
    trial_inputs
        The inputs that give nothing but the number of trials.
    index
        The labels of the rows, if the model has any.
    complete
        Whether these are the rows that the posterior absorbed. An update keeps only statistics.
    """

    def __init__(self, posterior: Posterior, name: str) -> None:
        self.graph, self._labels = graph, labels = model_of(posterior)
        self.variable = variable = graph.whole(name)
        if len(variable.axes) > 1 + (variable.kind == "Multinomial") or (
            variable.support_ndim and variable.kind != "Multinomial"
        ):
            raise ValueError(f"`{name}` must have one number a row for its predictions to be drawn")
        self._name, self._point = name, plan_of(posterior).any_point
        self.complete = holds_rows(posterior)
        self.outcomes = self._read_outcomes()
        self._count = None if self.outcomes is None else len(self.outcomes)
        has_rows = len(variable.axes) > variable.support_ndim
        dim = [*labels.dims.get(name, ()), ""][0] if has_rows else ""
        self.index: Any = pd.Index(labels.coords[dim], name=dim) if dim in labels.coords else None
        self.inputs, self.levels, self.trial_inputs = self._read_inputs()

    def covariates(self) -> dict[Hashable, Covariate]:
        """What could lie along the axis, by name: inputs that vary by row, and their columns."""
        by_name: dict[Hashable, Covariate] = {}
        for name, values in self.inputs.items():
            if values.ndim not in (1, 2) or self._count not in (None, len(values)):
                continue
            if values.ndim == 1:
                by_name[name] = Covariate(name, levels=self.levels.get(name))
                continue
            dim = [*self._labels.dims.get(name, ()), "", ""][1]
            for column, label in enumerate(self._labels.coords.get(dim, range(values.shape[1]))):
                is_unique = isinstance(label, str) and label not in {*self.inputs, *by_name}
                by_name[str(label) if is_unique else f"{name}[{label}]"] = Covariate(name, column)
        return by_name

    def categories(self) -> Any:
        """The labels of what the variable chooses among; None if it is a quantity."""
        graph, variable = self.graph, self.variable
        if variable.kind == "Bernoulli":
            return pd.RangeIndex(2)
        if variable.kind not in ("Categorical", "Multinomial"):
            return None
        p = variable.parameters["p"]
        tracer = Tracer(graph, [p], self._point)
        count = tracer.shape(p)[-1]
        named = [(self._name, len(variable.axes) - 1)] if variable.support_ndim else []
        for symbol, axis in tracer.trace([(p, p.ndim - 1)], count).passed:
            named += [(key, axis) for key, x in graph.deterministics.items() if x is symbol]
            named += [(v.name, v.axes.index(axis)) for v in graph.free if v.symbol is symbol]
        return self._labels_of((count, named))

    def trials(self, new: Mapping[str, Array]) -> Array | None:
        """The number of trials of each predicted row, if the variable counts successes."""
        if (n := self.variable.trials) is None:
            return None
        graph = self.graph.with_data(new)
        if not graph.symbols.difference(graph.observations).isdisjoint(ancestors([n])):
            return None
        return np.ravel(graph.evaluator()([n])[0])

    def _read_outcomes(self) -> Array | None:
        graph, name, point = self.graph, self._name, self._point
        values = graph.observed_data().get(name)
        # PyMC split it; the gaps are what follows their filling.
        if self.complete and name in graph.deterministics:
            gaps, whole = f"{name}_unobserved", [graph.deterministics[name]]
            [first], [second] = (
                graph.evaluator(point | {gaps: np.full_like(point[gaps], x)})(whole) for x in (0, 1)
            )
            values = np.where(first == second, first, np.nan)
        return None if values is None else np.array(values, ndmin=1 + self.variable.support_ndim)

    def _read_inputs(self) -> tuple[dict[str, Array], dict[str, Any], set[str]]:
        graph, variable, shape = self.graph, self.variable, (self._count,)
        symbols, data = parameters_of(variable), graph.named_data
        read = set(graph_inputs(symbols, blockers=graph.symbols))
        inputs = {name: x for name, x in graph.constant_data().items() if data[name] in read}
        n = variable.trials
        rest = set(graph_inputs([x for x in symbols if x is not n], blockers=graph.symbols))
        trials = {name for name in inputs if data[name] not in rest}
        picked = index_levels(graph, variable, self._point)
        levels = {k: self._labels_of(picked[data[k]]) for k in inputs if data[k] in picked}
        if not any(x.shape[:1] == shape for name, x in inputs.items() if name not in trials):
            for symbol in (x for x in picked if x in rest and x not in data.values()):
                if (values := np.asarray(getattr(symbol, "data", 0))).shape == shape:
                    labels = self._labels_of(picked[symbol])
                    if (name := labels.name or "group") not in data:
                        inputs[name], levels[name] = values, labels
        return inputs, levels, trials

    def _labels_of(self, levels: Levels) -> Any:
        coord = picked_coord(levels, self._labels.coords, self._labels.dims)
        return pd.RangeIndex(levels[0]) if coord is None else coord.index.rename(coord.dim)


def positions(name: str, values: Any, labels: Any, numbers: Reading | None) -> Array:
    """Where `values` lie among `labels`, as in a batch; -1 where they are missing."""
    codes = as_positions(name, unwrap(values, name), Coord(labels, labels.name or name), numbers)
    if len(unknown := codes[~np.isnan(codes) & ~np.isin(codes, range(len(labels)))]):
        raise ValueError(f"`observed` has {unknown[0]:g} for `{name}`, which has {listed(labels)}")
    return np.asarray(np.nan_to_num(codes, nan=-1), dtype=int)
