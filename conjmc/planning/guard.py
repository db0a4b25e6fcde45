"""Checks a plan against PyMC's own log density."""

from collections.abc import Mapping

import numpy as np
import pytensor

from conjmc.arrays import Array
from conjmc.errors import Refused, quoted
from conjmc.graph.density import Density
from conjmc.graph.model import ModelGraph
from conjmc.planning.closed_form import ClosedForm
from conjmc.planning.elimination import naming
from conjmc.planning.marginal import Marginal

_LARGE = 1_000_000


def check_exact(graph: ModelGraph, closed_form: ClosedForm) -> None:
    rng = np.random.default_rng(0)
    # The evidence is part of the identity, so one point tests it; a second is cheap insurance.
    for _ in range(1 if graph.input_size > _LARGE else 2):
        _check(graph, closed_form, {}, float(closed_form.log_evidence), rng)


def check_marginal(marginal: Marginal, points: Array) -> None:
    rng = np.random.default_rng(0)
    for point in points:
        state = marginal.at(point[None])
        values = {name: x[0, ...] for name, x in state.values.items()}
        with np.errstate(all="ignore"):
            _check(
                marginal.graph,
                state.closed_form,
                values,
                (state.log_density - state.log_jacobian)[0],
                rng,
            )


def _check(
    graph: ModelGraph,
    closed_form: ClosedForm,
    remainder: Mapping[str, Array],
    log_marginal: float,
    rng: np.random.Generator,
) -> None:
    """Bayes' rule: the joint density is the remainder's marginal times the rest's conditional."""
    probe = closed_form.probe(rng)
    point = {**probe.point, **remainder}
    joint, size = log_joint(graph, point)
    gap = joint - log_marginal - probe.log_density
    if not (np.isfinite(gap) and abs(gap) <= tolerance(size) + probe.rounding):
        raise Refused(
            point,
            f"The closed form for {quoted(point)} differs from PyMC's log density "
            f"by {gap:.3g} at a test point, so it is not used",
        )


def log_joint(graph: ModelGraph, point: Mapping[str, Array]) -> tuple[float, float]:
    """PyMC's log density of the data and the variables in `point`, and the size of its terms."""
    evaluate = graph.evaluator(point)
    total = size = 0.0
    for potential in graph.potentials.values():
        total += np.sum(evaluate([potential.symbol])[0])
    for variable in graph.variables.values():
        if variable.node is None or not (variable.observed or variable.name in point):
            continue
        with naming(variable):
            [value] = evaluate([variable.value if variable.observed else variable.symbol])
            if not value.size:
                continue
            density = Density(variable, graph)
            try:
                own, own_size = density.total(value, evaluate)
                total, size = total + own, size + own_size
            except np.linalg.LinAlgError:  # at the probe, so no fault of the input
                total = np.nan
    return float(total), size


def tolerance(size: float) -> float:
    # PyMC's densities hold their constants at the precision of floatX.
    return 1e-6 + max(1e-9, 16 * float(np.finfo(pytensor.config.floatX).eps)) * size
