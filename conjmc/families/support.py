"""Which observations each distribution can produce."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from conjmc.numerics.arrays import Array


@dataclass(frozen=True)
class _Rule:
    text: str
    holds: Callable[..., Array]
    needs: tuple[str, ...] = ()


_NOT_NEGATIVE = _Rule("at least 0", lambda y: y >= 0)
_POSITIVE = _Rule("above 0", lambda y: y > 0)
_UNIT = _Rule("between 0 and 1", lambda y: (y >= 0) & (y <= 1))
_SUCCESSES = [_NOT_NEGATIVE, _Rule("at most `n`", lambda y, n: y <= n, ("n",))]
_BOUNDED = [
    _Rule("at least `lower`", lambda y, lower: y >= lower, ("lower",)),
    _Rule("at most `upper`", lambda y, upper: y <= upper, ("upper",)),
]

_RULES: dict[str, list[_Rule]] = {
    "Bernoulli": [_Rule("0 or 1", _UNIT.holds)],
    "Beta": [_UNIT],
    "Binomial": _SUCCESSES,
    "BetaBinomial": _SUCCESSES,
    "Categorical": [
        _NOT_NEGATIVE,
        _Rule("below the number of categories", lambda y, width: y < width, ("width",)),
    ],
    "Dirichlet": [_UNIT],
    "DiscreteUniform": _BOUNDED,
    "Exponential": [_NOT_NEGATIVE],
    "Gamma": [
        _NOT_NEGATIVE,
        _Rule("above 0", lambda y, alpha: (y > 0) | (alpha == 1), ("alpha",)),
    ],
    "Geometric": [_Rule("at least 1", lambda y: y >= 1)],
    "HalfCauchy": [_NOT_NEGATIVE],
    "HalfNormal": [_Rule("at least 0", lambda y, loc: y >= loc, ("loc",))],
    "Hurdle": [_NOT_NEGATIVE],
    "InverseGamma": [_POSITIVE],
    "LogNormal": [_POSITIVE],
    "Multinomial": [
        _NOT_NEGATIVE,
        _Rule("counts that sum to `n`", lambda y, n: (y.sum(-1) == n)[..., None], ("n",)),
    ],
    "NegativeBinomial": [_NOT_NEGATIVE],
    "Pareto": [_POSITIVE, _Rule("at least `m`", lambda y, m: y >= m, ("m",))],
    "Poisson": [_NOT_NEGATIVE],
    "Uniform": _BOUNDED,
    "Weibull": [_POSITIVE],
}


def check_support(kind: str | None, y: Array, known: Mapping[str, Array]) -> None:
    """Raise for the first value that cannot occur, as far as the `known` parameters tell."""
    for rule in [_Rule("finite", np.isfinite), *_RULES.get(kind or "", [])]:
        if all(parameter in known for parameter in rule.needs):
            require(y, rule.holds(y, *(known[p] for p in rule.needs)), rule.text)


def require(y: Array, holds: Array, text: str) -> None:
    if not np.all(holds):
        y, holds = np.broadcast_arrays(y, holds)
        at = np.unravel_index(np.argmin(holds), holds.shape)
        place = f" at index {', '.join(map(str, at))}" if at else ""
        raise ValueError(f"its data must be {text}, but holds {y[at]}{place}")
