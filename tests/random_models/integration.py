"""Three ways to integrate a density: a grid, importance sampling, and many Metropolis chains.

`evaluate` takes (N, D) points to their log density and the conditional means and variances of what
is asked about. `height` gives the log density alone.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

DRAWS, CHAINS = 4096, 128
DEGREES = 5
# For each dimension: the first spacing, the reach, the error aimed at, and the nodes after which
# to stop, unless the answer is still rough.
_GRIDS = {1: (0.25, 16, 1e-9, 8000), 2: (0.5, 9, 2e-6, 10_000), 3: (0.7, 7.5, 1e-4, 10_000)}
_ROUGH = 1e-3


class Unsure(Exception):
    """The oracle cannot vouch for an answer."""


@dataclass(frozen=True)
class Integral:
    """`errors` bounds that of the log mass, and then each element's moments, relative to its sd.

    `points` are draws, in an order that keeps dependent ones together.
    """

    method: str
    log_mass: float
    mean: np.ndarray
    variance: np.ndarray
    errors: np.ndarray
    points: np.ndarray


@dataclass(frozen=True)
class Frame:
    centre: np.ndarray
    root: np.ndarray

    def whiten(self, points):
        return (points - self.centre) @ np.linalg.inv(self.root).T

    def propose(self, rng, count):
        """Student-t points, and their log density."""
        size = len(self.centre)
        white = rng.standard_normal((count, size))
        white /= np.sqrt(rng.chisquare(DEGREES, (count, 1)) / DEGREES)
        return self.centre + white @ self.root.T, self.log_density(white)

    def log_density(self, white):
        """Of the Student-t, at whitened points."""
        half = (DEGREES + len(self.centre)) / 2
        constant = special.gammaln(half) - special.gammaln(DEGREES / 2)
        constant -= len(self.centre) / 2 * np.log(DEGREES * np.pi) + np.linalg.slogdet(self.root)[1]
        return constant - half * np.log1p(np.vecdot(white, white) / DEGREES)


def widths(height, start):
    """How far each coordinate can move, alone, before the log density changes by about one."""
    steps = 3.0 ** np.arange(-32, 48)
    moves = np.eye(len(start))[:, None] * steps[:, None]
    heights = height(np.concatenate([[start], (start + moves).reshape(-1, len(start))]))
    if not np.isfinite(heights[0]):
        raise Unsure("no density at the truth")
    changed = np.abs(heights[1:].reshape(len(start), -1) - heights[0]) > 1
    return steps[changed.argmax(1)] / 2


def fit_frame(height, start, scales, rng):
    """Match a Student-t to the density's moments. Also gives a rough log mass."""
    frame, count, settled = Frame(start, np.diag(scales)), 100 + 100 * len(start), 0
    for _ in range(40):
        points, own = frame.propose(rng, count)
        ratios = height(points) - own
        if np.isfinite(ratios).sum() < count / 10:
            frame = Frame(frame.centre, frame.root / 3)
            continue
        for heat in 0.6 ** np.arange(60):
            weights = special.softmax(heat * ratios)
            if 1 / (weights @ weights) > count / 10:
                break
        white = frame.whiten(points)
        shift = weights @ white
        cov = (weights * (white - shift).T) @ (white - shift) + 1e-6 * np.eye(len(start))
        frame = Frame(frame.centre + frame.root @ shift, frame.root @ np.linalg.cholesky(cov))
        settled += heat == 1 and np.abs(np.log(np.linalg.eigvalsh(cov))).max() < 0.8
        if settled == 2:
            break
    return frame, special.logsumexp(ratios) - np.log(count)


def _summary(log_weights, means, variances):
    log_mass = special.logsumexp(log_weights)
    held = log_weights > log_mass - 200
    weights, means = np.exp(log_weights[held] - log_mass), means[:, held]
    origin = means[:, weights.argmax()]
    shift = (means - origin[:, None]) @ weights
    squares = variances[:, held] + (means - origin[:, None] - shift[:, None]) ** 2
    return log_mass, origin + shift, squares @ weights


def _gap(first, second):
    """Between two summaries, in the layout of `Integral.errors`."""
    sd, other_sd = np.sqrt(first[2]), np.sqrt(second[2])
    moved = np.maximum(np.abs(first[1] - second[1]), np.abs(sd - other_sd))
    return np.append(abs(first[0] - second[0]), np.where(moved == 0, 0, moved / sd))


