"""Finds where a remainder's posterior lies, and guards the plan there."""

from collections.abc import Mapping

import numpy as np

from conjmc.arrays import Array
from conjmc.errors import Refused, quoted
from conjmc.planning import guard
from conjmc.planning.marginal import Marginal
from conjmc.planning.remainder import MAX_QUADRATURE, Part
from conjmc.solvers.modes import Funnel, Mode, choose_starts, climb
from conjmc.solvers.tails import check_proper

_SCAN_WORK = 2e7
_LEAST_MASS = 1e-12


def locate(marginal: Marginal, effort: float, near: Mapping[str, Array]) -> list[Mode]:
    """The modes that hold any mass, largest first; none if the density is zero wherever tried."""
    dimension, rng = marginal.dimension, np.random.default_rng(0)
    if not dimension:
        [height] = marginal.log_density(np.empty((1, 0)))
        modes = [Mode(np.empty(0), np.empty((0, 0)), height)] if height != -np.inf else []
    elif near:
        points = marginal.coordinates.scatter(rng, len(next(iter(near.values()))))
        for axis in (
            a for a in marginal.coordinates.axes if a.variable.name in near and not a.transform
        ):
            points[:, axis.span] = near[axis.variable.name].reshape(len(points), -1)
        modes = _search(marginal, points, 1)
    else:
        count = int(np.clip(effort * _SCAN_WORK / marginal.work, 16 * dimension, 1024))
        modes = _search(marginal, _scan(marginal, count), max(count // (4 * dimension**2), 2))
    if modes:
        mode = modes[0]
        check_proper(marginal, mode)
        points = np.stack([mode.centre + mode.root @ rng.standard_normal(dimension), mode.centre])
        usable = np.isfinite(marginal.log_density(points)) | [False, True]
        guard.check_marginal(marginal, points[usable][:1] if effort < 1 else points[usable])
    return [mode for mode in modes if mode.log_mass > modes[0].log_mass + np.log(_LEAST_MASS)]


def _search(marginal: Marginal, points: Array, most: int) -> list[Mode]:
    rounding = np.inf
    while True:
        starts = choose_starts(points, marginal.log_density(points), most)
        try:  # quadrature can follow a funnel, but independent proposals cannot
            modes = climb(marginal.log_density, starts, marginal.dimension <= MAX_QUADRATURE + 1)
        except Funnel:
            names = [axis.variable.name for axis in marginal.coordinates.axes]
            raise Refused(
                names,
                f"The density of {quoted(names)} is a funnel, with no mode",
                "For the collapsed sampler, write the hierarchy in non-centred form.",
            ) from None
        if not modes or not marginal.conjugate.varying:
            return modes
        before, [rounding] = rounding, marginal.at(modes[0].centre[None]).rounding
        if not 1e-8 < rounding < before / 10:
            return modes
        marginal.recentre(modes[0].centre)
        points = np.concatenate([points, modes[0].centre[None]])


def nowhere(part: Part) -> Exception:
    """Why no point with any density was found: impossible data, if one variable's is to blame."""
    blamed = set.intersection(
        *(case.marginal.impossible(_scan(case.marginal, 256)) for case in part.cases)
    )
    if observed := [name for name in blamed if name not in part.remainder]:
        return ValueError(
            f"the data of {quoted(observed)} is impossible at every value of "
            f"{quoted(part.remainder)}"
        )
    return Refused(
        part.remainder,
        f"No value of {quoted(part.remainder)} was found at which the model has any density",
    )


def _scan(marginal: Marginal, count: int) -> Array:
    """Points from the prior, and some of all sizes in case the data is far from it."""
    rng = np.random.default_rng(0)
    blind = rng.standard_normal((count // 4, marginal.dimension))
    blind *= 10 ** rng.uniform(-0.5, 2, (len(blind), 1))
    return np.concatenate([marginal.coordinates.scatter(rng, count - len(blind)), blind])
