"""Proposals for importance sampling: mixtures of Student-t distributions, fitted by EM."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy

from conjmc import limits
from conjmc.mcmc.search.modes import Mode, stacked
from conjmc.numerics.arrays import Array, spans

_DEGREES = 12.0
# A share of the draws has far heavier tails, which bounds the weight of what the fit missed.
_WIDE_SHARE, _WIDE_DEGREES, _WIDE_SCALE = 0.06, 3.0, 1.3
# Another is stretched along one coordinate, since a scale near zero has a long tail all alone.
_LONG_SHARE, _LONG_STRETCH = 0.06, 5.0
_KNOTS = np.linspace(-2.1, 2.1, 7)[:, None]
_MOST_COMPONENTS = 8
_TILT = 2.0


def kish_ess(weights: Array) -> float:
    """Kish's effective sample size, for weights that sum to 1."""
    return float(1 / np.sum(weights**2))


@dataclass(frozen=True)
class Proposal:
    """A Student-t mixture on normal scores, which are piecewise linear between the `knots`."""

    knots: Array
    weights: Array
    means: Array
    roots: Array

    @classmethod
    def at_modes(cls, modes: Sequence[Mode]) -> "Proposal":
        knots = np.tile(_KNOTS, len(modes[0].centre))
        weights = scipy.special.softmax([mode.log_mass for mode in modes]) + 0.2 / len(modes)
        means, roots, _ = stacked(modes)
        return cls(knots, weights / weights.sum(), means, roots)

    @classmethod
    def fitted(
        cls, points: Array, weights: Array, rng: np.random.Generator, detail: float = 1
    ) -> "Proposal":
        """Straighten each coordinate's skew, then fit as many components as the points support."""
        dimension, effective = points.shape[1], kish_ess(weights)
        levels = scipy.special.ndtr(_KNOTS[:, 0])
        knots = np.quantile(points, levels, axis=0, weights=weights, method="inverted_cdf")
        mean = weights @ points
        straight = mean + _KNOTS * np.sqrt(weights @ (points - mean) ** 2)
        trust = effective / (effective + 100)
        knots = trust * knots + (1 - trust) * straight
        scores = _interpolate(points, knots, _KNOTS)[0]

        supported = detail * effective / (8 * dimension * (dimension + 3))
        count = int(np.clip(supported, 1, _MOST_COMPONENTS))
        centred = scores - weights @ scores
        overall = (centred.T * weights) @ centred
        overall += np.diag(np.diagonal(overall)) * dimension / effective**1.5
        means = scores[rng.choice(len(scores), count, replace=False, p=weights)]
        roots = np.stack([np.linalg.cholesky(overall)] * count)
        fit = cls(knots, np.full(count, 1 / count), means, roots)
        for _ in range(12 if count > 1 else 1):
            squares = np.sum(fit._whitened(scores) ** 2, axis=-1)
            shares = scipy.special.softmax(fit._log_components(squares, 1e6), axis=0) * weights
            totals = shares.sum(1) + 1e-12
            means = shares @ scores / totals[:, None]
            gaps = scores - means[:, None]
            # This keeps a component from shrinking onto a few points.
            prior = (dimension + 2) / effective
            scatter = (gaps.mT * shares[:, None]) @ gaps + prior * overall
            roots = np.linalg.cholesky(scatter / (totals + prior)[:, None, None])
            fit = cls(knots, totals / totals.sum(), means, roots)
        return fit

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Points, and their log densities."""
        points = self.draw_points(rng, count)
        return points, self.log_density(points)

    def draw_points(self, rng: np.random.Generator, count: int) -> Array:
        component = rng.choice(len(self.weights), count, p=self.weights)
        kind = rng.random(count)
        wide, long = kind < _WIDE_SHARE, np.flatnonzero(kind > 1 - _LONG_SHARE)
        degrees = np.where(wide, _WIDE_DEGREES, self._degrees)
        scale = np.where(wide, _WIDE_SCALE, 1) * np.sqrt(degrees / rng.chisquare(degrees))
        scores = rng.standard_normal((count, self.means.shape[1])) * scale[:, None]
        along = self._axes[component[long], rng.integers(scores.shape[1], size=len(long))]
        scores[long] += (_LONG_STRETCH - 1) * np.vecdot(scores[long], along)[:, None] * along
        for index, (mean, root) in enumerate(zip(self.means, self.roots, strict=True)):
            scores[component == index] = mean + scores[component == index] @ root.T
        return _interpolate(scores, _KNOTS, self.knots)[0]

    def log_density(self, points: Array) -> Array:
        scores, log_slopes = _interpolate(points, self.knots, _KNOTS)
        return np.asarray(self._by_chunks(self._log_density, scores) + log_slopes)

    def nearest(self, points: Array) -> Array:
        """The component that is likeliest at each point."""

        def likeliest(scores: Array) -> Array:
            white = self._whitened(scores)
            return self._log_components(np.vecdot(white, white), _DEGREES).argmax(0)

        scores, _ = _interpolate(points, self.knots, _KNOTS)
        return self._by_chunks(likeliest, scores)

    def _by_chunks(self, function: Callable[[Array], Array], scores: Array) -> Array:
        step = max(limits.CHUNK_ELEMENTWISE // self.means.size, 16)
        return np.concatenate([function(scores[chunk]) for chunk in spans(len(scores), step)])

    def _log_density(self, scores: Array) -> Array:
        white = self._whitened(scores)
        squares, dimension = np.vecdot(white, white), scores.shape[1]
        shrunk = squares[:, None] - (1 - _LONG_STRETCH**-2) * (self._axes @ white.mT) ** 2
        long = self._log_components(shrunk.swapaxes(0, 1), self._degrees)
        usual = self._log_components(squares, self._degrees)
        wide = self._log_components(squares / _WIDE_SCALE**2, _WIDE_DEGREES)
        top = np.maximum(long.max((0, 1)), wide.max(0))
        total = (
            np.exp(usual - top).sum(0) * (1 - _WIDE_SHARE - _LONG_SHARE)
            + np.exp(wide - top).sum(0) * _WIDE_SHARE / _WIDE_SCALE**dimension
            + np.exp(long - top).sum((0, 1)) * _LONG_SHARE / dimension / _LONG_STRETCH
        )
        return np.asarray(top + np.log(total))

    @functools.cached_property
    def _inverses(self) -> Array:
        return np.linalg.inv(self.roots).mT

    @functools.cached_property
    def _axes(self) -> Array:
        """Unit vectors (component, coordinate, :) that move one coordinate, once whitened."""
        return np.asarray(self._inverses / np.linalg.norm(self._inverses, axis=-1, keepdims=True))

    @functools.cached_property
    def _log_scales(self) -> Array:
        return np.asarray(np.log(self.weights) - np.linalg.slogdet(self.roots).logabsdet)

    @property
    def _degrees(self) -> float:
        # A t differs more from a Gaussian the more dimensions it has.
        return float(_DEGREES + 3 * self.means.shape[1])

    def _whitened(self, scores: Array) -> Array:
        return np.asarray((scores - self.means[:, None]) @ self._inverses)

    def _log_components(self, squares: Array, degrees: float) -> Array:
        """The weighted log densities, at these squared distances from each component."""
        dimension, gammaln = self.means.shape[1], scipy.special.gammaln
        power = (degrees + dimension) / 2
        constant = gammaln(power) - gammaln(degrees / 2) - dimension / 2 * np.log(degrees * np.pi)
        logps = self._log_scales + constant
        return np.asarray(logps[:, None] - power * np.log1p(squares / degrees))


def _interpolate(values: Array, sources: Array, targets: Array) -> tuple[Array, Array]:
    """Map each column linearly between knots, and on beyond the ends; also sum the log slopes."""
    segment = np.sum(values >= sources[1:-1, None], axis=0)
    slopes = np.take_along_axis(np.diff(targets, axis=0) / np.diff(sources, axis=0), segment, 0)
    start, origin = np.take_along_axis(targets, segment, 0), np.take_along_axis(sources, segment, 0)
    return start + slopes * (values - origin), np.log(slopes).sum(1)


@dataclass(frozen=True)
class Blend:
    """A mixture of proposals, each with knots of its own."""

    shares: Array
    members: Sequence[Proposal]

    @classmethod
    def of(cls, proposal: Proposal) -> "Blend":
        return cls(np.ones(1), [proposal])

    def joined(self, other: "Blend", share: float) -> "Blend":
        """With that `share` of the draws from the other."""
        shares = np.append(self.shares * (1 - share), other.shares * share)
        return Blend(shares, [*self.members, *other.members])

    def widened(self, factor: float) -> "Blend":
        return Blend(self.shares, [replace(x, roots=x.roots * factor) for x in self.members])

    def draw_points(self, rng: np.random.Generator, count: int) -> Array:
        counts = zip(self.members, rng.multinomial(count, self.shares), strict=True)
        points = np.concatenate([member.draw_points(rng, size) for member, size in counts])
        return points[rng.permutation(count)]

    def log_density(self, points: Array) -> Array:
        return self.mixed([member.log_density(points) for member in self.members])

    def mixed(self, log_densities: Sequence[Array]) -> Array:
        """The log density, from those of the members."""
        top = np.max(log_densities, axis=0)
        return np.asarray(top + np.log(self.shares @ np.exp(log_densities - top)))


@dataclass(frozen=True)
class Tilted:
    """A proposal reweighted towards a polynomial fit of the log density, within fixed bounds.

    Where each evaluation is expensive, a regression learns far more from a few than weights do.
    """

    base: Proposal
    mode: Mode
    coefficients: Array

    @classmethod
    def fitted(
        cls, base: Proposal, mode: Mode, points: Array, logps: Array, log_base: Array
    ) -> "Tilted":
        design, log_ratios = _monomials(mode, points), logps - log_base
        level = float(scipy.special.logsumexp(log_ratios) - np.log(len(points)))
        weights = np.exp(np.minimum(log_ratios - level, 0) / 2)
        coefficients = np.linalg.lstsq(design * weights[:, None], (logps - level) * weights)[0]
        return cls(base, mode, coefficients)

    def tilt(self, points: Array, log_base: Array) -> Array:
        log_ratios = _monomials(self.mode, points) @ self.coefficients - log_base
        return np.asarray(np.clip(log_ratios, -_TILT, _TILT))

    def draw_points(self, rng: np.random.Generator, count: int) -> Array:
        points = np.empty((0, len(self.mode.centre)))
        while len(points) < count:
            more, log_base = self.base.draw(rng, 4 * count)
            keep = rng.standard_exponential(len(more)) > _TILT - self.tilt(more, log_base)
            points = np.concatenate([points, more[keep]])
        return points[:count]

    def log_density(self, points: Array) -> Array:
        """Up to a constant."""
        log_base = self.base.log_density(points)
        return np.asarray(log_base + self.tilt(points, log_base))


@dataclass(frozen=True)
class Adapted:
    """A fitted proposal, and a start for each chain.

    `efficiency` is the share of effective draws. `steps` between two draws let a chain move on,
    from a tail too.
    """

    proposal: Blend | Tilted
    efficiency: float
    steps: int
    starts: Array


class PoorFit(Exception):
    """No proposal fits well enough for the chains to mix."""


def _monomials(mode: Mode, points: Array) -> Array:
    """A full quadratic, and the third and fourth power of each coordinate, where skew lies."""
    scores = (points - mode.centre) / np.linalg.norm(mode.root, axis=1)
    first, second = np.triu_indices(scores.shape[1])
    return np.column_stack(
        [np.ones(len(points)), scores, scores[:, first] * scores[:, second], scores**3, scores**4]
    )
