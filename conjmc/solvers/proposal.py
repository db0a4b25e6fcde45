"""A mixture of Student-t distributions that is fitted to weighted points of a posterior."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.arrays import Array
from conjmc.solvers.modes import Mode

_DEGREES = 12.0
# A share of the draws has far heavier tails, which bounds the weight of what the fit missed.
_WIDE_SHARE, _WIDE_DEGREES, _WIDE_SCALE = 0.06, 3.0, 1.3
_KNOTS = np.linspace(-2.1, 2.1, 7)
_MOST_COMPONENTS = 8
_TILT = 2.0


@dataclass(frozen=True)
class Proposal:
    """A mixture over scores: each coordinate, mapped linearly from its `knots` to fixed ones."""

    knots: Array
    weights: Array
    means: Array
    roots: Array

    @classmethod
    def at_modes(cls, modes: Sequence[Mode]) -> "Proposal":
        knots = np.tile(_KNOTS[:, None], len(modes[0].centre))
        weights = scipy.special.softmax([mode.log_mass for mode in modes]) + 0.02 * (len(modes) > 1)
        means, roots = np.stack([m.centre for m in modes]), np.stack([m.root for m in modes])
        return cls(knots, weights / weights.sum(), means, roots)

    @classmethod
    def fitted(cls, points: Array, weights: Array, rng: np.random.Generator) -> "Proposal":
        """Straighten each coordinate's skew, then fit as many components as the points support."""
        dimension, effective = points.shape[1], 1 / np.sum(weights**2)
        levels = scipy.special.ndtr(_KNOTS)
        knots = np.quantile(points, levels, axis=0, weights=weights, method="inverted_cdf")
        mean = weights @ points
        straight = mean + _KNOTS[:, None] * np.sqrt(weights @ (points - mean) ** 2)
        trust = effective / (effective + 100)
        knots = trust * knots + (1 - trust) * straight
        scores = _interpolate(points, knots, _KNOTS[:, None] + 0 * knots)[0]

        count = int(np.clip(effective / (8 * dimension * (dimension + 3)), 1, _MOST_COMPONENTS))
        centred = scores - weights @ scores
        overall = (centred.T * weights) @ centred
        overall += np.diag(np.diagonal(overall)) * dimension / effective**1.5
        means = scores[rng.choice(len(scores), count, replace=False, p=weights)]
        fit = cls(
            knots, np.full(count, 1 / count), means, np.stack([np.linalg.cholesky(overall)] * count)
        )
        for _ in range(12 if count > 1 else 1):
            shares = scipy.special.softmax(fit._log_components(scores, 1e6, 1.0), axis=0) * weights
            totals = shares.sum(1) + 1e-12
            means = shares @ scores / totals[:, None]
            gaps = scores - means[:, None]
            prior = (
                dimension + 2
            ) / effective  # keeps a component from shrinking onto a few points
            scatter = (gaps.mT * shares[:, None]) @ gaps + prior * overall
            fit = cls(
                knots,
                totals / totals.sum(),
                means,
                np.linalg.cholesky(scatter / (totals + prior)[:, None, None]),
            )
        return fit

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Points, and their log densities."""
        component = rng.choice(len(self.weights), count, p=self.weights)
        wide = rng.random(count) < _WIDE_SHARE
        degrees = np.where(wide, _WIDE_DEGREES, self._degrees)
        scale = np.where(wide, _WIDE_SCALE, 1) * np.sqrt(degrees / rng.chisquare(degrees))
        scores = rng.standard_normal((count, self.means.shape[1])) * scale[:, None]
        for index, (mean, root) in enumerate(zip(self.means, self.roots, strict=True)):
            scores[component == index] = mean + scores[component == index] @ root.T
        points, log_slopes = _interpolate(scores, _KNOTS[:, None] + 0 * self.knots, self.knots)
        narrow = self._log_components(scores, self._degrees, 1.0) + np.log1p(-_WIDE_SHARE)
        broad = self._log_components(scores, _WIDE_DEGREES, _WIDE_SCALE) + np.log(_WIDE_SHARE)
        return points, scipy.special.logsumexp(np.concatenate([narrow, broad]), axis=0) - log_slopes

    @property
    def _degrees(self) -> float:
        # A t differs more from a Gaussian the more dimensions it has.
        return float(_DEGREES + 3 * self.means.shape[1])

    def _log_components(self, scores: Array, degrees: float, scale: float) -> Array:
        dimension, gammaln = scores.shape[1], scipy.special.gammaln
        white = (scores - self.means[:, None]) @ np.linalg.inv(scale * self.roots).mT
        constant = (
            gammaln((degrees + dimension) / 2)
            - gammaln(degrees / 2)
            - dimension / 2 * np.log(degrees * np.pi)
        )
        heights = np.log(self.weights) - np.linalg.slogdet(scale * self.roots).logabsdet + constant
        return np.asarray(
            heights[:, None]
            - (degrees + dimension) / 2 * np.log1p(np.vecdot(white, white) / degrees)
        )


def _interpolate(values: Array, sources: Array, targets: Array) -> tuple[Array, Array]:
    """Map each column linearly between knots, and on beyond the ends; also sum the log slopes."""
    segment = np.sum(values >= sources[1:-1, None], axis=0)
    slopes = np.take_along_axis(np.diff(targets, axis=0) / np.diff(sources, axis=0), segment, 0)
    start, origin = np.take_along_axis(targets, segment, 0), np.take_along_axis(sources, segment, 0)
    return start + slopes * (values - origin), np.log(slopes).sum(1)


@dataclass(frozen=True)
class Tilted:
    """A proposal reweighted towards a polynomial fit of the log density, within fixed bounds.

    Where each evaluation is dear, a regression learns far more from a few than their weights do.
    """

    base: Proposal
    mode: Mode
    coefficients: Array

    @classmethod
    def fitted(
        cls, base: Proposal, mode: Mode, points: Array, heights: Array, log_base: Array
    ) -> "Tilted":
        design, log_ratios = _monomials(mode, points), heights - log_base
        level = float(scipy.special.logsumexp(log_ratios) - np.log(len(points)))
        weights = np.exp(np.minimum(log_ratios - level, 0) / 2)
        coefficients = np.linalg.lstsq(design * weights[:, None], (heights - level) * weights)[0]
        return cls(base, mode, coefficients)

    def tilt(self, points: Array, log_base: Array) -> Array:
        return np.asarray(
            np.clip(_monomials(self.mode, points) @ self.coefficients - log_base, -_TILT, _TILT)
        )

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Points, and their log densities up to a constant."""
        points, heights = np.empty((0, len(self.mode.centre))), np.empty(0)
        while len(points) < count:
            more, log_base = self.base.draw(rng, 4 * count)
            tilt = self.tilt(more, log_base)
            keep = rng.standard_exponential(len(more)) > _TILT - tilt
            points, heights = (
                np.concatenate([points, more[keep]]),
                np.append(heights, (log_base + tilt)[keep]),
            )
        return points[:count], heights[:count]


def _monomials(mode: Mode, points: Array) -> Array:
    """A full quadratic, and the third and fourth power of each coordinate, where skew lies."""
    scores = (points - mode.centre) / np.linalg.norm(mode.root, axis=1)
    first, second = np.triu_indices(scores.shape[1])
    return np.column_stack(
        [np.ones(len(points)), scores, scores[:, first] * scores[:, second], scores**3, scores**4]
    )
