"""Fits the Gaussian model of a field that has multipliers, and looks for its other modes.

The field's peak is far from its mass: there the many scores shrink, and the few multipliers grow to
suit. So each fit is variational. It takes Newton's steps on the mean density over draws from the
Gaussian, and a mode is weighed by the bound on its mass that this gives.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from conjmc import limits
from conjmc.mcmc.search.modes import Mode
from conjmc.numerics.arrays import Array
from conjmc.routes.nearly_conjugate.design import Design
from conjmc.routes.nearly_conjugate.guide import Guide, PoorGuide
from conjmc.routes.nearly_conjugate.joint import Hyper, Joint
from conjmc.routes.nearly_conjugate.jumps import Jump, scan
from conjmc.routes.nearly_conjugate.kernel import Correction, State
from conjmc.routes.nearly_conjugate.lines import unlinked
from conjmc.routes.nearly_conjugate.newton import approach
from conjmc.routes.nearly_conjugate.rivals import Found
from conjmc.routes.nearly_conjugate.starts import repeated

_PAIRS = 4  # of opposite draws
_STEPS, _TURNS, _RESTARTS = 40, 3, 3
_CHAINS, _PATHS = 12, 10  # from another fit
_MOMENTUM = 0.7
_TOLERANCE = 0.2  # of a move's squared length, in standard deviations
_RATE, _LEAST_RATE = 0.7, 0.1  # of a step. A fit that swings at the least is as near as it gets.
_SHRINKS = 0.5 ** np.arange(8)
_WEAKEST, _RANDOM = 4, 3  # multipliers, each of which leads a start
_LEAST_START = 1.5  # the size of a start's largest scores, in errors
_MUTED, _RISE = 8.0, 0.3  # by how much the logs of the others fall, and by how much any may rise
_ALIKE, _NEAR = 0.97, 2.0  # a correlation of two fits' scores, and their distance in errors
# Precisions. Towards zero a multiplier's log may have no curvature, and steps would have no end.
_DAMPING, _STIFF = 0.5, 1e14
_MARGIN = 15.0  # in log mass: the least that matters, and the chance in two bounds


@dataclass(frozen=True)
class _Fit:
    """The mean `x` of a Gaussian, whose precision is the `quadratic`'s at `hyper`.

    `step` is the last of Newton's, of which the `rate` was added to the last `move`.
    """

    x: Array
    hyper: Hyper
    quadratic: Array
    step: Array
    move: Array
    rate: float = _RATE
    bound: float = -np.inf
    has_converged: bool = False


def search(
    joint: Joint, x: Array, hyper: Hyper, given: Sequence[Array], rng: np.random.Generator
) -> Found:
    """As `rivals.search`."""
    fitter = _Fitter(joint, rng)
    # With scores of zero, the multipliers go where their prior has them.
    plain = approach(_holding(joint, joint.scores), x, hyper, 8)
    start = fitter.at(approach(_holding(joint, joint.multipliers), plain, hyper, 2), hyper)
    for _ in range(_RESTARTS):
        guide, own = fitter.with_scales(start)
        bases, others = [own], list[_Fit]()
        if (
            joint.dimension and joint.traits[1:]
        ):  # whose correlations would turn a mirrored one back
            bases.append(fitter.settled(fitter.at(start.x, hyper)))
        for base in bases:
            starts = _unlike(joint, _other_scores(joint, base, plain, rng), base, plain)
            found = fitter.others(np.hstack([starts, *given[1:]]), base)
            others += [fitter.with_own_scales(fit, own) for fit in found]
        start = max([own, *others], key=lambda fit: fit.bound)
        if start.bound < own.bound + _MARGIN / 3:
            break
    # A bound is slack by up to about one for each multiplier that is near zero.
    margin = _MARGIN + len(joint.multipliers) / 2
    heavy = [fit for fit in others if fit.bound > own.bound - margin]
    rivals = [fit for fit in heavy if not _is_left(guide, fit, own, rng)]
    modes = [(fit.x, fit.hyper) for fit in sorted([own, *rivals], key=lambda fit: -fit.bound)]
    if rivals:
        return Found(guide, modes, is_joined=False)
    sds = joint.precisions(own.quadratic, own.hyper) ** -0.5
    peaks = [y for lines in unlinked(joint, rng) if (y := scan(lines, *modes[0], sds))]
    jumps = [Jump(some, *modes[0]) for some in peaks]
    return Found(guide, modes, jumps, not any(some.is_uneven for some in peaks))


def refitted(guide: Guide, x: Array, points: Array) -> Guide:
    """To draws from the posterior, which reach where an item's parameters bend.

    Each unit first gets the power that leaves its multipliers uncorrelated with its scale.
    """
    joint = guide.joint
    z = joint.z(x, hyper := joint.hyper(points))
    powers = [unit.power for unit in joint.units]
    for unit in joint.units:
        logs = [Design(form, joint.place, joint.size)(z).mean(0) for form in unit.logs]
        (variance, covariance), _ = np.cov(np.log(hyper.givens[unit.scale]), np.mean(logs, axis=0))
        unit.power = float(np.clip(-covariance / (variance + 1e-12), 0, 1))
    hyper = joint.hyper(points)
    for source in (joint, joint.minorised()):
        found = guide.with_quadratic(source.expand(x, hyper, averaged=True))
        if found.given(hyper).condition.max() < limits.MAX_CONDITION:
            return found
    for unit, power in zip(joint.units, powers, strict=True):
        unit.power = power
    return guide


def _holding(joint: Joint, unknowns: Array) -> Joint:
    return joint.damped(joint.multipliers, _DAMPING).damped(unknowns, _STIFF)


def _other_scores(joint: Joint, own: _Fit, plain: Array, rng: np.random.Generator) -> Array:
    """Starts in which each trait's scores are mirrored, or follow the rows of one multiplier.

    Modes differ in which rows the scores explain, and the rest have small multipliers.
    """
    shifts, leaders = own.x - plain, []
    for trait in joint.traits:
        ranked = trait.multipliers[np.argsort(shifts[trait.multipliers, 0])]
        leaders.append(np.append(ranked[:_WEAKEST], rng.permutation(ranked[_WEAKEST:])[:_RANDOM]))
    starts = plain.repeat((count := max(map(len, leaders))) + 1, axis=1)
    muted, hyper = starts.copy(), repeated(own.hyper, starts)
    muted[joint.multipliers] -= _MUTED
    silent = joint.gradient(muted[:, :1], own.hyper)
    muted[np.stack([np.resize(x, count) for x in leaders]), np.arange(count)] += _MUTED
    sds = joint.precisions(own.quadratic, own.hyper) ** -0.5
    pulls = (joint.gradient(muted, hyper) - silent) * sds
    for at in (trait.scores for trait in joint.traits):
        # A fit may have stopped between two modes, where the scores are near zero.
        size = max(np.quantile(np.abs(shifts[at] / sds[at]), 0.9), _LEAST_START)
        starts[at, :-1] += (pulls[at] / (np.abs(pulls[at]).max(0) + 1e-300) * size * sds[at])[
            :, :-1
        ]
        starts[at, -1:] -= shifts[at]
    return starts


def _unlike(joint: Joint, starts: Array, own: _Fit, plain: Array) -> Array:
    """The starts that do not come back when the multipliers and the scores are fitted in turn.

    Multipliers are kept down: scores that are fitted to their own rows would draw them up.
    """
    at, most = joint.multipliers, plain + _RISE
    for turn in range(_TURNS):
        hyper = repeated(own.hyper, starts)
        starts = approach(_holding(joint, joint.scores), starts, hyper, 2)
        starts[at] = np.minimum(starts, np.maximum(most, own.x) if turn else most)[at]
        starts = approach(_holding(joint, at), starts, hyper, 1)
        if not (starts := starts[:, ~_are_alike(joint, starts, own).all(0)]).size:
            return starts
    return np.hstack([starts, *_singly(joint, starts, own)])


def _singly(joint: Joint, starts: Array, own: _Fit) -> Iterator[Array]:
    """Where several traits have moved, each by itself, as another's loss would hide its gain."""
    for start, is_alike in zip(starts.T, _are_alike(joint, starts, own).T, strict=True):
        moved = [np.append(x.scores, x.multipliers) for x in compress(joint.traits, ~is_alike)]
        for kept in moved if moved[1:] else ():
            x, back = start[:, None].copy(), np.setdiff1d(np.concatenate(moved), kept)
            x[back] = own.x[back]
            yield x


