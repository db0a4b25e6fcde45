"""The base of distributions that are computed, and used like SciPy's frozen ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from conjmc.numerics.arrays import Array, Shape

_LARGEST = np.finfo(float).max


class Numerical(ABC):
    """What follows from a distribution's moments, cdf and quantiles."""

    @abstractmethod
    def mean(self) -> Array: ...

    @abstractmethod
    def var(self) -> Array: ...

    @abstractmethod
    def cdf(self, x: ArrayLike) -> Array: ...

    @abstractmethod
    def ppf(self, q: ArrayLike) -> Array: ...

    def __repr__(self) -> str:
        return f"<distribution by quadrature: mean {brief(self.mean())}, sd {brief(self.std())}>"

    def std(self) -> Array:
        return np.sqrt(self.var())

    def stats(self) -> tuple[Array, Array]:
        return self.mean(), self.var()

    def sf(self, x: ArrayLike) -> Array:
        return 1 - self.cdf(x)

    def isf(self, q: ArrayLike) -> Array:
        return self.ppf(1 - np.asarray(q))

    def median(self) -> Array:
        return self.ppf(0.5)

    def interval(self, confidence: ArrayLike) -> tuple[Array, Array]:
        tail = (1 - np.asarray(confidence)) / 2
        return self.ppf(tail), self.ppf(1 - tail)

    def rvs(self, size: int | Shape | None = None, random_state: Any = None) -> Array:
        shape = batch_shape(size, np.shape(self.mean()))
        return self.ppf(np.random.default_rng(random_state).random(shape))


def batch_shape(size: int | Shape | None, *shapes: Shape) -> Shape:
    """The shape of the draws that `rvs` makes from parameters of these shapes."""
    return np.broadcast_shapes(() if size is None else size, *shapes)


def brief(values: ArrayLike) -> str:
    return np.array2string(np.asarray(values), precision=4, threshold=9)


def with_ends(ppf: Callable[[Array], Array], q: Array, lowest: Any, highest: Any) -> Array:
    """As in SciPy: quantiles 0 and 1 are the ends, and there are none beyond them.

    For whole numbers, `lowest` is one below the least value.
    """
    inside = (q > 0) & (q < 1)
    choices = [ppf(np.where(inside, q, 0.5)), lowest, highest]
    return np.asarray(np.select([inside, q == 0, q == 1], choices, np.nan))[()]


def integer_quantile(cdf: Callable[[Array], Array], q: Array, low: Any, high: Any) -> Array:
    """The least whole number above `low` whose cdf reaches q. `high` may be infinite."""
    q, low, high = np.broadcast_arrays(q, low, np.minimum(high, _LARGEST))
    while True:
        # Far apart, step in the logarithm.
        middle = np.floor(np.minimum(low / 2 + high / 2, low + 8 + 7 * np.abs(low)))
        undecided = (middle > low) & (middle < high)
        if not undecided.any():
            return np.where(high < _LARGEST, high, np.inf)[()]
        reached = cdf(np.where(undecided, middle, low + 1)) >= q - 1e-12
        low = np.where(undecided & ~reached, middle, low)
        high = np.where(undecided & reached, middle, high)