def on_grid(evaluate, frame, rng):
    """The trapezoid rule in sinh-stretched coordinates, on ever finer grids with random offsets.

    The error is the change from coarser grids, plus the change from leaving out the outer shell.
    """
    size = len(frame.centre)
    spacing, reach, aim, most = _GRIDS[size]
    summaries, changes = [], []
    while True:
        axes = np.arange(-reach, reach, spacing) + spacing * rng.random((size, 1))
        t = np.stack(np.meshgrid(*axes), -1).reshape(-1, size)
        radius = np.linalg.norm(t, axis=1)
        t, radius = t[radius < reach], radius[radius < reach]
        points = frame.centre + 2 * np.sinh(t / 2) @ frame.root.T
        heights, means, variances = evaluate(points)
        log_weights = heights + np.log(spacing * np.cosh(t / 2)).sum(1)
        log_weights += np.linalg.slogdet(frame.root)[1]
        if not np.isfinite(log_weights).any():
            raise Unsure("no density on the grid")
        summaries.append(_summary(log_weights, means, variances))
        inner = np.where(radius < reach - 1, log_weights, -np.inf)
        outside = _gap(summaries[-1], _summary(inner, means, variances))
        if outside.max() > aim and reach < _GRIDS[size][1] + 4:
            reach += 2
        if len(summaries) > 1:
            changes.append(_gap(*summaries[-1:-3:-1]))
            # At a kink the changes are erratic, so one that is small may be so by chance.
            errors = changes[-1] + outside + (changes[-2] / 10 if len(changes) > 1 else 0)
            if errors.max() < aim or len(t) > most * (6 if errors.max() > _ROUGH else 1):
                chosen = rng.choice(len(t), DRAWS, p=special.softmax(log_weights))
                return Integral("grid", *summaries[-1], errors, points[chosen])
        spacing *= 0.5 if size == 1 else 0.7


def on_two_grids(evaluate, frames, rng):
    """For two modes: the density is split smoothly into a share for each."""

    def share_of(own):
        def evaluate_share(points):
            heights, *moments = evaluate(points)
            nearness = [-4 * np.log1p((frame.whiten(points) ** 2).sum(1) / 8) for frame in frames]
            return heights + special.log_softmax(nearness, axis=0)[own], *moments

        return evaluate_share

    parts = [on_grid(share_of(own), frame, rng) for own, frame in enumerate(frames)]
    fields = ("log_mass", "mean", "variance", "errors")
    *summary, which = mix(*([getattr(part, f) for part in parts] for f in fields), rng)
    return Integral("grid", *summary, np.choose(which, [part.points for part in parts]))


def mix(log_masses, means, variances, errors, rng):
    """The log mass, moments and errors of a sum of parts, and the part of each draw."""
    shares, means, errors = special.softmax(log_masses), np.array(means), np.array(errors)
    origin = means[shares.argmax()]
    shift = shares @ (means - origin)
    squares = shares[:, None] * (variances + (means - origin - shift) ** 2)
    variance = squares.sum(0)
    # A light part that lies far off may hold much of the variance.
    weights = np.maximum(shares[:, None], squares / np.maximum(variance, 1e-300))
    of_moments = (weights * (errors[:, 1:] + errors[:, :1])).sum(0)
    errors = np.append(shares @ errors[:, 0], of_moments)
    which = rng.choice(len(shares), (DRAWS, 1), p=shares)
    return special.logsumexp(log_masses), origin + shift, variance, errors, which


def by_importance(evaluate, frame, rng, count=16_384):
    """None if the weights are too uneven to trust. Errors are six standard errors."""
    points, own = frame.propose(rng, count)
    heights, means, variances = evaluate(points)
    log_weights = heights - own - np.log(count)
    weights = special.softmax(log_weights)
    if not (weights @ weights < 8 / count and weights.max() < 0.004):
        return None
    whole, batches = _summary(log_weights, means, variances), np.arange(count).reshape(32, -1)
    gaps = [
        _gap(whole, _summary(log_weights[own] + np.log(32), means[:, own], variances[:, own]))
        for own in batches
    ]
    errors = 6 * np.sqrt(np.mean(np.square(gaps), 0) / 31)
    return Integral("importance", *whole, errors, points[resample(weights, DRAWS, rng)])


def resample(weights, count, rng):
    """Systematically, so that the copies of a point are adjacent."""
    return np.searchsorted(weights.cumsum(), (np.arange(count) + rng.random()) / count)


def by_chains(height, frame, start, rng, thinning=16):
    """Draws alone, chain after chain. Half of the chains start at `start`, and half widely."""
    points = frame.propose(rng, CHAINS)[0]
    points[: CHAINS // 2] = start
    heights, root, step, kept = height(points), frame.root, 1 / np.sqrt(len(start)), []
    warm_up = 20 * thinning
    for sweep in range(warm_up + thinning * DRAWS // CHAINS):
        lengths = step * np.exp(rng.normal(0, 0.7, (CHAINS, 1)))
        proposed = points + lengths * rng.standard_normal(points.shape) @ root.T
        own = height(proposed)
        accepted = np.log(rng.random(CHAINS)) < own - heights
        points = np.where(accepted[:, None], proposed, points)
        heights = np.where(accepted, own, heights)
        if sweep < warm_up:
            step *= np.exp((accepted.mean() - 0.3) / 2)
            if sweep % 80 == 79:
                white = frame.whiten(points)
                root = frame.root @ np.linalg.cholesky(np.atleast_2d(np.cov(white.T)))
        elif sweep % thinning == 0:
            kept.append(points)
    draws = np.stack(kept, 1).reshape(DRAWS, -1)
    return Integral("chains", np.nan, np.nan, np.nan, np.inf, draws)
