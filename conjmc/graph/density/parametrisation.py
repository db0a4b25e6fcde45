"""Checks that PyMC still means by each distribution's parameters what conjmc takes them to mean.

The guard would notice another meaning too, but only after the checks on data had trusted the old.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array

# A value, the op's parameters, and SciPy's log density there. A Normal's last one is its `count`.
_EXAMPLES: dict[str, tuple[Any, tuple[Any, ...], float]] = {
    "Bernoulli": (0, (0.3,), -0.356675),
    "Beta": (0.3, (2, 5), 0.770525),
    "BetaBinomial": (1, (7, 2, 5), -1.407497),
    "Binomial": (1, (7, 0.3), -1.398112),
    "Categorical": (0, ([0.3, 0.7],), -1.203973),
    "Cauchy": (7, (2, 3), -3.572478),
    "Dirichlet": ([0.3, 0.7], ([2, 5],), 0.770525),
    "DiscreteUniform": (7, (2, 7), -1.791759),
    "Exponential": (7, (3,), -3.431946),
    "Gamma": (7, (2, 3), -2.584648),
    "Geometric": (4, (0.3,), -2.273998),
    "Gumbel": (7, (2, 3), -2.954155),
    "HalfCauchy": (7, (3,), -3.413413),
    "HalfNormal": (7, (0, 3), -4.046626),
    "InverseGamma": (7, (2, 3), -4.069077),
    "Laplace": (7, (2, 3), -3.458426),
    "LogNormal": (7, (1, 3), -4.013169),
    "Logistic": (7, (2, 3), -3.111295),
    "Multinomial": ([1, 6], (7, [0.3, 0.7]), -1.398112),
    "MvNormal": ([3, 0], ([1, 2], [[2, 1], [1, 3]], 1), -5.442596),
    "NegativeBinomial": (4, (7, 0.3), -4.507402),
    "Normal": (7, (2, 3, 1), -3.406440),
    "Pareto": (7, (2, 3), -2.947359),
    "Poisson": (7, (3,), -3.834875),
    "StudentT": (7, (4, 2, 3), -3.397829),
    "Uniform": (4, (2, 7), -1.609438),
    "Weibull": (7, (2, 3), -5.002612),
    "Wishart": ([[2, 1], [1, 3]], (5, [[2, 0], [1, 3]]), -12.061032),
    "ZeroSumNormal": ([2, -2], ([3], [2]), -2.461995),
}


def require_usual_meaning(
    kind: str,
    support_ndim: int,
    symbols: Sequence[Symbol],
    log_density: Callable[[Sequence[Array]], Sequence[Array]],
) -> None:
    """Raise unless `log_density`, of a value and parameters like `symbols`, matches SciPy's."""
    if kind not in _EXAMPLES:  # it has no parameters
        return
    value, parameters, expected = _EXAMPLES[kind]
    if np.ndim(value) != support_ndim:
        return
    try:
        inputs = [
            symbol.type.filter(np.array(x, ndmin=symbol.type.ndim).tolist())
            for symbol, x in zip(symbols, (value, *parameters), strict=False)
        ]
    except TypeError:  # the example does not fit, as under a Bernoulli whose `p` is an integer
        return
    with np.errstate(all="ignore"):
        [found] = log_density(inputs)
    if not np.all(np.abs(found - expected) < 1e-4):
        raise NotImplementedError(f"PyMC's {kind} is not the distribution that conjmc knows")
