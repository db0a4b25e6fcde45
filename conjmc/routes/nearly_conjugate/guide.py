"""Fits the nearest Gaussian model, in which each row's log likelihood is a fixed quadratic.

Newton's method gives the first quadratics. Their slopes and curvatures are then averaged over draws
from the model itself, which is a step of Gaussian variational inference.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.gaussian.whitening import Whitening
from conjmc.mcmc.search.modes import Mode, choose_starts, find_modes
from conjmc.mcmc.search.multistart import SEARCHES, scattered
from conjmc.numerics.arrays import Array, spans
from conjmc.routes.nearly_conjugate.joint import Hyper, Joint
from conjmc.routes.nearly_conjugate.newton import maximise

_ALTERNATIONS, _ROUNDS = 30, 10
_DRAWS = 32
_SCATTERED = 16  # points of each search, and as many more for each hyperparameter up to four
_GOOD_VARIANCE = 0.05  # of the log weights
_VALLEY = 2.0  # in log density, between two modes that count as apart


class PoorGuide(Exception):
    """The Gaussian model is of no use. The message says why, with `{}` for the variables."""


@dataclass(frozen=True)
class Guide:
    """The Gaussian model of a `quadratic`, and a Laplace approximation of its hyperparameters."""

    joint: Joint
    quadratic: Array
    mode: Mode

    @functools.cached_property
    def given(self) -> Callable[[Hyper], Whitening]:
        """The field's Gaussian at each of some hyperparameters."""
        gaussians = self.joint.gaussians(self.quadratic)
        if self.joint.dimension:
            return gaussians
        only = gaussians(self.centre)
        return lambda _: only

    @functools.cached_property
    def centre(self) -> Hyper:
        return self.joint.hyper(self.mode.centre[None])

    def log_marginal(self, points: Array) -> Array:
        """Of the hyperparameters, up to a constant. NaN where rounding hides it."""
        logps = np.empty(len(points))
        for span in spans(len(points), max(limits.CHUNK_STACK // self.joint.peak, 1)):
            gaussian = self.given(hyper := self.joint.hyper(points[span]))
            is_known = gaussian.condition < limits.MAX_CONDITION
            logps[span] = hyper.logp + np.where(is_known, gaussian.log_integral, np.nan)
        return logps

    def with_quadratic(self, quadratic: Array, starts: Sequence[Mode] = ()) -> list["Guide"]:
        """One for each mode of the hyperparameters, largest first."""
        guide = Guide(self.joint, quadratic, self.mode)
        if not self.joint.dimension:
            return [guide]
        if not starts:
            [logp] = guide.log_marginal(self.mode.centre[None])
            starts = [Mode(self.mode.centre, self.mode.root, logp)] if np.isfinite(logp) else []
        if not starts:
            raise PoorGuide("The Gaussian model nearest to that of {} has no density")
        return [Guide(self.joint, quadratic, x) for x in find_modes(guide.log_marginal, starts)]

    def searched(self, rng: np.random.Generator, each: int) -> list["Guide"]:
        """At the modes that independent searches reach, with `each` starts from the prior."""
        if not (dimension := self.joint.dimension):
            return [self]
        points = scattered(self.joint.marginal, SEARCHES, _SCATTERED * min(dimension, 4), rng)
        points[:, 0] = self.mode.centre
        logps = self.log_marginal(points.reshape(-1, dimension)).reshape(SEARCHES, -1)
        if not each:
            return self.with_quadratic(self.quadratic, choose_starts(points[0], logps[0], 1))
        pairs = zip(points[:, 1:], logps[:, 1:], strict=True)
        starts = [start for pair in pairs for start in choose_starts(*pair, each)]
        return self.with_quadratic(self.quadratic, [self.mode, *starts])


def laplace(joint: Joint, x: Array, hyper: Hyper, rng: np.random.Generator) -> tuple[Guide, Array]:
    """The guide that is expanded about the field's mode, and that mode, from one start."""
    point = hyper.points[:, 0]
    mode = Mode(point, np.eye(len(point)), 0.0)
    for done in range(_ALTERNATIONS):
        found = maximise(joint, x, hyper)
        if not (found.converged.all() and np.isfinite(found.log_volume).all()):
            raise PoorGuide("Newton's method finds no mode of {}")
        guide = Guide(joint, found.quadratic, mode)
        guide = (guide.with_quadratic(found.quadratic) if done else guide.searched(rng, 0))[0]
        if not joint.dimension:
            return guide, found.x
        moved, mode, hyper = guide.mode.distance(mode.centre), guide.mode, guide.centre
        gaussian = guide.given(hyper)
        x = gaussian.colour(gaussian.centre)
        if not joint.logp(x, hyper) > joint.logp(found.x, hyper):
            x = found.x
        elif moved < 1:
            break
    return guide, x


def averaged(guide: Guide, rng: np.random.Generator) -> Guide:
    """Steps that would not raise the mean log weight are halved."""
    joint, dimension = guide.joint, guide.joint.dimension
    half = rng.standard_normal((joint.size + dimension, _DRAWS // 2))
    white, scores = np.split(np.hstack([half, -half]), [joint.size])

    def draws(of: Guide) -> tuple[Array, Hyper, Array]:
        points = of.mode.centre + (of.mode.root @ scores.clip(-2, 2)).T
        gaussian = of.given(hyper := joint.hyper(points))
        x = gaussian.colour(gaussian.centre + white)
        return (
            x,
            hyper,
            joint.logp(x, hyper) + gaussian.log_volume + np.sum(half**2) / half.shape[1] / 2,
        )

    (x, hyper, logps), share, target = draws(guide), 1.0, None
    for _ in range(_ROUNDS):
        valid = np.flatnonzero(np.isfinite(logps))
        spread = np.var((logps + np.sum(white**2, axis=0) / 2)[valid])
        if len(valid) < _DRAWS / 2 or (not dimension and spread < _GOOD_VARIANCE):
            break
        if target is None:
            target = joint.expand(x[:, valid], hyper.take(valid), averaged=True)
        mixed = guide.quadratic + share * (target - guide.quadratic)
        if not np.isfinite(mixed).all():
            break
        trial = guide.with_quadratic(mixed)[0]
        found = draws(trial)
        gains = (found[2] - logps)[valid]
        gain = (
            np.mean(gains)
            + trial.mode.log_mass
            - trial.mode.logp
            - guide.mode.log_mass
            + guide.mode.logp
        )
        if gain > 0:
            guide, (x, hyper, logps), target = trial, found, None
        else:
            share /= 2
        if abs(gain) < 0.3 + np.sqrt(spread) / 10:
            break
    return guide


def require_one_mode(guide: Guide, rng: np.random.Generator) -> Guide:
    """At the best mode of the hyperparameters, if no other has any weight."""
    best, *others = guide.searched(rng, 2)
    least = best.mode.log_mass + np.log(limits.MAX_MISSED_MASS)
    for other in (x.mode for x in others if x.mode.log_mass > least):
        between = np.linspace(best.mode.centre, other.centre, 9)
        if not np.all(best.log_marginal(between) > min(best.mode.logp, other.logp) - _VALLEY):
            raise PoorGuide("The scales of {} have several modes")
    return best
