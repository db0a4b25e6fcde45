"""Scans for mass that the scales' proposals miss.

They are fitted to the chains' own draws, so no diagnostic would show what they never propose.
"""

from collections.abc import Sequence

import numpy as np

from conjmc import limits
from conjmc.mcmc.search.modes import LogDensity
from conjmc.mcmc.search.tails import fails_to_decay
from conjmc.mcmc.search.valleys import rims
from conjmc.numerics.arrays import Array
from conjmc.routes.crossed.kernel import Move, State
from conjmc.routes.crossed.model import Crossed
from conjmc.routes.crossed.starts import SEVERAL, Unsuited, log_density_of

_OFFSETS = np.sinh(np.linspace(-11, 11, 111))  # in standard deviations
_ON_RIDGE = np.abs(_OFFSETS) < 50
_CONFOUNDED = 0.25  # a partial correlation
_VALLEY = 1.0  # a depth in log density
_RARE = 50  # times less often than the posterior, for a proposal
_MOST_STEPS = 12  # of the search for a ridge, in each of its two stages


def require_covered(model: Crossed, moves: Sequence[Move | None], state: State) -> None:
    """Scan from one chain's state along each coordinate, and each ridge of two confounded ones.

    Where the data tells only the sum of two variances, that ridge bends away from any line.
    """
    for block, move in zip(model.blocks, moves, strict=True):
        if not move:
            continue
        log_density = log_density_of(model, block, state.x)
        sds = np.diff(move.proposal.knots[[0, -1]], axis=0)[0] / 4
        steps = sds[:, None] * np.eye(state.points.shape[1])[move.coordinates]
        lines = state.points + steps[:, None] * _OFFSETS[:, None]
        for line in lines:
            logp = log_density(line)
            known = np.isfinite(logp)
            if _has_valley(logp[known]):
                raise Unsuited(SEVERAL)
            _require_reached(move, line, logp, _OFFSETS)
            if any(fails_to_decay(logp[known][::way], _OFFSETS[known][::way]) for way in (1, -1)):
                raise Unsuited("The density of {} does not fall off")
        for along, across in _confounded(move):
            ridge = _climbed(log_density, lines[along, _ON_RIDGE], steps[across])
            _require_reached(move, ridge, log_density(ridge), _OFFSETS[_ON_RIDGE])


def _confounded(move: Move) -> Array:
    """Pairs of positions among the move's coordinates, in both orders."""
    inverse = np.linalg.inv(move.proposal.roots[0])
    inverse /= np.linalg.norm(inverse, axis=0)
    return np.argwhere(np.abs(inverse.T @ inverse - np.eye(len(inverse))) > _CONFOUNDED)


def _climbed(log_density: LogDensity, points: Array, step: Array) -> Array:
    """Each point, moved by a multiple of `step` to the peak, if one is found."""
    from scipy.optimize import elementwise  # every model that is not exact imports this route

    def depth(multiples: Array, rows: Array) -> Array:
        return -log_density(points[rows] + multiples[:, None] * step)

    rows = np.arange(len(points))
    settings = {"args": (rows,), "maxiter": _MOST_STEPS}
    bracket = elementwise.bracket_minimum(depth, np.zeros(len(rows)), **settings).bracket
    peak = elementwise.find_minimum(depth, bracket, tolerances={"fatol": 0.1}, **settings)
    return np.asarray(points + np.nan_to_num(peak.x)[:, None] * step)


def _require_reached(move: Move, path: Array, logp: Array, offsets: Array) -> None:
    mass = _shares(np.where(np.isfinite(logp), logp, -np.inf), offsets)
    proposed = _shares(move.proposal.log_density(path[:, move.coordinates]), offsets)
    beside_unknown = np.convolve(np.isnan(logp), np.ones(3), "same") > 0
    if not mass @ (beside_unknown | (mass > _RARE * proposed)) < limits.MAX_MISSED_MASS:
        raise Unsuited("The posterior of {} has mass that the sweeps would seldom reach")


def _has_valley(logp: Array) -> bool:
    return bool(np.any(rims(logp) - logp > _VALLEY + 1e-6 * np.abs(logp)))


def _shares(logp: Array, offsets: Array) -> Array:
    mass = np.exp(logp - logp.max()) * np.gradient(offsets)
    return np.asarray(mass / mass.sum())
