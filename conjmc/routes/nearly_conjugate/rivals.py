"""Looks for other modes of a field whose density is not known to be log-concave.

Modes differ in which rows count as outliers, or in which priors give way. So each start trusts a
random set of the rows that are not concave for a few steps, and then all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.mcmc.search.modes import Mode, choose_starts, find_modes
from conjmc.mcmc.search.multistart import SEARCHES, scattered
from conjmc.numerics.arrays import Array
from conjmc.routes.nearly_conjugate.guide import Guide, PoorGuide
from conjmc.routes.nearly_conjugate.joint import Hyper, Joint
from conjmc.routes.nearly_conjugate.newton import Optimum, maximise

_FEWEST, _MOST, _WORK = 4, 16, 2e6  # starts, and the work of one pass over them all
_TRUSTING_STEPS = 3
_APART = 3.0  # standard deviations
_HYBRIDS = 256
_SCATTERED = 16  # points of each search, for each hyperparameter up to four
_VALLEY = 0.5  # in log density
_LEAST = np.log(limits.MAX_MISSED_MASS) - 2  # of a rival's log mass, which is rough


@dataclass(frozen=True)
class Modes:
    """Columns of the field, with the most mass first. All but the first are rivals to it."""

    x: Array
    is_new: bool


def search(guide: Guide, x: Array, given: Sequence[Array], rng: np.random.Generator) -> Modes:
    """From near the mode `x`, from the `given` starts, and from about those where PyMC starts."""
    joint = guide.joint
    count = int(np.clip(_WORK // (joint.work + joint.factor_work), _FEWEST, _MOST))
    white = rng.standard_normal((joint.size, count)) * 10 ** rng.uniform(0, 1.5, count)
    starts = x + guide.given(guide.centre).colour(white)
    starts[:, ::2] = given[0] + rng.uniform(-1, 1, starts[:, ::2].shape)
    starts = _within_support(joint, np.hstack([starts, *given[1:]]), x, guide.centre)
    hyper = _repeated(guide.centre, starts)
    trusted = maximise(
        _trusting(joint, starts.shape[1], count, rng), starts, hyper, _TRUSTING_STEPS
    )
    starts = np.hstack([x, _within_support(joint, trusted.x, x, guide.centre)])
    ends = maximise(joint, starts, _repeated(guide.centre, starts))
    if ends.converged.mean() < 0.5:
        raise PoorGuide("Most searches for the modes of {} do not converge")
    if (hybrids := _hybrids(guide, ends, count)).size:
        starts = np.hstack([ends.x, hybrids])
        ends = maximise(joint, starts, _repeated(guide.centre, starts))
    return _distinct(guide, ends)


def require_one_mode_of_scales(guide: Guide, x: Array, rng: np.random.Generator) -> None:
    """Independent searches from the prior, on the Gaussian model.

    That is a rough guide far from where it was fitted, so a rival is weighed by a fit of its own.
    """
    joint, mode = guide.joint, guide.mode
    points = scattered(joint.marginal, SEARCHES, _SCATTERED * min(joint.dimension, 4), rng)
    logps = guide.log_marginal(points.reshape(-1, joint.dimension)).reshape(SEARCHES, -1)
    starts = [
        start for pair in zip(points, logps, strict=True) for start in choose_starts(*pair, 2)
    ]
    # Most are on the slopes of the known mode, which a line of points shows.
    starts = [start for start in starts if _has_valley(guide, start, mode)]
    for other in find_modes(guide.log_marginal, starts) if starts else ():
        if other.log_mass > mode.log_mass + 2 * _LEAST and _has_valley(guide, other, mode):
            hyper = joint.hyper(np.stack([mode.centre, other.centre]))
            ends = maximise(joint, np.hstack([x, x]), hyper)
            masses = ends.logp + ends.log_volume + [y.log_mass - y.logp for y in (mode, other)]
            if masses[1] > masses[0] + _LEAST:
                raise PoorGuide("The posterior of {} has several modes")


def _has_valley(guide: Guide, first: Mode, second: Mode) -> bool:
    logps = guide.log_marginal(np.linspace(first.centre, second.centre, 8))
    return _dips(logps)


def _dips(logps: Array) -> bool:
    """Whether a line of log densities has a point that is lower than some on both sides."""
    rims = np.minimum(np.fmax.accumulate(logps), np.fmax.accumulate(logps[::-1])[::-1])
    return not np.all(logps > rims - _VALLEY)


def _repeated(hyper: Hyper, like: Array) -> Hyper:
    return hyper.take(np.zeros(like.shape[1], dtype=int))


def _within_support(joint: Joint, starts: Array, mode: Array, hyper: Hyper) -> Array:
    """Drawn towards the mode until their density is not absurdly low."""
    floor, hyper = -1e4 * (1 + np.abs(joint.logp(mode, hyper))), _repeated(hyper, starts)
    for _ in range(20):
        if (valid := joint.logp(starts, hyper) > floor).all():
            break
        starts = np.where(valid, starts, mode + np.nan_to_num(starts - mode) / 3)
    return starts


def _trusting(joint: Joint, starts: int, random: int, rng: np.random.Generator) -> Joint:
    """A quarter of the random starts, and all the others, trust every row."""
    rows = sum(block.rows for block in joint.blocks if not block.is_concave)
    least = min(0.5, 2 * joint.size / rows)
    shares = least * (0.7 / least) ** rng.random(starts)
    shares[3 * random // 4 :] = 1
    return joint.with_blocks(
        [
            block
            if block.is_concave or not block.is_by_row
            else block.reweighted((rng.random((block.rows, starts)) < shares) / shares)
            for block in joint.blocks
        ]
    )


def _hybrids(guide: Guide, ends: Optimum, most: int) -> Array:
    """The best end with one unknown from another, where that leaves it likely.

    Among many groups, an end has some in poor modes, which would hide a good mode of one group.
    """
    best, joint = ends.x[:, [np.nanargmax(ends.logp)]], guide.joint
    gaps = np.abs(ends.x - best) * np.sqrt(joint.precisions(guide.quadratic, guide.centre))
    gaps[:, ~ends.converged] = 0
    unknowns = np.flatnonzero(gaps.max(1) > _APART)
    unknowns = unknowns[np.argsort(gaps.max(1)[unknowns])][-_HYBRIDS:]
    hybrids = np.repeat(best, len(unknowns), axis=1)
    hybrids[unknowns, np.arange(len(unknowns))] = ends.x[unknowns, gaps[unknowns].argmax(1)]
    if not len(unknowns):
        return hybrids
    pieces = np.array_split(hybrids, len(unknowns) // most + 1, axis=1)
    logps = np.concatenate([joint.logp(x, _repeated(guide.centre, x)) for x in pieces])
    return np.asarray(hybrids[:, np.argsort(-logps)[:most]])


def _distinct(guide: Guide, ends: Optimum) -> Modes:
    """An end is apart from a better one if the density dips between them, or it is far."""
    joint = guide.joint
    masses = np.nan_to_num(
        ends.logp + np.where(ends.converged, ends.log_volume, np.nan), nan=-np.inf
    )
    order = np.argsort(-masses, kind="stable")
    heavy = masses > masses[order[0]] + _LEAST
    heavy |= ~ends.converged & (ends.logp > ends.logp[order[0]] - 5)
    kept = [order[0]]

    def are_apart(first: int, second: int) -> bool:
        if np.abs(ends.logp[first] - ends.logp[second]) < 0.1 and not np.any(
            np.abs(ends.x[:, first] - ends.x[:, second]) * scales > 0.5
        ):
            return False
        path = np.linspace(ends.x[:, first], ends.x[:, second], 7, axis=1)
        return _dips(joint.logp(path, _repeated(guide.centre, path)))

    scales = np.sqrt(joint.precisions(guide.quadratic, guide.centre))[:, 0]
    for index in order[1:][heavy[order[1:]]]:
        if len(kept) < _FEWEST and all(are_apart(index, other) for other in kept):
            kept.append(index)
    return Modes(ends.x[:, kept], are_apart(0, order[0]))