def _are_alike(joint: Joint, x: Array, fit: _Fit) -> Array:
    """Whether each trait's scores agree but for a shift and a scale, or to within their errors."""
    both, found = np.hstack([fit.x, x]) * np.sqrt(joint.precisions(fit.quadratic, fit.hyper)), []
    for scores in (both[trait.scores] for trait in joint.traits):
        is_near = np.sum((scores[:, 1:] - scores[:, :1]) ** 2, axis=0) < _NEAR**2
        centred = scores - scores.mean(0)
        lengths = np.linalg.norm(centred, axis=0)
        found.append(is_near | (centred[:, 0] @ centred > _ALIKE * lengths[0] * lengths)[1:])
    return np.stack(found)


def _is_left(guide: Guide, other: _Fit, own: _Fit, rng: np.random.Generator) -> bool:
    """Whether most chains from the other fit soon reach the guide's own.

    The moves are reversible, so chains then also go there as often as its mass asks.
    """
    joint, gaussian = guide.joint, guide.given(other.hyper)
    spread = joint.gaussians(other.quadratic)(other.hyper)
    x = other.x + spread.colour(rng.standard_normal((joint.size, _CHAINS)))
    x = np.where(np.isfinite(joint.logp(x, hyper := repeated(other.hyper, x))), x, other.x)
    state, kernel = (
        State.at(guide, hyper, gaussian.uncolour(x) - gaussian.centre),
        Correction(guide, 12, None),
    )
    line, has_left = (other.x - own.x)[joint.multipliers, 0], np.zeros(_CHAINS, dtype=bool)
    for _ in range(_PATHS):
        state, _ = kernel.turn(state, rng)
        has_left |= line @ (state.x - own.x)[joint.multipliers] < line @ line / 4
        if has_left.mean() >= 0.75:
            return True
    return False


