"""Checks a plan against PyMC's own log density."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pytensor

from conjmc.eliminate.closed_form import ClosedForm
from conjmc.eliminate.elimination import naming
from conjmc.eliminate.gaussian_terms import precision_of
from conjmc.eliminate.marginal import Marginal
from conjmc.errors import FAILURES, Kind, Refused, quoted
from conjmc.graph.density.logp import Aliases, as_compiled, own_logp
from conjmc.graph.density.variable import Density
from conjmc.graph.evaluate.interpreter import leaf_value, run
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.walk import Walker
from conjmc.numerics import dense
from conjmc.numerics.arrays import Array

_LARGE = 1_000_000


def agrees(gap: float, size: float, rounding: float = 0.0) -> bool:
    """Whether a `gap` from PyMC's log density is rounding error, in terms of this total `size`."""
    # PyMC's densities hold their constants at the precision of floatX.
    relative = max(1e-9, 16 * float(np.finfo(pytensor.config.floatX).eps))
    return bool(np.isfinite(gap) and abs(gap) <= 1e-6 + relative * size + rounding)


def mismatch(names: Iterable[str], subject: str, gap: float) -> Refused:
    reason = f"{subject} differs from PyMC's log density by {gap:.3g} at a test point"
    return Refused(names, f"{reason}, so it is not used", kind=Kind.GUARD)


def check_density(
    graph: ModelGraph, points: Sequence[Mapping[str, Array]], logps: Iterable[float], subject: str
) -> None:
    """Raise `Refused` unless `logps` are PyMC's log density at the `points`, up to a constant."""
    joints, sizes = zip(*(log_joint(graph, point) for point in points), strict=True)
    gap = float(np.ptp(np.subtract(joints, list(logps))))
    if not agrees(gap, max(sizes)):
        raise mismatch((variable.name for variable in graph.free), subject, gap)


def points_for(graph: ModelGraph) -> int:
    """One point tests a density that has its constant; a second is cheap insurance."""
    return 1 if graph.input_size > _LARGE else 2


def check_exact(graph: ModelGraph, closed_form: ClosedForm) -> None:
    rng = np.random.default_rng(0)
    for _ in range(points_for(graph)):
        _check(graph, closed_form, {}, float(closed_form.log_evidence), rng)


def check_marginal(marginal: Marginal, points: Array) -> None:
    rng = np.random.default_rng(0)
    for point in points:
        state = marginal.at(point[None])
        values = {name: x[0, ...] for name, x in state.values.items()}
        with np.errstate(all="ignore"):
            [log_marginal] = state.log_density - state.log_jacobian
            _check(marginal.graph, state.closed_form, values, log_marginal, rng)


def _check(
    graph: ModelGraph,
    closed_form: ClosedForm,
    remainder: Mapping[str, Array],
    log_marginal: float,
    rng: np.random.Generator,
) -> None:
    """Bayes' rule: the joint density is the remainder's marginal times the rest's conditional."""
    probe = closed_form.probe(rng)
    point, logp = {**probe.point, **remainder}, log_marginal + probe.log_density
    check_joint(graph, point, logp, f"The closed form for {quoted(point)}", probe.rounding)


def check_joint(
    graph: ModelGraph, point: Mapping[str, Array], logp: float, subject: str, rounding: float = 0.0
) -> None:
    """Raise `Refused` unless `logp` is PyMC's log density at the point, with every constant."""
    # The first shares the plan's evaluator, so is not believed if anything overflows in it.
    for reference in (_log_joint_in_range, rewritten_log_joint):
        joint, size = reference(graph, point)
        if agrees(gap := joint - logp, size, rounding):
            return
    raise mismatch(point, subject, gap)


def _log_joint_in_range(graph: ModelGraph, point: Mapping[str, Array]) -> tuple[float, float]:
    try:
        with np.errstate(over="raise"):
            return log_joint(graph, point)
    except FloatingPointError:
        return np.nan, np.nan


def rewritten_log_joint(graph: ModelGraph, point: Mapping[str, Array]) -> tuple[float, float]:
    """The same as `log_joint`, but from one graph that is rewritten whole, as PyMC's own is.

    That is slow, but sees past each parameter to how it was computed.
    """
    terms = [potential.symbol for potential in graph.potentials.values()]
    aliases: Aliases = {}
    try:
        for variable in _with_density(graph, point):
            term, added = own_logp(graph, variable)
            terms, aliases = [*terms, term], aliases | added
        terms, added = as_compiled(graph, terms)
        aliases = {**graph.observations, **aliases, **added}
        with np.errstate(all="ignore"):
            values = Walker(graph.known(point), run, leaf_value, aliases)(terms)
            return float(sum(map(np.sum, values))), float(sum(np.abs(x).sum() for x in values))
    except (NotImplementedError, *FAILURES):
        return np.nan, np.nan


def log_joint(graph: ModelGraph, point: Mapping[str, Array]) -> tuple[float, float]:
    """PyMC's log density of the data and the variables in `point`, and the size of its terms."""
    evaluate = graph.evaluator(point)
    total = size = 0.0
    for potential in graph.potentials.values():
        total += np.sum(evaluate([potential.symbol])[0])
    for variable in _with_density(graph, point):
        with naming(variable):
            [value] = evaluate([variable.value if variable.observed else variable.symbol])
            if not value.size:
                continue
            density = Density(variable, graph)
            try:
                _invert_precision(variable, evaluate)
                logp, term_size = density.total(value, evaluate)
                total, size = total + logp, size + term_size
            except np.linalg.LinAlgError:  # at the probe, so no fault of the input
                total = np.nan
    return float(total), size


def _invert_precision(variable: Variable, evaluate: Walker) -> None:
    """PyMC's sampler reads an MvNormal's `tau` itself, so its inverse here must lose no more."""
    if (tau := precision_of(variable)) is not None:
        cov = variable.parameters["cov"]
        inverse = dense.symmetric_inverse(evaluate([tau])[0])
        evaluate.values[cov] = np.expand_dims(inverse, tuple(range(cov.ndim - inverse.ndim)))


def _with_density(graph: ModelGraph, point: Mapping[str, Array]) -> list[Variable]:
    variables = (v for v in graph.variables.values() if v.observed or v.name in point)
    return [variable for variable in variables if variable.node is not None]
