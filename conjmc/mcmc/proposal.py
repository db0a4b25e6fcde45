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
_NEGLIGIBLE = 1e-3  # of the mean weight
_TILT = 2.0


def kish_ess(weights: Array) -> float:
    """Kish's effective sample size, for weights that sum to 1."""
    return float(1 / np.sum(weights**2))


@dataclass(frozen=True)
class Proposal:
    """A Student-t mixture on normal scores, which are piecewise linear between the `knots`.

    Scores have a row for each coordinate, as NumPy is slow along a short last axis.
    """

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
        # The least weights cost as much as any, and change nothing.
        matters = weights > _NEGLIGIBLE / len(weights)
        if matters.sum() >= _MOST_COMPONENTS:
            points, weights = points[matters], weights[matters] / weights[matters].sum()
        knots = _quantiles(points, weights, scipy.special.ndtr(_KNOTS[:, 0]))
        mean = weights @ points
        straight = mean + _KNOTS * np.sqrt(weights @ (points - mean) ** 2)
        trust = effective / (effective + 100)
        knots = trust * knots + (1 - trust) * straight
        knots += np.arange(len(knots))[:, None] * 4 * np.spacing(np.abs(knots).max(0))  # never tied
        scores = _interpolate(points.T, knots, _KNOTS)[0]

        supported = detail * effective / (8 * dimension * (dimension + 3))
        count = int(np.clip(supported, 1, _MOST_COMPONENTS))
        centred = scores - (scores @ weights)[:, None]
        overall = (centred * weights) @ centred.T
        overall += np.diag(np.diagonal(overall)) * dimension / effective**1.5
        means = scores.T[rng.choice(len(weights), count, replace=False, p=weights)]
        roots = np.stack([np.linalg.cholesky(overall)] * count)
        fit = cls(knots, np.full(count, 1 / count), means, roots)
        for _ in range(12 if count > 1 else 1):
            logps = fit._log_scales[:, None] - _squares(fit._whitened(scores)) / 2
            shares = np.exp(np.maximum(logps - logps.max(0), -100))
            shares *= weights / shares.sum(0)
            totals = shares.sum(1) + 1e-12
            means = shares @ scores.T / totals[:, None]
            gaps = scores - means[..., None]
            # This keeps a component from shrinking onto a few points.
            prior = (dimension + 2) / effective
            scatter = (gaps * shares[:, None]) @ gaps.mT + prior * overall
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
            rows = np.flatnonzero(component == index) if len(self.means) > 1 else slice(None)
            scores[rows] = mean + scores[rows] @ root.T
        return _interpolate(scores.T, _KNOTS, self.knots)[0].T

    def log_density(self, points: Array) -> Array:
        return self._by_chunks(self._log_density, points)

    def nearest(self, points: Array) -> Array:
        """The component that is likeliest at each point."""

        def likeliest(points: Array) -> Array:
            scores, _ = _interpolate(points.T, self.knots, _KNOTS)
            return self._log_components(_squares(self._whitened(scores)), _DEGREES).argmax(0)

        return self._by_chunks(likeliest, points)

    def _by_chunks(self, function: Callable[[Array], Array], points: Array) -> Array:
        step = max(limits.CHUNK_ELEMENTWISE // self.means.size, 16)
        return np.concatenate([function(points[chunk]) for chunk in spans(len(points), step)])

    def _log_density(self, points: Array) -> Array:
        scores, log_slopes = _interpolate(points.T, self.knots, _KNOTS)
        white, dimension = self._whitened(scores), len(scores)
        squares, shrunk = _squares(white), self._axes @ white
        shrunk *= shrunk
        shrunk *= _LONG_STRETCH**-2 - 1
        shrunk += squares[:, None]
        long = self._log_components(shrunk.swapaxes(0, 1), self._degrees)
        usual = self._log_components(squares, self._degrees)
        wide = self._log_components(squares / _WIDE_SCALE**2, _WIDE_DEGREES)
        top = np.maximum(long.max((0, 1)), wide.max(0))
        long -= top
        total = (
            np.exp(usual - top).sum(0) * (1 - _WIDE_SHARE - _LONG_SHARE)
            + np.exp(wide - top).sum(0) * (_WIDE_SHARE / _WIDE_SCALE**dimension)
            + np.exp(long, out=long).sum((0, 1)) * (_LONG_SHARE / dimension / _LONG_STRETCH)
        )
        return np.asarray(top + np.log(total) + log_slopes)

    @functools.cached_property
    def _inverses(self) -> Array:
        return np.linalg.inv(self.roots)

    @functools.cached_property
    def _axes(self) -> Array:
        """Unit vectors (component, coordinate, :) that move one coordinate, once whitened."""
        moves = self._inverses.mT
        return np.ascontiguousarray(moves / np.linalg.norm(moves, axis=-1, keepdims=True))

    @functools.cached_property
    def _log_scales(self) -> Array:
        return np.asarray(np.log(self.weights) - np.linalg.slogdet(self.roots).logabsdet)

    @property
    def _degrees(self) -> float:
        # A t differs more from a Gaussian the more dimensions it has.
        return float(_DEGREES + 3 * self.means.shape[1])

    def _whitened(self, scores: Array) -> Array:
        """(component, coordinate, point)."""
        return np.asarray(self._inverses @ (scores - self.means[..., None]))

    def _log_components(self, squares: Array, degrees: float) -> Array:
        """The weighted log densities, at these squared distances from each component."""
        dimension, gammaln = self.means.shape[1], scipy.special.gammaln
        power = (degrees + dimension) / 2
        constant = gammaln(power) - gammaln(degrees / 2) - dimension / 2 * np.log(degrees * np.pi)
        logps = squares + degrees
        np.log(logps, out=logps)
        logps *= -power
        logps += (self._log_scales + constant + power * np.log(degrees))[:, None]
        return np.asarray(logps)


def _squares(white: Array) -> Array:
    return np.asarray(np.einsum("kin,kin->kn", white, white))


def _quantiles(points: Array, weights: Array, levels: Array) -> Array:
    """(level, coordinate), by the inverted distribution function."""
    columns = np.ascontiguousarray(points.T)
    pairs = zip(columns, columns.argsort(1), strict=True)
    return np.column_stack([x[at[np.cumsum(weights[at]).searchsorted(levels)]] for x, at in pairs])


def _interpolate(values: Array, sources: Array, targets: Array) -> tuple[Array, Array]:
    """Map each row linearly between knots, and on beyond the ends; also sum the log slopes."""
    values = np.ascontiguousarray(values)
    slopes = (targets[1:] - targets[:-1]) / (sources[1:] - sources[:-1])
    segment = (values >= sources[1:-1, :, None]).sum(0, dtype=np.int8)
    cell = segment + len(slopes) * np.arange(len(values))[:, None]
    tables = np.array(np.broadcast_arrays(sources[:-1], slopes, targets[:-1], np.log(slopes))).mT
    origin, slope, start, log_slope = (table.ravel() for table in tables)
    mapped = values - origin.take(cell)
    mapped *= slope.take(cell)
    mapped += start.take(cell)
    return mapped, log_slope.take(cell).sum(0)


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