class _Fitter:
    """All its fits use the same noise, so that their bounds differ little by chance."""

    def __init__(self, joint: Joint, rng: np.random.Generator) -> None:
        half = rng.choice([-1.0, 1.0], (joint.size, _PAIRS))
        self._exact, self._white = joint, np.hstack([half, -half])
        self._joint = joint.minorised().damped(joint.multipliers, _DAMPING)

    def at(self, x: Array, hyper: Hyper) -> _Fit:
        return _Fit(x, hyper, self._joint.expand(x, hyper), 0 * x, 0 * x)

    def with_scales(self, fit: _Fit) -> tuple[Guide, _Fit]:
        """The hyperparameters go to their mode under each Gaussian model."""
        joint, point = self._exact, fit.hyper.points[:, 0]
        guide = Guide(joint, fit.quadratic, Mode(point, np.eye(len(point)), 0.0))
        for step in range(_STEPS):
            fit = self._step(fit)
            if not np.isfinite(fit.bound):
                break
            if not (fit.has_converged or step % 3 == 1):
                continue
            before, guide = guide.mode.centre, guide.with_quadratic(fit.quadratic)
            if joint.dimension and guide.mode.distance(before) > 0.5:
                old, new = (y.colour(y.centre) for y in map(guide.given, (fit.hyper, guide.centre)))
                fit = replace(fit, x=fit.x + new - old, hyper=guide.centre, rate=_RATE)
            elif fit.has_converged:
                return guide, fit
        raise PoorGuide("No Gaussian model can be fitted to {}")

    def others(self, starts: Array, own: _Fit) -> Iterator[_Fit]:
        """The fits from these starts that end away from `own`, and from each other."""
        known = [own]
        for x in starts.T:
            fit = self.settled(self.at(x[:, None], own.hyper), known)
            if np.isfinite(fit.bound) and self._is_new(fit, known):
                known.append(fit)
                yield fit

    def settled(self, fit: _Fit, known: Sequence[_Fit] = ()) -> _Fit:
        """At its hyperparameters. It stops once it is like one of the `known`."""
        for _ in range(_STEPS):
            fit = self._step(fit)
            if fit.has_converged or not self._is_new(fit, known):
                break
        return fit

    def with_own_scales(self, fit: _Fit, own: _Fit) -> _Fit:
        """Another mode may need other hyperparameters to show its mass."""
        with contextlib.suppress(PoorGuide):
            if self._joint.dimension:
                _, free = self.with_scales(replace(fit, rate=_RATE))
                if free.bound > fit.bound and self._is_new(free, [own]):
                    return free
        return fit

    def _is_new(self, fit: _Fit, known: Sequence[_Fit]) -> bool:
        return not any(_are_alike(self._joint, fit.x, y).all() for y in known)

    def _step(self, fit: _Fit) -> _Fit:
        joint, hyper = self._joint, repeated(fit.hyper, self._white)
        gaussian = joint.gaussians(fit.quadratic)(fit.hyper)
        noise, log_volume = gaussian.colour(self._white), float(gaussian.log_volume[0])
        quadratic = joint.expand(fit.x + noise, hyper, averaged=True)
        quadratic = fit.quadratic + fit.rate * (quadratic - fit.quadratic)
        gaussian = joint.gaussians(quadratic)(fit.hyper)
        white = gaussian.whiten(joint.gradient(fit.x + noise, hyper).mean(1, keepdims=True))
        step = gaussian.colour(white)
        # The scores' variances follow the multipliers, so full steps overshoot their common size.
        swings = np.vdot(white, gaussian.uncolour(fit.step)) < 0
        rate = fit.rate / 2 if swings else min(1.5 * fit.rate, _RATE)
        before = joint.logp(fit.x + noise, hyper).mean()
        for share in rate * _SHRINKS:
            if (after := joint.logp(fit.x + share * step + noise, hyper).mean()) > before:
                break
        else:
            share, after = 0.0, before
        # Along a valley they are far too short, and so gather momentum while they agree with it.
        has_turned = np.vdot(white, gaussian.uncolour(fit.move)) < 0
        move = share * step + _MOMENTUM * fit.move * (not has_turned)
        if not np.isfinite(joint.logp(fit.x + move + noise, hyper)).all():
            move = share * step
        is_short = np.sum(gaussian.uncolour(move) ** 2) < _TOLERANCE
        has_converged = not share or rate < _LEAST_RATE or is_short
        bound = after + log_volume
        return _Fit(fit.x + move, fit.hyper, quadratic, step, move, rate, bound, has_converged)
