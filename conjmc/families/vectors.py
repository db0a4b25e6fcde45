"""Distributions with vector parameters, batched over leading axes as SciPy's are not.

`size` in `rvs` is the shape of the batch of draws, and must end with the distribution's own.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from conjmc.families.base import TINY, Frozen
from conjmc.families.dirichlet import Dirichlet
from conjmc.families.numerical import Numerical, batch_shape, with_ends
from conjmc.numerics.arrays import Array, Shape


def _codes(k: ArrayLike) -> Array:
    try:
        return np.asarray(k, dtype=float)
    except (TypeError, ValueError):
        raise ValueError("give categories by their positions 0, 1, ..., not by labels") from None


def _log_orderings(counts: ArrayLike, n: Array, log_each: Callable[[Array], Array]) -> Array:
    """The log probability of `counts`, from that of each sequence of `n` trials with them."""
    counts, gammaln = np.asarray(counts), scipy.special.gammaln
    possible = (counts.sum(-1) == n) & np.all((counts >= 0) & (counts % 1 == 0), axis=-1)
    with np.errstate(invalid="ignore"):
        log_total = gammaln(n + 1) - gammaln(counts + 1).sum(-1) + log_each(counts)
    return np.where(possible, log_total, -np.inf)


def normalised(p: Array) -> Array:
    """Shares that sum to 1, from those that do so within PyMC's tolerance."""
    total = p.sum(-1, keepdims=True)
    if not np.allclose(total, 1):
        raise ValueError(f"invalid `p`: it sums to {total.flat[np.abs(total - 1).argmax()]:.6g}")
    return np.asarray(p / total)


@dataclass(frozen=True)
class Categorical(Numerical):
    """One of 0 ... K - 1, with probabilities `p` along the last axis."""

    CORE_NDIMS = (1,)

    p: Array

    def mean(self) -> Array:
        return np.asarray(self.p @ np.arange(self.p.shape[-1]))

    def var(self) -> Array:
        deviations = np.arange(self.p.shape[-1]) - self.mean()[..., None]
        return np.asarray((self.p * deviations**2).sum(-1))

    def pmf(self, k: ArrayLike) -> Array:
        return np.asarray(np.vecdot(self.p, _codes(k)[..., None] == np.arange(self.p.shape[-1])))

    def logpmf(self, k: ArrayLike) -> Array:
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self.pmf(k)))

    def cdf(self, k: ArrayLike) -> Array:
        return np.asarray(np.vecdot(self.p, _codes(k)[..., None] >= np.arange(self.p.shape[-1])))

    def ppf(self, q: ArrayLike) -> Array:
        return with_ends(self._quantile, np.asarray(q), -1, self.p.shape[-1] - 1)

    def sf(self, k: ArrayLike) -> Array:
        return np.asarray(np.vecdot(self.p, _codes(k)[..., None] < np.arange(self.p.shape[-1])))

    def rvs(self, size: int | Shape | None = None, random_state: Any = None) -> Array:
        rng = np.random.default_rng(random_state)
        return self._quantile(rng.random(batch_shape(size, self.p.shape[:-1])))

    def _quantile(self, q: Array) -> Array:
        return np.asarray((self.p.cumsum(-1)[..., :-1] < q[..., None]).sum(-1))


class _Vectors(ABC):
    @abstractmethod
    def marginals(self) -> Frozen: ...

    def mean(self) -> Array:
        return np.asarray(self.marginals().mean())

    def var(self) -> Array:
        return np.asarray(self.marginals().var())

    def std(self) -> Array:
        return np.asarray(self.marginals().std())


class _Counts(_Vectors):
    @abstractmethod
    def logpmf(self, counts: ArrayLike) -> Array: ...

    def pmf(self, counts: ArrayLike) -> Array:
        return np.asarray(np.exp(self.logpmf(counts)))


