"""The elementwise functions that formulas are made of. Each stays finite where its value is."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from conjmc.numerics.arrays import Array

_OVERFLOWS = 700  # `exp` does, soon after
_HUGE = 1e11


def softplus(x: Array) -> Array:
    if x.max(initial=0) < _OVERFLOWS:
        return np.asarray(np.log1p(result := np.exp(x), out=result))
    return np.asarray(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))))


def log1pexp(x: Array) -> Array:
    """`softplus` to an absolute 1e-16, in half the time."""
    if not x.max(initial=0) < _OVERFLOWS:
        return softplus(x)
    result = np.exp(x)
    result += 1
    return np.asarray(np.log(result, out=result))


def sigmoid(x: Array) -> Array:
    """SciPy's takes three times as long."""
    result = np.negative(x)
    np.exp(result, out=result)
    result += 1
    return np.asarray(np.reciprocal(result, out=result))


def gammaln(x: Array) -> Array:
    """NaN where the difference of two, which is what densities take, would be mostly rounding."""
    result: Array = scipy.special.gammaln(x)
    return result if x.max(initial=0) < _HUGE else np.where(x < _HUGE, result, np.nan)


def log1mexp(x: Array) -> Array:
    return np.where(x < -math.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def logsumexp(*terms: Array) -> Array:
    top = functools.reduce(np.maximum, terms)
    return np.asarray(top + np.log(functools.reduce(np.add, (np.exp(x - top) for x in terms))))


def log_ndtr(x: Array) -> Array:
    """The log of the normal CDF, to an absolute 1e-16. SciPy's takes three times as long."""
    result = np.log(scipy.special.ndtr(x))
    if (far := np.abs(x) > 6).any():
        result[far] = scipy.special.log_ndtr(x[far])
    return np.asarray(result)


def log_ndtr_between(lower: Array, upper: Array) -> Array:
    """The log of a normal's mass between two values, taken in the tail where it is small."""
    high, low = log_ndtr(np.minimum(upper, -lower)), log_ndtr(np.minimum(lower, -upper))
    return np.asarray(high + log1mexp(low - high))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "betainc": lambda a, b, x: scipy.special.betainc(a, b, x),
    "digamma": lambda x: scipy.special.digamma(x),
    "exp": np.exp,
    "gammainc": lambda a, x: scipy.special.gammainc(a, x),
    "gammaincc": lambda a, x: scipy.special.gammaincc(a, x),
    "gammaln": gammaln,
    "is_nonnegative": lambda x: 1.0 * (x >= 0),
    "is_positive": lambda x: 1.0 * (x > 0),
    "log": np.log,
    "log1mexp": log1mexp,
    "log1pexp": log1pexp,
    "log_ndtr": log_ndtr,
    "log_ndtr_between": log_ndtr_between,
    "logsumexp": logsumexp,
    "require": np.log,  # of a condition, so 0 or -inf
    "sigmoid": sigmoid,
    "sign": np.sign,
    "softplus": softplus,
    "switch": np.where,
    "take": lambda x, rows: x.take(rows, axis=0),
}
