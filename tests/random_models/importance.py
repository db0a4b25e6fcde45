"""Weighs modes by importance sampling from an adapted mixture of Student-t distributions."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from tests.random_models.integration import DEGREES, Frame, Unsure, fit_frame, widths

_WIDE_SHARE, _EVEN_SHARE = 0.05, 0.15  # of the proposals: as the prior, and alike for all frames
_MOST_FRAMES = 40
_MOST_BATCHES = 12
_LARGEST_WEIGHT = 12  # over the effective points


@dataclass(frozen=True)
class Mixture:
    """`log_masses` is the target's under each frame. `wide` is never adapted."""

    wide: Frame
    frames: list
    log_masses: list

    @property
    def shares(self):
        """No frame is starved, so a mode whose mass was misjudged is still visited."""
        own = (1 - _EVEN_SHARE - _WIDE_SHARE) * special.softmax(self.log_masses)
        return np.append(own + _EVEN_SHARE / len(own), _WIDE_SHARE)

    def log_parts(self, points):
        parts = [frame.log_density(frame.whiten(points)) for frame in (*self.frames, self.wide)]
        return np.log(self.shares)[:, None] + parts

    def log_density(self, points):
        return _log_sum(self.log_parts(points))

    def propose(self, rng, count):
        pairs = zip((*self.frames, self.wide), rng.multinomial(count, self.shares), strict=True)
        return rng.permutation(np.concatenate([frame.propose(rng, n)[0] for frame, n in pairs]))

    def with_frame(self, frame, log_mass):
        return Mixture(self.wide, [*self.frames, frame], [*self.log_masses, log_mass])


def cover(height, wide, points, rng):
    """Fit a frame at the highest point, then at each that the mixture would propose too seldom."""
    heights, mixture = height(points), Mixture(wide, [], [])
    # A lower point cannot make up for its height by any volume that these models have.
    high = heights > heights.max() - 40 - 3 * points.shape[1]
    points, heights = points[high], heights[high]

    def excess():
        return heights - mixture.log_density(points) - special.logsumexp(mixture.log_masses)

    worst = heights.argmax()
    while len(mixture.frames) < _MOST_FRAMES:
        scales = widths(height, points[worst])
        mixture = mixture.with_frame(*fit_frame(height, points[worst], scales, rng))
        if excess()[worst] > 2:  # the fit drifted off, as from a spike to its slab
            frame = Frame(points[worst], np.diag(scales))
            peak = frame.log_density(0 * scales)
            mixture = mixture.with_frame(frame, heights[worst] - peak)
        heights[worst] = -np.inf
        if excess()[worst := excess().argmax()] < 2:
            break
    return mixture


def sample(height, mixture, rng, effective=12_000, batch_size=4096):
    """Points, their weights, the log mass, and six of its standard errors.

    The points that count are proposed after the mixture has stopped adapting.
    """

    size = batch_size * (1 + len(mixture.wide.centre) // 4)

    def batch():
        points = mixture.propose(rng, size)
        return points, height(points) - mixture.log_density(points)

    for rounds in (8, 4, 4):
        for _ in range(rounds):
            points, ratios = batch()
            mixture, weights = _adapted(mixture, points, ratios), special.softmax(ratios)
            if weights @ weights < 2.5 / size and weights.max() < 20 / size:
                break
        batches = []
        for _ in range(_MOST_BATCHES):
            batches.append(batch())
            points, ratios = map(np.concatenate, zip(*batches, strict=True))
            weights = special.softmax(ratios)
            if weights @ weights < 1 / effective and weights.max() < _LARGEST_WEIGHT / effective:
                error = 6 * np.sqrt(weights @ weights - 1 / len(weights))
                return points, weights, special.logsumexp(ratios) - np.log(len(ratios)), error
        mixture = _adapted(mixture, points, ratios)
    raise Unsure(f"importance sampling has {1 / (weights @ weights):.0f} effective points")


def _adapted(mixture, points, ratios):
    """Put new frames on the heaviest points, and take two steps of weighted EM."""
    ratios = ratios - np.log(len(ratios))
    log_mass = special.logsumexp(ratios)
    before = mixture.log_density(points)
    for _ in range(3):
        left = ratios + before - mixture.log_density(points)
        if left.max() < log_mass + np.log(8 / len(ratios)) or len(mixture.frames) >= _MOST_FRAMES:
            break
        point = points[left.argmax()]
        nearest = mixture.frames[mixture.log_parts(point[None])[:-1].argmax()]
        mixture = mixture.with_frame(Frame(point, 0.8 * nearest.root), log_mass - 3)
    points, ratios = points[np.isfinite(ratios)], ratios[np.isfinite(ratios)]
    for _ in range(2):
        parts = mixture.log_parts(points)[:-1]
        parts += ratios - _log_sum(parts)
        frames = [_refitted(x, points, own) for x, own in zip(mixture.frames, parts, strict=True)]
        mixture = Mixture(mixture.wide, frames, list(_log_sum(parts.T)))
    return mixture


def _refitted(frame, points, log_weights):
    """With few effective points it stays near the old frame. The largest weights are capped."""
    weights = np.exp(np.minimum(log_weights - np.partition(log_weights, -8)[-8], 0))
    weights /= weights.sum()
    white, size = frame.whiten(points), len(frame.centre)
    trust = 1 / (1 + 2 * size * (weights @ weights))
    robust = weights * (DEGREES + size) / (DEGREES + np.vecdot(white, white))
    shift = trust * (robust @ white) / robust.sum()
    cov = trust * (robust * (white - shift).T) @ (white - shift) + (1 - trust) * np.eye(size)
    return Frame(frame.centre + frame.root @ shift, frame.root @ np.linalg.cholesky(cov))


def _log_sum(terms):
    """Over the first axis, of finite terms. SciPy's takes several times as long."""
    top = terms.max(0)
    return top + np.log(np.exp(terms - top).sum(0))