@dataclass(frozen=True)
class Multinomial(_Counts):
    """Counts of `n` trials with probabilities `p`."""

    CORE_NDIMS = (0, 1)

    n: Array
    p: Array

    def marginals(self) -> Frozen:
        return scipy.stats.binom(self.n[..., None], self.p)

    def logpmf(self, counts: ArrayLike) -> Array:
        return _log_orderings(counts, self.n, lambda k: scipy.special.xlogy(k, self.p).sum(-1))

    def rvs(self, size: int | Shape | None = None, random_state: Any = None) -> Array:
        rng = np.random.default_rng(random_state)
        batch = batch_shape(size, self.n.shape, self.p.shape[:-1])
        return rng.multinomial(self.n.astype(np.int64), self.p, batch)


@dataclass(frozen=True)
class DirichletMultinomial(_Counts):
    """Counts of `n` trials whose probabilities follow Dirichlet(`a`)."""

    CORE_NDIMS = (1, 0)

    a: Array
    n: Array

    def marginals(self) -> Frozen:
        others = self.a.sum(-1, keepdims=True) - self.a
        return scipy.stats.betabinom(self.n[..., None], self.a, others)

    def logpmf(self, counts: ArrayLike) -> Array:
        prior = Dirichlet(self.a).log_normalizer()
        return _log_orderings(
            counts, self.n, lambda k: Dirichlet(self.a + k).log_normalizer() - prior
        )

    def rvs(self, size: int | Shape | None = None, random_state: Any = None) -> Array:
        rng = np.random.default_rng(random_state)
        batch = batch_shape(size, self.n.shape, self.a.shape[:-1])
        p = Dirichlet(np.broadcast_to(self.a, batch + self.a.shape[-1:])).draw(rng, 1)[0]
        return rng.multinomial(self.n.astype(np.int64), p)


@dataclass(frozen=True)
class MultivariateT(_Vectors):
    """A multivariate t; a multivariate normal where `df` is infinite."""

    CORE_NDIMS = (1, 2, 0)

    loc: Array
    shape: Array
    df: Array

    def marginals(self) -> Frozen:
        scale = np.sqrt(np.diagonal(self.shape, axis1=-2, axis2=-1))
        return student_t(self.df[..., None], self.loc, scale)

    def elementwise(self) -> Frozen:
        """For vectors of length 1, the distribution of their element."""
        return student_t(self.df, self.loc[..., 0], np.sqrt(self.shape[..., 0, 0]))

    def logpdf(self, x: ArrayLike) -> Array:
        width, root, df = self.loc.shape[-1], np.linalg.cholesky(self.shape), self.df
        distance = (np.matvec(np.linalg.inv(root), np.asarray(x) - self.loc) ** 2).sum(-1)
        log_det = np.log(np.diagonal(root, axis1=-2, axis2=-1)).sum(-1)
        with np.errstate(invalid="ignore"):
            gammas = scipy.special.gammaln(width / 2) - scipy.special.betaln(df / 2, width / 2)
            heavy = gammas - width / 2 * np.log(df / 2) - (df + width) / 2 * np.log1p(distance / df)
        kernel = np.where(np.isinf(df), -distance / 2, heavy)
        return np.asarray(kernel - log_det - width / 2 * np.log(2 * np.pi))

    def pdf(self, x: ArrayLike) -> Array:
        return np.asarray(np.exp(self.logpdf(x)))

    def rvs(self, size: int | Shape | None = None, random_state: Any = None) -> Array:
        rng, light = np.random.default_rng(random_state), np.isinf(self.df)
        batch = batch_shape(size, self.loc.shape[:-1], self.shape.shape[:-2])
        white = rng.standard_normal((*batch, self.loc.shape[-1]))
        noise = np.matvec(np.linalg.cholesky(self.shape), white)
        df = np.where(light, 1, self.df)
        stretch = np.where(light, 1, np.sqrt(df / rng.chisquare(df, batch)))
        return np.asarray(self.loc + noise * stretch[..., None])


def student_t(df: Array, loc: Array, scale: Array) -> Frozen:
    """SciPy's t, or its normal if every `df` is infinite."""
    df, loc, scale = np.broadcast_arrays(df, loc, np.maximum(scale, TINY))
    if np.isinf(df).all():
        return scipy.stats.norm(loc, scale)
    if not np.isinf(df).any():
        return scipy.stats.t(df, loc, scale)
    from conjmc.families.extra import t_or_normal

    return t_or_normal(df, loc, scale)
