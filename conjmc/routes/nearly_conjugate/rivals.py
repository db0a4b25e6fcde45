"""Looks for other modes of a field whose density is not known to be log-concave.

Newton's method runs from many starts. An end that jumps can reach from the best one is no rival.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from conjmc import limits
from conjmc.graph.read.multimodality import kinked
from conjmc.mcmc.search.conflicts import overruling_starts, top_priors
from conjmc.mcmc.search.modes import Mode, choose_starts, find_modes
from conjmc.mcmc.search.multistart import SEARCHES, scattered
from conjmc.mcmc.search.valleys import rims
from conjmc.numerics.arrays import Array
from conjmc.routes.nearly_conjugate.guide import Guide, PoorGuide, laplace
from conjmc.routes.nearly_conjugate.joint import Hyper, Joint
from conjmc.routes.nearly_conjugate.jumps import Jump, Peaks, scan
from conjmc.routes.nearly_conjugate.lines import Lines, unlinked
from conjmc.routes.nearly_conjugate.newton import Optimum, approach, maximise
from conjmc.routes.nearly_conjugate.starts import (
    Point,
    all_noise,
    from_subsets,
    other_scales,
    repeated,
)

_FEWEST, _MOST, _WORK = 4, 16, 2e6  # starts, and the work of one pass over them all
_RESTARTS, _SCANS, _ANCHORS = 4, 4, 6
_APART = 3.0  # standard deviations
_HYBRIDS = 256
_SCATTERED = 16  # points of each search, for each hyperparameter up to four
_STRIDES = 1 / 4, 1 / 8, 1 / 24, 1 / 96  # of the way from other scales to those of the guide
_PATH = np.sin(np.linspace(0, np.pi / 2, 11)) ** 2  # shares of the way between two ends
_BEYOND = np.linspace(0, 1.5, 16)  # shares of the way to a likelihood's peak
_SWAMPING = 1e9  # a log prior, whose rounding hides the likelihood
_VALLEY = 0.5  # in log density
_LEAST = np.log(limits.MAX_MISSED_MASS) - 2  # of a rival's log mass, which is rough


@dataclass(frozen=True)
class Found:
    """Some `modes` of weight, and a `guide` at the first. `is_joined` if `jumps` reach them all."""

    guide: Guide
    modes: Sequence[Point]
    jumps: Sequence[Jump] = ()
    is_joined: bool = True


def search(
    joint: Joint, x: Array, hyper: Hyper, given: Sequence[Array], rng: np.random.Generator
) -> Found:
    """It begins at `x` and `hyper`, and begins again at any better mode."""
    if joint.is_concave:
        guide, x = laplace(joint, x, hyper)
        return Found(guide, [(x, guide.centre)])
    sets, earlier = list(unlinked(joint, rng)), list[Point]()
    for _ in range(_RESTARTS):
        guide, x, peaks = _at_highest_peaks(joint, x, hyper, sets)
        own = x, guide.centre
        modes = _Search(guide, x, sets, peaks, rng).modes(given, earlier)
        if modes[0][0] is x:
            break
        (x, hyper), earlier = modes[0], [*earlier, own]
    else:
        return Found(guide, [*modes, own], is_joined=False)
    is_joined = len(modes) == 1 and not any(some.is_uneven for some in peaks)
    for some in peaks:
        if some.gains.max() > _LEAST or some.is_uneven:
            modes.append((some.best(x, -np.inf if some.is_uneven else _LEAST), guide.centre))
    return Found(guide, modes, [Jump(some, *own) for some in peaks], is_joined)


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
    _require_no_overruled_prior(guide, x)


def _require_no_overruled_prior(guide: Guide, x: Array) -> None:
    """The field is fitted anew on the way to each peak of a likelihood, so the noise may shrink."""
    joint, mode = guide.joint, guide.mode

    def log_likelihood(points: Array) -> Array:
        prior = top_priors(joint.marginal, points)
        return np.where(np.abs(prior) < _SWAMPING, guide.log_marginal(points) - prior, np.nan)

    for start in overruling_starts(guide.log_marginal, log_likelihood, mode):
        hyper = joint.hyper(mode.centre + np.outer(_BEYOND, start.centre - mode.centre))
        ends = maximise(joint, x.repeat(len(_BEYOND), axis=1), hyper)
        masses = np.fmax(ends.logp + ends.log_volume, -np.inf)
        rises = masses - np.minimum.accumulate(masses)
        if np.any((rises > _VALLEY) & (masses > masses[0] + _LEAST)):
            raise PoorGuide("The posterior of {} has several modes")


def _has_valley(guide: Guide, first: Mode, second: Mode) -> bool:
    logps = guide.log_marginal(np.linspace(first.centre, second.centre, 8))
    return _dips(logps)


def _dips(logps: Array) -> bool:
    """Whether a line of log densities has a point that is lower than some on both sides."""
    return not np.all(logps > rims(logps) - _VALLEY)


def _at_highest_peaks(
    joint: Joint, x: Array, hyper: Hyper, sets: Sequence[Lines]
) -> tuple[Guide, Array, list[Peaks]]:
    """A mode that no unknown of the `sets` can much improve on alone, and their other modes."""
    for _ in range(_SCANS):
        guide, mode = laplace(joint, x, hyper)
        if not sets:
            return guide, mode, []
        hyper = guide.centre
        x = mode = maximise(joint, mode, hyper).x
        sds = joint.precisions(guide.quadratic, hyper) ** -0.5
        peaks = [some for lines in sets if (some := scan(lines, mode, hyper, sds))]
        if not peaks or (best := max(peaks, key=lambda y: y.gains.max())).gains.max() < 1:
            break
        x = best.best(mode, 0)
    return guide, mode, peaks


class _Search:
    """For rivals to the mode `x` of a guide."""

    def __init__(
        self,
        guide: Guide,
        x: Array,
        sets: Sequence[Lines],
        peaks: Sequence[Peaks],
        rng: np.random.Generator,
    ) -> None:
        self._guide, self._x, self._sets, self._rng = guide, x, sets, rng
        self._joint = joint = guide.joint
        self._count = int(np.clip(_WORK // (joint.work + joint.factor_work), _FEWEST, _MOST))
        self._can_jump = np.zeros((joint.size, 1), dtype=bool)
        for some in peaks:
            self._can_jump[some.lines.unknowns] = True

    def modes(self, given: Sequence[Array], earlier: Sequence[Point]) -> list[Point]:
        """Those of some weight, with the most first. The guide's own has the very array `x`."""
        joint, guide = self._joint, self._guide
        x = np.hstack([self._x, from_subsets(guide, self._x, given, self._count, self._rng)])
        ends = maximise(joint, x, repeated(guide.centre, x))
        if ends.converged.mean() < 0.5:
            raise PoorGuide("Most searches for the modes of {} do not converge")
        others = [(self._with_hybrids(ends), guide.centre), *earlier]
        if joint.sites and joint.dimension:
            others.append(self._from_other_scales())
        others += all_noise(joint, self._x, given[0], self._rng)
        x = np.hstack([y for y, _ in others])
        points = [np.broadcast_to(h.points, (joint.dimension, y.shape[1])) for y, h in others]
        hyper = joint.hyper(np.hstack(points).T)
        if x.shape[1] > len(ends.logp):
            ends = maximise(joint, x, hyper)
        for _ in range(2 * bool(self._sets)):
            ends = maximise(joint, self._pulled(ends, hyper), hyper)
        return self._distinct(ends, hyper)

    def _expected(self, hyper: Hyper) -> Array:
        """Where the guide has its own mode at these hyperparameters."""
        guide = self._guide
        here, there = (y.colour(y.centre) for y in map(guide.given, (guide.centre, hyper)))
        return np.asarray(np.broadcast_to(self._x - here + there, (len(here), len(hyper.logp))))

    def _gaps(self, ends: Optimum, other: Array, hyper: Hyper) -> Array:
        """In the narrower of the guide's standard deviations and each end's own."""
        precisions = (self._joint.precisions(y.quadratic, hyper) for y in (self._guide, ends))
        return np.asarray(np.abs(ends.x - other) * np.sqrt(np.fmax(*precisions)))

    def _with_hybrids(self, ends: Optimum) -> Array:
        """Adds the best end with one unknown from another, where that leaves it likely.

        Among many groups an end has some in poor modes, which would hide a good mode of one group.
        """
        best, centre = ends.x[:, [np.nanargmax(ends.logp)]], self._guide.centre
        gaps = np.where(ends.converged & ~self._can_jump, self._gaps(ends, best, centre), 0)
        unknowns = np.flatnonzero(gaps.max(1) > _APART)
        if not len(unknowns := unknowns[np.argsort(gaps.max(1)[unknowns])][-_HYBRIDS:]):
            return ends.x
        hybrids = np.repeat(best, len(unknowns), axis=1)
        hybrids[unknowns, np.arange(len(unknowns))] = ends.x[unknowns, gaps[unknowns].argmax(1)]
        pieces = np.array_split(hybrids, len(unknowns) // self._count + 1, axis=1)
        logps = np.concatenate([self._joint.logp(x, repeated(centre, x)) for x in pieces])
        return np.hstack([ends.x, hybrids[:, np.argsort(-logps)[: self._count]]])

    def _from_other_scales(self) -> Point:
        """Each start goes back along its line, as far as its own Gaussian model says."""
        joint, centre = self._joint, self._guide.mode.centre
        offsets = other_scales(self._guide, self._rng)
        hyper, shares = joint.hyper(centre + offsets), np.ones(len(offsets))
        x = self._expected(hyper)
        x = self._improved(approach(joint, x, hyper, 8), hyper)
        for stride in _STRIDES:
            ends, best = maximise(joint, x, hyper, 8), np.full(len(shares), -np.inf)
            gaussians = joint.gaussians(ends.quadratic)
            for tried in np.maximum(shares + stride * np.arange(-4, 3)[:, None], 0):
                gaussian = gaussians(trial := joint.hyper(centre + tried[:, None] * offsets))
                rises = (logps := trial.logp + gaussian.log_integral) > best
                best, shares = np.where(rises, logps, best), np.where(rises, tried, shares)
                x = np.where(rises, gaussian.colour(gaussian.centre), x)
                hyper = trial.where(rises, hyper)
            if not shares.any():
                break
        return x, hyper

    def _improved(self, x: Array, hyper: Hyper) -> Array:
        """Each unknown of the sets moves to the best of some of its anchors, if any is better."""
        x, columns = x.copy(), np.arange(x.shape[1])
        for lines in self._sets:
            profiles, steps = lines.through(x, hyper), np.zeros((len(lines.counts), x.shape[1]))
            best = profiles.logp(steps)
            for shares in self._rng.random((_ANCHORS, *steps.shape)):
                chosen = lines.firsts[:, None] + (shares * lines.counts[:, None]).astype(int)
                logps = profiles.logp(tried := profiles.anchors[chosen, columns])
                steps, best = np.where(logps > best, tried, steps), np.maximum(logps, best)
            x[lines.unknowns] += steps
        return x

    def _pulled(self, ends: Optimum, hyper: Hyper) -> Array:
        """Unknowns go back to the guide's mode if they can jump there, or if theirs has no mass."""
        expected, x = self._expected(hyper), self._improved(ends.x, hyper)
        is_far = self._gaps(replace(ends, x=x), expected, hyper) > 1
        for lines in self._sets:
            profiles, steps = lines.through(x, hyper), (expected - x)[lines.unknowns]
            gains, far = profiles.logp(steps) - profiles.logp(0 * steps), is_far[lines.unknowns]
            # Many that each lose a little may hold each other in place, through their prior.
            loss = np.maximum(4 / np.maximum(np.sum(far & (gains < 0), axis=0), 1), 1)
            least = np.where(self._can_jump[lines.unknowns], -loss, -_LEAST)
            x[lines.unknowns] += np.where(far & (gains > least), steps, 0)
        return x

    def _distinct(self, ends: Optimum, hyper: Hyper) -> list[Point]:
        """The first end is the guide's own. Another is apart if the density dips on the way."""
        joint, guide, expected = self._joint, self._guide, self._expected(hyper)
        masses = np.fmax(ends.logp + np.where(ends.converged, ends.log_volume, np.nan), -np.inf)
        gaps = self._gaps(ends, expected, hyper)
        far = np.sum(gaps > _APART, axis=0)
        # Laplace's method errs by more where more unknowns differ, and each may have two modes.
        graph = joint.marginal.graph
        change = np.abs(ends.log_volume - guide.given(hyper).log_volume)
        doubt = (np.log(2) * far + change / 4) * bool(joint.sites or kinked(graph))
        heavy = masses + doubt > masses.max() + _LEAST
        heavy |= ~ends.converged & (ends.logp > ends.logp[masses.argmax()] - 5)
        has_moved = np.zeros(len(far), dtype=bool)
        if joint.dimension:
            foreseen = masses[0] + guide.log_marginal(hyper.points.T) - guide.mode.logp
            is_unlike = (far > 0) | ~(masses < foreseen + _APART)
            has_moved = is_unlike & (guide.mode.distance(hyper.points.T) > 1)

        def is_apart(index: int) -> bool:
            if has_moved[index] or gaps[:, index].max() < 0.5:
                return bool(has_moved[index])
            path = expected[:, [index]] + np.outer((ends.x - expected)[:, index], _PATH)
            logps = joint.logp(path, hyper.take(np.full(len(_PATH), index)))
            # Between such unequal ends, or so far apart, a valley may be too narrow to be seen.
            is_far = gaps[:, index].max() > 3 * _APART and ends.converged[index]
            return _dips(logps) or is_far or masses[index] > masses[0] + _APART

        kept = [0]
        for index in np.argsort(-masses, kind="stable"):
            if len(kept) < _FEWEST and heavy[index] and is_apart(index):
                kept.append(index)
                heavy &= np.any(self._gaps(ends, ends.x[:, [index]], hyper) > _APART, axis=0)
        kept.sort(key=lambda index: -masses[index] - 0.5 * (index == 0))
        return [
            (ends.x[:, [i]], hyper.take(np.array([i]))) if i else (self._x, guide.centre)
            for i in kept
        ]
