"""All that the plots read from the private attributes of a `Posterior` or of an estimator."""

from typing import Any

from conjmc.data.codes import Reading
from conjmc.graph.model import ModelGraph
from conjmc.numerics.arrays import Array
from conjmc.plan import Plan
from conjmc.results import new_data
from conjmc.results.posterior import Posterior
from conjmc.results.tree import Labels


def model_of(posterior: Posterior) -> tuple[ModelGraph, Labels]:
    return posterior._graph, posterior._labels


def plan_of(posterior: Posterior) -> Plan:
    return posterior._plan


def holds_rows(posterior: Posterior) -> bool:
    """Whether its data is the model's own rows, not statistics that it has absorbed."""
    return posterior._statistics is None


def new_inputs(
    posterior: Posterior, name: str, data: Any, numbers: Reading | None
) -> dict[str, Array]:
    """`data` as the arrays that `predictive` makes of it, in which an index holds positions."""
    plan, variable = posterior._plan, posterior._graph.whole(name)
    return new_data.checked(plan, posterior._labels, posterior._columns, variable, data, numbers)


def columns_by_view(estimator: Any) -> list[tuple[Any, Array]]:
    """The labels and the standard deviations of each view's columns."""
    sds = [estimator._stacking.spread[span] for span in estimator._stacking.views]
    return list(zip(estimator._labels, sds, strict=True))
