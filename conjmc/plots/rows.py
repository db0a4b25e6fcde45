"""The rows of a `Posterior`'s model, as a plot of predictions needs them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pytensor.graph.traversal import graph_inputs

from conjmc.arrays import Array
from conjmc.results import new_data
from conjmc.results.posterior import Posterior


@dataclass(frozen=True)
class Covariate:
    """A `pm.Data` vector, or a column of a `pm.Data` table."""

    source: str
    column: int | None = None

    def read(self, inputs: Mapping[str, Array]) -> Array:
        return inputs[self.source] if self.column is None else inputs[self.source][:, self.column]


@dataclass(frozen=True)
class Rows:
    """The model's own rows of one variable.

    Attributes
    ----------
    outcomes
        The observed values, with NaN in their gaps; None if the variable is not observed.
    inputs
        The `pm.Data` that the variable's parameters read.
    index
        The labels of the rows, if the model has any.
    complete
        Whether these are the rows that the posterior absorbed. An update keeps only statistics.
    """

    outcomes: Array | None
    inputs: Mapping[str, Array]
    index: Any
    complete: bool

    @classmethod
    def of(cls, posterior: Posterior, name: str) -> "Rows":
        graph, labels = posterior._graph, posterior._labels
        variable = graph.whole(name)
        if variable.support_ndim or len(variable.axes) > 1:
            raise ValueError(f"`{name}` must have one number a row for its predictions to be drawn")
        read = set(graph_inputs(variable.parameters.values(), blockers=graph.symbols))
        inputs = {k: x for k, x in graph.constant_data().items() if graph.named_data[k] in read}
        complete = "observed_data" in posterior.sample(1, chains=1, random_seed=0)
        outcomes = graph.observed_data().get(name)
        # PyMC split it; the gaps are what follows their filling.
        if complete and name in graph.deterministics:
            gaps, point = f"{name}_unobserved", posterior._solution.any_point
            first, second = (
                graph.evaluator(point | {gaps: np.full_like(point[gaps], filling)})(
                    [graph.deterministics[name]]
                )[0]
                for filling in (0, 1)
            )
            outcomes = np.where(first == second, first, np.nan)
        dim = [*labels.dims.get(name, ()), ""][0]
        index = pd.Index(labels.coords[dim], name=dim) if dim in labels.coords else None
        return cls(None if outcomes is None else np.atleast_1d(outcomes), inputs, index, complete)


def new_inputs(posterior: Posterior, name: str, data: Mapping[str, Any]) -> dict[str, Array]:
    """`data` as the arrays that `predictive` makes of it."""
    variable = posterior._graph.whole(name)
    return new_data.checked(posterior._solution, posterior._labels, variable, data)


def covariates(
    posterior: Posterior, inputs: Mapping[str, Array], count: int | None
) -> dict[Hashable, Covariate]:
    """What could lie along the axis, by name: the inputs with `count` rows, and their columns."""
    found: dict[Hashable, Covariate] = {}
    for name, values in inputs.items():
        if values.ndim not in (1, 2) or count not in (None, len(values)):
            continue
        if values.ndim == 1:
            found[name] = Covariate(name)
            continue
        dim = [*posterior._labels.dims.get(name, ()), "", ""][1]
        columns = posterior._labels.coords.get(dim, range(values.shape[1]))
        for column, label in enumerate(columns):
            own = isinstance(label, str) and label not in inputs and label not in found
            found[str(label) if own else f"{name}[{label}]"] = Covariate(name, column)
    return found
