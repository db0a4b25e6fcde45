"""Checks a posterior's tails: that its mass is finite, and lies where floating point works."""

from collections.abc import Iterator

import numpy as np

from conjmc.eliminate.marginal import Marginal
from conjmc.errors import ImproperError, numerical_refusal, quoted
from conjmc.families.priors import IMPROPER_PRIORS
from conjmc.graph.model import Variable
from conjmc.mcmc.search.modes import Mode
from conjmc.numerics.arrays import Array

_STEPS = np.sinh(np.concatenate([np.arange(0.25, 8, 0.5), np.geomspace(9, 140, 8)]))
_POSITIONS = np.concatenate([-_STEPS[::-1], _STEPS])
# Beyond this size, or its reciprocal, a value's square may overflow and look like a boundary.
_LARGEST = 1e65
_FAR = 1e15
_CHEAP_WORK = 2e7
_USUAL_REACH = 10.0
_NEGLIGIBLE, _SATURATED = 25.0, 1e4  # depths in log density
_MOST_HIDDEN = 0.01
_FEWEST_FLOATS = 100  # in a standard deviation


def check_proper(marginal: Marginal, mode: Mode) -> None:
    """Raise `ImproperError` if the mass is infinite, or `Refused` if that cannot be told."""
    for variables, direction in _directions(marginal, mode):
        names, flat_prior = [v.name for v in variables], all(map(_is_improper, variables))
        # The fixed positions are far apart, and may lie on both sides of all that can be computed.
        at_mode, sd = direction @ mode.centre, _sd_along(mode, direction)
        positions = np.union1d(_POSITIONS, at_mode + sd * np.array([-6, -2, 2, 6]))
        points = mode.centre - direction * at_mode + direction * positions[:, None]
        for known, logps, to_the_end in _outwards(marginal, points):
            if not (fails_to_decay(logps, positions[known]) or _is_cut_plateau(logps, to_the_end)):
                continue
            if (flat_prior or to_the_end) and _is_wide(marginal, points[known[-1]], logps[-1]):
                why = (
                    f"its prior is {variables[0].label}, and the data does not bound it"
                    if flat_prior
                    else "its density does not fall off"
                )
                raise ImproperError(f"the posterior of {quoted(names)} is improper: {why}")
            if logps[-1] > logps.max() - _NEGLIGIBLE:
                raise numerical_refusal(
                    names,
                    "The density of {} does not fall off as far as it can be followed, as at an "
                    "overflow, in the neck of a funnel or in an improper posterior",
                )
    _check_resolved(marginal, mode)


def _check_resolved(marginal: Marginal, mode: Mode) -> None:
    """Refuse a mode only a few floats wide. Rounding makes one where a curve fits exactly."""
    narrow = mode.conditional_sds < _FEWEST_FLOATS * np.spacing(np.abs(mode.centre))
    axes = marginal.coordinates.axes
    if names := [axis.variable.name for axis in axes if narrow[axis.span].any()]:
        raise numerical_refusal(
            names,
            "The posterior of {} is narrower than floating point can resolve, as when the mean "
            "fits the data exactly",
        )


def check_within_reach(marginal: Marginal, mode: Mode) -> None:
    """Raise `Refused` if much mass lies where floating point fails, which no chain would show."""
    for variables, direction in _directions(marginal, mode):
        offsets = _POSITIONS * _sd_along(mode, direction)
        for known, logps, _ in _outwards(marginal, mode.centre + direction * offsets[:, None]):
            # What lies beyond a stretch that cannot be computed does not tell what lies in it.
            gaps = np.flatnonzero(np.abs(np.diff(known)) > 1) + 1
            if len(gaps := gaps[gaps > max(int(logps.argmax()), 1)]):
                known, logps = known[: gaps[0]], logps[: gaps[0]]
            if not np.isfinite(logps[-2:]).all():
                continue
            slope = (logps[-2] - logps[-1]) / np.ptp(offsets[known[-2:]])
            density = np.exp(logps - logps.max())
            seen = abs(np.trapezoid(density, offsets[known]))
            if density[-1] > _MOST_HIDDEN * seen * max(slope, 0):
                names = [variable.name for variable in variables]
                raise numerical_refusal(names, "{} has mass where floating point fails")


def _directions(marginal: Marginal, mode: Mode) -> Iterator[tuple[list[Variable], Array]]:
    """The directions worth checking, each with the variables that it moves."""
    axes, eye = marginal.coordinates.axes, np.eye(marginal.dimension)
    cheap = marginal.work * len(_POSITIONS) * marginal.dimension < _CHEAP_WORK
    unusual = np.abs(mode.centre) + np.linalg.norm(mode.root, axis=1) > _USUAL_REACH
    for axis in axes:
        if cheap or _is_improper(axis.variable) or unusual[axis.span].any():
            yield from (([axis.variable], direction) for direction in eye[axis.span])
    # Data that a regression separates is fitted ever better as all its coefficients grow together.
    flat = [axis for axis in axes if _is_improper(axis.variable) and not axis.transform]
    together = sum(eye[axis.span].sum(0) for axis in flat) * mode.centre
    if np.count_nonzero(together) > 1:
        yield [axis.variable for axis in flat], together / np.linalg.norm(together)


def _sd_along(mode: Mode, direction: Array) -> float:
    return float(1 / np.linalg.norm(np.linalg.solve(mode.root, direction)))


def _outwards(marginal: Marginal, points: Array) -> Iterator[tuple[Array, Array, bool]]:
    """Each way along a line: the places and values of the log densities that can be computed,
    and whether they go on to the end of the range."""
    values = marginal.coordinates.values(points).values()
    reals = [x.reshape(len(points), -1) for x in values if x.dtype.kind == "f"]
    sizes = np.abs(np.hstack([np.ones((len(points), 1)), *reals]))
    in_range = (sizes < _LARGEST) & ((sizes > 1 / _LARGEST) | ~sizes.any(0))
    places = np.flatnonzero(in_range.all(1))
    logps = marginal.log_density(points[places])
    known = logps < np.inf
    if known.sum() > 2:
        yield places[known], logps[known], known[-1]
        yield places[known][::-1], logps[known][::-1], known[0]


def fails_to_decay(logps: Array, positions: Array) -> bool:
    """Whether the density has stopped falling, or is far out and falls no faster than 1 / x."""
    # The mode's logp is no guide: a density that never falls has it where floats end.
    if not logps[-1] > logps.max() - _SATURATED:
        return False
    if abs(positions[-2]) > _FAR:
        logps = logps + np.log(np.abs(positions))
    return bool(logps[-1] > logps[-2] - 1e-3)


def _is_cut_plateau(logps: Array, to_the_end: bool) -> bool:
    """Just short of where rounding ends a line, it may give a level density a slight fall."""
    level, fall = -np.diff(np.fmax(logps[-3:], logps.max() - _SATURATED))
    return bool(not to_the_end and abs(level) < 1e-3 and 0 < fall < 1)


def _is_wide(marginal: Marginal, point: Array, logp: float) -> bool:
    """False in the neck of a funnel, which rises too, but may have a finite mass."""
    nudge = 1e-6 * np.sqrt(2 + np.arange(len(point)))
    return bool(marginal.log_density((point + nudge)[None])[0] > logp - _SATURATED)


def _is_improper(variable: Variable) -> bool:
    return variable.kind in IMPROPER_PRIORS and variable.node is not None
