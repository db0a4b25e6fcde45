"""Finds the unknowns whose tails are far longer than the Gaussian model's.

A turn seldom enters such a tail and is slow to leave it, so short chains would cut it off.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.families.priors import IMPROPER_PRIORS
from conjmc.gaussian.whitening import Whitening
from conjmc.mcmc.kernels.metropolis import accepts
from conjmc.numerics.arrays import Array
from conjmc.routes.nearly_conjugate.guide import Guide, PoorGuide
from conjmc.routes.nearly_conjugate.joint import Hyper
from conjmc.routes.nearly_conjugate.lines import Lines, unlinked

LEAP = 2.0  # the scale of a Cauchy proposal, in standard deviations
_FAR = 6.0  # standard deviations, where a Gaussian's log density has fallen by 18
_LEAST_FALL, _SHELF_FALL, _PARABOLIC = 10.0, 15.0, 2.0
_BENT_FALL = 4.0
_FARTHER = _FAR * 1.6 ** np.arange(24)
_REMOTE, _LEAST_REMOTE = _FAR * np.array([2, 6, 18]), np.log(0.005)  # and the mass near each
_FOLLOWED = 4  # tails, to their ends
_LEAST_DECAY = 0.1
_UNBOUNDED = "The posterior of {} may be improper: it has mass as far as it can be computed"


def long_tailed(guide: Guide, most: int) -> Array:
    """Among the `most` that are eliminated last, which are those that the most rows share."""
    joint, gaussian = guide.joint, guide.given(guide.centre)
    unknowns = joint.whitener.order[-most:]
    unknowns = np.concatenate([unknowns, unknowns + joint.size])
    lines = gaussian.colour(axes(gaussian, unknowns))
    centre = gaussian.colour(gaussian.centre)
    [top] = joint.logp(centre, guide.centre)

    def falls(moves: Array) -> Array:
        hyper = guide.centre.take(np.zeros(moves.shape[1], dtype=int))
        return np.asarray(top - joint.logp(centre + moves, hyper))

    found = np.concatenate([falls(_FAR * lines), falls(-_FAR * lines)])
    level = found
    if found.min() < _LEAST_FALL:
        # Beside many groups, the centre is off a shared unknown's peak, but the curve is the same.
        up, down = falls(lines), falls(-lines)
        bend, tilt = (up + down) * _FAR**2 / 2, (up - down) * _FAR / 2
        level = found - np.concatenate([tilt, -tilt])
        gaps = np.abs(level.reshape(2, -1) - bend).max(0)
        found[np.tile((gaps < _PARABOLIC) & (bend > _FAR**2 / 2 - 2 * _PARABOLIC), 2)] = np.inf
    long = np.argsort(found)[: np.sum(found < _LEAST_FALL)]
    for index in np.argsort(found)[: min(np.sum(found < _SHELF_FALL), _FOLLOWED)]:
        line = np.hstack([lines, -lines])[:, [index]]
        log_masses = np.log(_FARTHER) - falls(line * _FARTHER)
        log_masses[joint.is_out_of_order(centre + line * _FARTHER)] = -np.inf
        is_heavy = log_masses[log_masses < np.inf] > np.log(limits.MAX_MISSED_MASS)
        if is_heavy[-1:].any():
            raise PoorGuide(_UNBOUNDED)
        if is_heavy.any() and index not in long:
            raise PoorGuide("The posterior of {} has mass on a low shelf, far from its mode")
    # With multipliers most items have such a tail, which is bent, and which long paths reach.
    long = long[np.fmax(found, level)[long] < _BENT_FALL] if joint.is_bilinear else long
    return np.unique(unknowns[long % len(unknowns)])


@dataclass(frozen=True)
class Leap:
    """Independent Cauchy proposals along each of many lines. It is called as a `Jump` is."""

    lines: Lines
    centres: Array
    scales: Array

    def __call__(self, x: Array, hyper: Hyper, rng: np.random.Generator) -> tuple[Array, Array]:
        profiles, unknowns = self.lines.through(x, hyper), self.lines.unknowns
        old = (x[unknowns] - self.centres) / self.scales
        new = rng.standard_cauchy(old.shape)
        steps = (new - old) * self.scales
        gains = profiles.logp(steps) - profiles.logp(0 * steps)
        taken = accepts(gains + np.log((1 + new**2) / (1 + old**2)), rng)
        change = np.zeros(x.shape)
        change[unknowns] = np.where(taken, steps, 0)
        return change, np.sum(gains, axis=0, where=taken)


def leaps(guide: Guide, most: int, rng: np.random.Generator) -> Iterator[Leap]:
    """For the unknowns that `long_tailed` leaves, if a heavy tail gives them mass far out."""
    joint, gaussian = guide.joint, guide.given(guide.centre)
    for lines in unlinked(joint, rng, among=joint.whitener.order[:-most]):
        centre = gaussian.colour(gaussian.centre)
        sds = joint.precisions(guide.quadratic, guide.centre)[lines.unknowns] ** -0.5
        profiles = lines.through(centre, guide.centre)
        logps = np.hstack([profiles.logp(sds * x) for x in (0, *_REMOTE, *-_REMOTE)])
        log_masses = logps[:, 1:] - logps[:, :1] + np.log(np.tile(_REMOTE, 2))
        if (is_long := log_masses.max(1) > _LEAST_REMOTE).any():
            unknowns = lines.unknowns[is_long]
            yield Leap(Lines(joint, unknowns), centre[unknowns], LEAP * sds[is_long])


def require_bounded_scales(guide: Guide) -> None:
    """Under an improper prior, only the data can make a hyperparameter's density fall off."""
    mode = guide.mode
    moves = np.diag(np.linalg.norm(mode.root, axis=1))
    for axis in guide.joint.marginal.coordinates.axes:
        if axis.variable.kind in IMPROPER_PRIORS:
            for move in (*moves[axis.span], *-moves[axis.span]):
                logps = guide.log_marginal(mode.centre + move * _FARTHER[:, None] / _FAR)
                logps = np.append([mode.logp, mode.logp], logps[np.isfinite(logps)])
                if logps[-1] > logps[-2] - _LEAST_DECAY:
                    raise PoorGuide(_UNBOUNDED)


def axes(gaussian: Whitening, unknowns: Array) -> Array:
    """Unit moves of the noise, each of which moves one unknown and the others to suit it.

    A place plus the field's size moves that unknown alone, as the tail of a level with no events
    runs: far out, the others no longer follow.
    """
    is_alone, places = np.divmod(unknowns, size := len(gaussian.centre))
    units = np.zeros((size, len(unknowns)))
    units[places, np.arange(len(unknowns))] = 1
    moves = np.where(is_alone, gaussian.uncolour(units), gaussian.whiten(units))
    return np.asarray(moves / np.sqrt(np.einsum("ns,ns->s", moves, moves)))
