"""SciPy's version of each scalar distribution, for known parameters, and batches of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from conjmc.families.base import Frozen
from conjmc.families.vectors import Categorical, Multinomial, normalised
from conjmc.numerics.arrays import Array, Shape, flat_indices

FIXED: dict[str, Callable[..., Frozen]] = {
    "Bernoulli": lambda p: scipy.stats.bernoulli(p),
    "Beta": lambda alpha, beta: scipy.stats.beta(alpha, beta),
    "BetaBinomial": lambda n, alpha, beta: scipy.stats.betabinom(n, alpha, beta),
    "Binomial": lambda n, p: scipy.stats.binom(n, p),
    "Categorical": lambda p: Categorical(normalised(p)),
    "Cauchy": lambda alpha, beta: scipy.stats.cauchy(alpha, beta),
    "DiscreteUniform": lambda lower, upper: scipy.stats.randint(lower, upper + 1),
    "Exponential": lambda scale: scipy.stats.expon(scale=scale),
    "Gamma": lambda alpha, scale: scipy.stats.gamma(alpha, scale=scale),
    "Geometric": lambda p: scipy.stats.geom(p),
    "Gumbel": lambda mu, beta: scipy.stats.gumbel_r(mu, beta),
    "HalfCauchy": lambda beta: scipy.stats.halfcauchy(scale=beta),
    "HalfNormal": lambda loc, sigma: scipy.stats.halfnorm(loc, sigma),
    "InverseGamma": lambda alpha, beta: scipy.stats.invgamma(alpha, scale=beta),
    "Laplace": lambda mu, b: scipy.stats.laplace(mu, b),
    "Logistic": lambda mu, s: scipy.stats.logistic(mu, s),
    "Multinomial": lambda n, p: Multinomial(n, normalised(p)),
    "NegativeBinomial": lambda n, p: scipy.stats.nbinom(n, p),
    "Pareto": lambda alpha, m: scipy.stats.pareto(alpha, scale=m),
    "Poisson": lambda mu: scipy.stats.poisson(mu),
    "StudentT": lambda nu, mu, sigma: scipy.stats.t(nu, mu, sigma),
    "Uniform": lambda lower, upper: scipy.stats.uniform(lower, upper - lower),
    "Weibull": lambda alpha, beta: scipy.stats.weibull_min(alpha, scale=beta),
}


@dataclass(frozen=True)
class Piecewise:
    """The distribution `chosen` where `mask` holds, and `other` elsewhere. All have one shape."""

    mask: Array
    chosen: Frozen
    other: Frozen

    def __getattr__(self, method: str) -> Callable[..., Array]:
        if method.startswith("_"):
            raise AttributeError(method)
        chosen, other = getattr(self.chosen, method), getattr(self.other, method)
        return lambda *args, **kwargs: np.where(
            self.mask, chosen(*args, **kwargs), other(*args, **kwargs)
        )


def reshaped(frozen: Frozen, move: Callable[[Array], Array], shape: Shape) -> Frozen:
    """Broadcast a batch of distributions to `shape`, then `move` them."""

    def moved(values: Any) -> Array:
        return np.array(move(np.broadcast_to(values, shape)))

    if isinstance(frozen, Piecewise):
        parts = (reshaped(part, move, shape) for part in (frozen.chosen, frozen.other))
        return Piecewise(moved(frozen.mask), *parts)
    if hasattr(frozen, "moved"):
        return frozen.moved(move, shape)
    if hasattr(frozen, "CORE_NDIMS"):
        places, fields = moved(flat_indices(shape)), []
        for values, core in zip(vars(frozen).values(), frozen.CORE_NDIMS, strict=True):
            tail = values.shape[values.ndim - core :]
            fields.append(np.broadcast_to(values, shape + tail).reshape(-1, *tail)[places])
        return type(frozen)(*fields)
    return frozen.dist(*map(moved, frozen.args), **{k: moved(v) for k, v in frozen.kwds.items()})
