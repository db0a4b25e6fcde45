"""Fits the nearest Gaussian model, in which each row's log likelihood is a fixed quadratic.

Newton's method gives the first quadratics. Their slopes and curvatures are then averaged over draws
from the model itself, which is a step of Gaussian variational inference.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from conjmc import limits
from conjmc.gaussian.whitening import Whitening
from conjmc.mcmc.search.modes import Mode, find_modes
from conjmc.numerics.arrays import Array, spans
from conjmc.routes.nearly_conjugate.joint import Hyper, Joint
from conjmc.routes.nearly_conjugate.newton import maximise

_ALTERNATIONS, _ROUNDS = 30, 10
_DRAWS = 32
_OUTWARDS, _NEGLIGIBLE = np.array([1, 2, 3, 4, 6, 9, 14]), 8.0  # in sds, and in log density
_GOOD_VARIANCE = 0.05  # of the log weights
_ASTRAY = 10.0  # in log density, for each unknown
_FAILS = "The Gaussian model nearest to that of {} fails where it may have mass"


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

    def with_quadratic(self, quadratic: Array) -> "Guide":
        """At the mode of the hyperparameters that is nearest to this one."""
        guide = Guide(self.joint, quadratic, self.mode)
        if not self.joint.dimension:
            return guide
        [logp] = guide.log_marginal(self.mode.centre[None])
        start = Mode(self.mode.centre, self.mode.root, logp)
        modes = find_modes(guide.log_marginal, [start]) if np.isfinite(logp) else [start]
        return Guide(self.joint, quadratic, modes[0])


def laplace(joint: Joint, x: Array, hyper: Hyper) -> tuple[Guide, Array]:
    """The guide that is expanded about the field's mode, and that mode, from one start."""
    point = hyper.points[:, 0]
    mode = Mode(point, np.eye(len(point)), 0.0)
    for _ in range(_ALTERNATIONS):
        found = maximise(joint, x, hyper)
        if not (found.converged.all() and np.isfinite(found.log_volume).all()):
            raise PoorGuide("Newton's method finds no mode of {}")
        guide = Guide(joint, found.quadratic, mode).with_quadratic(found.quadratic)
        if joint.has_heavy_tails and not _is_definite(guide):  # outliers have negative curvature
            guide = Guide(joint, found.quadratic, mode)
            guide = guide.with_quadratic(joint.minorised().expand(found.x, hyper))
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


def _is_definite(guide: Guide) -> bool:
    """At its mode, and a little way to either side."""
    steps = guide.mode.root.T / np.linalg.norm(guide.mode.root, axis=0)[:, None] / 10
    points = guide.mode.centre + np.vstack([np.zeros(len(steps)), steps, -steps])
    return not np.isnan(guide.log_marginal(points)).any()


def defined_throughout(guide: Guide, x: Array, rng: np.random.Generator) -> Guide:
    """A guide that has a Gaussian wherever the hyperparameters have mass. `x` is the field's mode.

    Rows of negative curvature outweigh a prior that is wide enough, and no chain passes that scale.
    """
    if not _has_wall(guide, x, 2 * _NEGLIGIBLE):  # Laplace's method underweighs such a tail
        return guide
    joint = guide.joint.clipped()
    clipped = replace(guide, joint=joint).with_quadratic(joint.expand(x, guide.centre))
    if _has_wall(guide := replace(averaged(clipped, rng), joint=guide.joint), x, _NEGLIGIBLE):
        raise PoorGuide(_FAILS)
    return guide


def require_near(guide: Guide, x: Array, hyper: Hyper) -> None:
    """Refuse a guide that is centred far below the field's mode, which is `x` at `hyper`.

    A row with a slope and no curvature can pull the Gaussian away from all mass.
    """
    joint, gaussian = guide.joint, guide.given(guide.centre)
    fall = joint.logp(x, hyper) - joint.logp(gaussian.colour(gaussian.centre), guide.centre)
    if not fall[0] < _ASTRAY * (joint.size + 10):
        raise PoorGuide(_FAILS)


def _has_wall(guide: Guide, x: Array, depth: float) -> bool:
    joint, mode = guide.joint, guide.mode
    if joint.is_concave or not joint.dimension:
        return False
    moves = mode.root @ mode.root.T / np.linalg.norm(mode.root, axis=1)[:, None]
    points = mode.centre + np.vstack([moves, -moves])[:, None] * _OUTWARDS[:, None]
    fails = np.isnan(guide.log_marginal(np.vstack(points))).reshape(len(points), -1)
    if not len(lines := np.flatnonzero(fails.any(1))):
        return False
    # The last place before each failure stands for those between the two.
    last = points[lines, np.maximum(fails[lines].argmax(1) - 1, 0)]
    hyper = joint.hyper(np.vstack([mode.centre, last]))
    ends = maximise(joint, x.repeat(len(last) + 1, axis=1), hyper)
    masses = ends.logp + ends.log_volume
    return not np.all(masses[1:] < masses[0] - depth)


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
        if len(valid) < _DRAWS / 2:
            break
        spread = np.var((logps + np.sum(white**2, axis=0) / 2)[valid])
        if not dimension and spread < _GOOD_VARIANCE:
            break
        if target is None:
            target = joint.expand(x[:, valid], hyper.take(valid), averaged=True)
        mixed = guide.quadratic + share * (target - guide.quadratic)
        if not np.isfinite(mixed).all():
            break
        trial = guide.with_quadratic(mixed)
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
