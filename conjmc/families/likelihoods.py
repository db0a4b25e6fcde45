"""The registry of likelihoods: what each adds to the statistics of its conjugate parameter.

SciPy's submodules load on first use, so entries reach them inside functions.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import scipy

from conjmc.families.base import Frozen
from conjmc.families.vectors import Categorical, DirichletMultinomial
from conjmc.numerics.arrays import Array


class Role(Enum):
    """What the conjugate parameter is."""

    PROBABILITY = "probability"
    SIMPLEX = "simplex"
    POSITIVE = "positive"


@dataclass(frozen=True)
class Term:
    """log p(y|t) = constant + log * log(t) + log_complement * log(1 - t) - decay * t**exponent."""

    log: Array | float
    log_complement: Array | float = 0.0
    decay: Array | float = 0.0
    constant: Array | float = 0.0


@dataclass(frozen=True)
class Likelihood:
    """One distribution, as a function of one parameter t.

    Attributes
    ----------
    term
        Takes the data and the other parameters.
    predictive
        Takes the other parameters, after t's Beta or Dirichlet hyperparameters, or the shape and
        rate of the Gamma that t**exponent follows.
    exponent
        Takes the other parameters.
    advice
        How the conjugate model is usually written, for the table in the manual.
    by_category
        The data names the one element of t that the term is about.
    """

    parameter: str
    role: Role
    term: Callable[..., Term]
    predictive: Callable[..., Frozen]
    advice: str
    exponent: Callable[..., Array | float] = lambda **_: 1.0
    by_category: bool = False


def _extra() -> Any:
    return importlib.import_module("conjmc.families.extra")


def _log_gamma(x: Array) -> Array:
    return np.asarray(scipy.special.gammaln(x))


def _log_factorial(counts: Array) -> Array:
    """Counts repeat, so a table is much quicker than the function."""
    top, whole = counts.max(initial=0), counts.astype(int)
    if top > counts.size or np.any(whole != counts):  # statistics hold fractions
        return _log_gamma(counts + 1)
    return np.asarray(_log_gamma(np.arange(top + 1) + 1)[whole])


def _log_choose(first: Array, second: Array) -> Array:
    """log of (first + second)! / (first! second!)."""
    return np.asarray(-np.log1p(first + second) - scipy.special.betaln(first + 1, second + 1))


def _binomial(y: Array, n: Array) -> Term:
    return Term(y, n - y, constant=_log_choose(y, n - y))


def _negative_binomial(y: Array, n: Array) -> Term:
    return Term(n, y, constant=-np.log(n + y) - scipy.special.betaln(n, y + 1))


def _multinomial(y: Array, n: Array) -> Term:
    return Term(y, constant=_log_gamma(n + 1)[..., None] / y.shape[-1] - _log_factorial(y))


def _gamma(y: Array, alpha: Array) -> Term:
    return Term(-alpha, decay=y, constant=scipy.special.xlogy(alpha - 1, y) - _log_gamma(alpha))


def _inverse_gamma(y: Array, alpha: Array) -> Term:
    return Term(alpha, decay=1 / y, constant=-(alpha + 1) * np.log(y) - _log_gamma(alpha))


def _weibull(y: Array, alpha: Array) -> Term:
    return Term(-alpha, decay=y**alpha, constant=np.log(alpha) + scipy.special.xlogy(alpha - 1, y))


_PROBABILITY = "pass a Beta variable, or 1 minus it, as `p`"
_SIMPLEX = "pass a Dirichlet variable as `p`"

LIKELIHOODS: dict[str, Likelihood] = {
    "Bernoulli": Likelihood(
        "p",
        Role.PROBABILITY,
        lambda y: Term(y, 1 - y),
        lambda a, b: scipy.stats.bernoulli(a / (a + b)),
        _PROBABILITY,
    ),
    "Binomial": Likelihood(
        "p",
        Role.PROBABILITY,
        _binomial,
        lambda a, b, n: _extra().beta_binomial(n, a, b),
        _PROBABILITY,
    ),
    "Geometric": Likelihood(
        "p",
        Role.PROBABILITY,
        lambda y: Term(1.0, y - 1),
        lambda a, b: _extra().beta_negative_binomial(1, a, b, loc=1),
        _PROBABILITY,
    ),
    "NegativeBinomial": Likelihood(
        "p",
        Role.PROBABILITY,
        _negative_binomial,
        lambda a, b, n: _extra().beta_negative_binomial(n, a, b),
        _PROBABILITY,
    ),
    "Categorical": Likelihood(
        "p",
        Role.SIMPLEX,
        lambda y: Term(1.0),
        lambda a: Categorical(a / a.sum(-1, keepdims=True)),
        _SIMPLEX,
        by_category=True,
    ),
    "Multinomial": Likelihood(
        "p", Role.SIMPLEX, _multinomial, lambda a, n: DirichletMultinomial(a, n), _SIMPLEX
    ),
    "Poisson": Likelihood(
        "mu",
        Role.POSITIVE,
        lambda y: Term(y, decay=1.0, constant=-_log_factorial(y)),
        lambda a, b: _extra().gamma_poisson(a, b),
        "pass a constant times a Gamma variable as `mu`",
    ),
    "Exponential": Likelihood(
        "scale",
        Role.POSITIVE,
        lambda y: Term(-1.0, decay=y),
        lambda a, b: scipy.stats.lomax(a, scale=b),
        "pass a Gamma variable as `lam`, or an InverseGamma as `scale`",
        lambda: -1.0,
    ),
    "Gamma": Likelihood(
        "scale",
        Role.POSITIVE,
        _gamma,
        lambda a, b, alpha: scipy.stats.betaprime(alpha, a, scale=b),
        "fix `alpha` and pass a Gamma variable as `beta`",
        lambda alpha: -1.0,
    ),
    "InverseGamma": Likelihood(
        "beta",
        Role.POSITIVE,
        _inverse_gamma,
        lambda a, b, alpha: scipy.stats.betaprime(a, alpha, scale=1 / b),
        "fix `alpha` and pass a Gamma variable as `beta`",
    ),
    "HalfNormal": Likelihood(
        "sigma",
        Role.POSITIVE,
        lambda y, loc: Term(-1.0, decay=(y - loc) ** 2 / 2, constant=np.log(2 / np.pi) / 2),
        lambda a, b, loc: _extra().half_t(2 * a, loc=loc, scale=np.sqrt(b / a)),
        "pass a Gamma variable as `tau`, or the square root of an InverseGamma as `sigma`",
        lambda loc: -2.0,
    ),
    "Laplace": Likelihood(
        "b",
        Role.POSITIVE,
        lambda y, mu: Term(-1.0, decay=np.abs(y - mu), constant=-np.log(2)),
        lambda a, b, mu: _extra().double_lomax(a, loc=mu, scale=b),
        "fix `mu` and pass an InverseGamma variable as `b`",
        lambda mu: -1.0,
    ),
    "Weibull": Likelihood(
        "beta",
        Role.POSITIVE,
        _weibull,
        lambda a, b, alpha: _extra().weibull_gamma(alpha, a, scale=b ** (1 / alpha)),
        "fix `alpha` and pass a Gamma variable to the power `-1 / alpha` as `beta`",
        lambda alpha: -alpha,
    ),
    "Pareto": Likelihood(
        "alpha",
        Role.POSITIVE,
        lambda y, m: Term(1.0, decay=np.log1p((y - m) / m), constant=-np.log(y)),
        lambda a, b, m: _extra().log_lomax(a, b, scale=m),
        "fix `m` and pass a Gamma variable as `alpha`",
    ),
}

_NORMAL = (
    "keep `mu` affine in Normal variables, and pass a Gamma variable as `tau` "
    "or the square root of an InverseGamma as `sigma`"
)
# These join the Gaussian block. The values are advice, as above.
GAUSSIAN_LIKELIHOODS: dict[str, str] = {
    "Normal": _NORMAL,
    "LogNormal": _NORMAL,
    "MvNormal": "keep `mu` affine in Normal variables, and pass a Wishart variable, "
    "or a Gamma variable times a constant matrix, as `tau`",
    "ZeroSumNormal": "pass the square root of an InverseGamma variable as `sigma`",
}
