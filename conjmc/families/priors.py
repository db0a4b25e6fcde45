"""The registry of conjugate priors, other than the Gaussian ones."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conjmc.families.base import Accepts, Family
from conjmc.families.beta import Beta
from conjmc.families.dirichlet import Dirichlet
from conjmc.families.gamma import Gamma
from conjmc.families.wishart import Wishart
from conjmc.numerics.arrays import Array, Shape, broadcast
from conjmc.numerics.dense import solve_triangular


@dataclass(frozen=True)
class Prior:
    """A prior. `build(shape, *op's parameters)` gives its family, or None if not conjugate."""

    spelling: str
    accepts: Accepts
    build: Callable[..., Family | None]


def _full(shape: Shape, *values: Array | float) -> list[Array]:
    return [broadcast(np.array(value, dtype=float), shape) for value in values]


def _beta(shape: Shape, alpha: Array | float, beta: Array | float) -> Beta:
    return Beta(*_full(shape, alpha, beta))


def _uniform(shape: Shape, lower: Array, upper: Array) -> Beta | None:
    return _beta(shape, 1, 1) if np.all(lower == 0) and np.all(upper == 1) else None


def _gamma(shape: Shape, alpha: Array | float, beta: Array | float, inverse: bool = False) -> Gamma:
    alpha, beta = _full(shape, alpha, beta)
    return Gamma(alpha, beta, inverse)


def _wishart(shape: Shape, nu: Array, scale_chol: Array) -> Wishart:
    whitener = solve_triangular(scale_chol, np.eye(shape[-1]))
    return Wishart(*_full(shape[:-2], nu), *_full(shape, whitener.mT @ whitener))


PRIORS: dict[str, Prior] = {
    "Beta": Prior("Beta", Accepts.PROBABILITY, _beta),
    "Uniform": Prior("Uniform(0, 1)", Accepts.PROBABILITY, _uniform),
    "Dirichlet": Prior("Dirichlet", Accepts.SIMPLEX, lambda shape, a: Dirichlet(*_full(shape, a))),
    "Gamma": Prior(
        "Gamma, ChiSquared",
        Accepts.RATE,
        lambda shape, alpha, scale: _gamma(shape, alpha, 1 / scale),
    ),
    "Exponential": Prior(
        "Exponential", Accepts.RATE, lambda shape, scale: _gamma(shape, 1, 1 / scale)
    ),
    "HalfFlat": Prior("HalfFlat", Accepts.RATE, lambda shape: _gamma(shape, 1, 0)),
    "InverseGamma": Prior(
        "InverseGamma", Accepts.SCALE, lambda shape, alpha, beta: _gamma(shape, alpha, beta, True)
    ),
    "Wishart": Prior("Wishart", Accepts.MATRIX, _wishart),
}
GAUSSIAN_PRIORS = ("Normal", "MvNormal", "ZeroSumNormal", "Flat")
IMPROPER_PRIORS = ("Flat", "HalfFlat")
