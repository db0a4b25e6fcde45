"""A weighted sum of distributions, one for each quadrature node."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from conjmc.families.base import Frozen
from conjmc.families.fixed import reshaped
from conjmc.families.hurdle import Hurdle
from conjmc.families.numerical import Numerical, batch_shape, integer_quantile, with_ends
from conjmc.numerics.arrays import Array, Shape, flat_indices


@dataclass(frozen=True)
class Nodes:
    """Quadrature nodes: their share of the mass, and how far below the peak they lie, in logs."""

    weights: Array
    depths: Array


def moments(parts: Sequence[tuple[Nodes, Array, Array]]) -> tuple[Array, Array]:
    """The mean and variance of a mixture, from those at its nodes, along a first axis.

    The nodes reach 30 below the peak. A sum whose terms have not begun to fall by then diverges.
    Any other goes on as a geometric series, as it does in a power-law tail.
    """

    def expect(term: Callable[[Array, Array], Array]) -> tuple[Array, Array]:
        sums: Any = 0.0
        for nodes, mean, variance in parts:
            shells = np.stack(
                [nodes.depths >= 0, (nodes.depths > 8) & (nodes.depths <= 19), nodes.depths > 19]
            )
            sums = sums + np.einsum(
                "ks,s...->k...", (shells + 1e-300) * nodes.weights, term(mean, variance)
            )
        decay = np.clip(np.nan_to_num(sums[2] / sums[1]), 0, 0.5)
        beyond = np.where(decay > 0, sums[2] * decay / (1 - decay), 0)
        return sums[0] + beyond, (sums[2] > 0.5 * sums[1]) & (sums[2] > 1e-3 * sums[0])

    with np.errstate(all="ignore"):
        heaviest = max(parts, key=lambda part: part[0].weights.max())
        centre = np.nan_to_num(heaviest[1][heaviest[0].weights.argmax()], posinf=0, neginf=0)
        above, rises = expect(lambda mean, _: np.maximum(mean - centre, 0))
        below, falls = expect(lambda mean, _: np.maximum(centre - mean, 0))
        # One side's sum may rise from nothing, as past a clip, and still be negligible.
        _, heavy = expect(lambda mean, variance: variance + (mean - centre) ** 2)
        above = np.where(rises & heavy, np.inf, above)
        below = np.where(falls & heavy, np.inf, below)
        overall = centre + above - below
        variances, grows = expect(lambda mean, variance: variance + (mean - overall) ** 2)
    return overall[()], np.where(grows | np.isinf(overall), np.inf, variances)[()]


@dataclass(frozen=True, repr=False)
class Mixture(Numerical):
    """A mixture over nodes. Each of `parts` is a batch of `shape`, after a first axis of nodes.

    If `vector`, the last axis of `shape` is that of one observation.
    """

    parts: Sequence[tuple[Nodes, Frozen]]
    shape: Shape
    vector: bool = False

    @functools.cached_property
    def _moments(self) -> tuple[Array, Array]:
        return moments([(nodes, frozen.mean(), frozen.var()) for nodes, frozen in self.parts])

    def mean(self) -> Array:
        return np.copy(self._moments[0])[()]

    def var(self) -> Array:
        return np.copy(self._moments[1])[()]

    def cdf(self, x: ArrayLike) -> Array:
        return np.minimum(self._average("cdf", x), 1)

    def pdf(self, x: ArrayLike) -> Array:
        return np.exp(self.logpdf(x))

    def pmf(self, x: ArrayLike) -> Array:
        return np.exp(self.logpmf(x))

    def logpdf(self, x: ArrayLike) -> Array:
        return self._log_average("logpdf", x)

    def logpmf(self, x: ArrayLike) -> Array:
        return self._log_average("logpmf", x)

    def ppf(self, q: ArrayLike) -> Array:
        q = np.asarray(q, dtype=float) + np.zeros(self.shape)
        lowest, highest = np.inf, -np.inf
        if np.any((q == 0) | (q == 1)):
            for _, values in self._each("ppf", 1.0 * (q == 1), 0):
                lowest, highest = np.fmin(lowest, values.min(0)), np.fmax(highest, values.max(0))
        return with_ends(self._quantile, q, lowest, highest)

    def _quantile(self, q: Array) -> Array:
        # The mixture's quantile lies among those of its components.
        low, high, guess = np.full(q.shape, np.inf), np.full(q.shape, -np.inf), np.zeros(q.shape)
        for weights, values in self._each("ppf", q, 1e-9):
            low, high = np.fmin(low, values.min(0)), np.fmax(high, values.max(0))
            guess = guess + np.tensordot(weights, values, 1)
        if hasattr(self.parts[0][1], "logpmf"):
            return integer_quantile(self.cdf, q, low - 1, high)
        if isinstance(self.parts[0][1], Hurdle):  # no search would end on the atom itself
            low, high = np.where(self.cdf(0) >= q, 0, [low, high])
        x = np.clip(guess, low, high)
        for _ in range(200):
            gap = self.cdf(x) - q
            with np.errstate(invalid="ignore"):
                is_wide = high - low > 1e-15 * np.abs(x)
            settled = ~(is_wide & (np.abs(gap) > 1e-8 * np.minimum(q, 1 - q) + 1e-11))
            if settled.all():
                break
            low, high = np.where(gap < 0, x, low), np.where(gap < 0, high, x)
            with np.errstate(all="ignore"):
                newton = x - gap / self._average("pdf", x)
            inside = (newton > low) & (newton < high)
            x = np.where(settled, x, np.where(inside, newton, (low + high) / 2))
        return np.asarray(x)[()]

    def rvs(self, size: int | Shape | None = None, random_state: Any = None) -> Array:
        rng, base = np.random.default_rng(random_state), self.shape[: len(self.shape) - self.vector]
        batch = batch_shape(size, base)
        padded = (1,) * (len(batch) - len(base)) + base
        repeats = [wanted if has == 1 else 1 for wanted, has in zip(batch, padded, strict=True)]
        weights = np.concatenate([nodes.weights for nodes, _ in self.parts])
        chosen = rng.choice(len(weights), int(np.prod(repeats)), p=weights / weights.sum())
        draws, order, start = [], [], 0
        for nodes, frozen in self.parts:
            here = np.flatnonzero((chosen >= start) & (chosen < start + len(nodes.weights)))
            if len(here):
                pick = operator.itemgetter(chosen[here] - start)
                picked = reshaped(frozen, pick, (len(nodes.weights), *base))
                draws.append(picked.rvs(size=(len(here), *base), random_state=rng))
                order.append(here)
            start += len(nodes.weights)
        ordered = np.concatenate(draws)[np.argsort(np.concatenate(order))]
        # The repeats of each axis go beside it, as one of length 1 may be stretched too.
        axes, core = np.arange(len(batch)), self.shape[len(base) :]
        ordered = np.moveaxis(ordered.reshape((*repeats, *padded, *core)), axes, 2 * axes)
        return ordered.reshape(batch + core)

    def marginals(self) -> "Mixture":
        return Mixture([(nodes, frozen.marginals()) for nodes, frozen in self.parts], self.shape)

    def moved(self, move: Callable[[Array], Array], shape: Shape) -> "Mixture":
        places = move(np.broadcast_to(flat_indices(self.shape), shape))

        def take(x: Array) -> Array:
            return x.reshape(len(x), -1)[:, places]

        parts = [
            (nodes, reshaped(frozen, take, (len(nodes.weights), *self.shape)))
            for nodes, frozen in self.parts
        ]
        return Mixture(parts, places.shape)

    def _each(self, method: str, x: ArrayLike, least: float) -> Iterator[tuple[Array, Array]]:
        """Weights, and the components' values along a first axis."""
        x = np.asarray(x) + np.zeros(self.shape)
        axis = x.ndim - len(self.shape)
        for nodes, frozen in self.parts:
            if nodes.weights.sum() > least:
                values = getattr(frozen, method)(np.expand_dims(x, axis))
                yield nodes.weights, np.moveaxis(values, axis, 0)

    def _average(self, method: str, x: ArrayLike) -> Array:
        terms = (np.tensordot(w, values, 1) for w, values in self._each(method, x, 1e-11))
        return np.asarray(sum(terms))[()]

    def _log_average(self, method: str, x: ArrayLike) -> Array:
        terms = [
            scipy.special.logsumexp(values.T + np.log(w), axis=-1).T
            for w, values in self._each(method, x, 0)
        ]
        return np.asarray(np.logaddexp.reduce(terms))
