"""Marginals that are known through a table of their cdf."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from conjmc.families.numerical import Numerical
from conjmc.numerics.arrays import Array, Shape, flat_indices


class CdfTable:
    """One scalar's cdf, as a monotone cubic through (`x`, `probability`)."""

    def __init__(self, x: Array, probability: Array) -> None:
        x, first = np.unique(x, return_index=True)
        probability = np.maximum.accumulate(probability[first])
        if len(x) < 2:  # a constant, such as the zero in a Cholesky factor
            x, probability = x[0] + np.array([-1e-15, 1e-15]) * max(abs(x[0]), 1), np.arange(2.0)
        self._x, self._probability = x, (probability - probability[0]) / np.ptp(probability)
        self._curve = scipy.interpolate.PchipInterpolator(x, self._probability)

    def cdf(self, x: Array) -> Array:
        return np.asarray(np.clip(self._curve(np.clip(x, self._x[0], self._x[-1])), 0, 1))

    def pdf(self, x: Array) -> Array:
        return np.where((x < self._x[0]) | (x > self._x[-1]), 0.0, self._curve(x, 1))

    def ppf(self, q: Array) -> Array:
        right = np.clip(np.searchsorted(self._probability, q), 1, len(self._x) - 1)
        x = np.interp(q, self._probability, self._x)
        for _ in range(3):
            step = (self.cdf(x) - q) / np.maximum(self.pdf(x), np.finfo(float).tiny)
            x = np.clip(x - step, self._x[right - 1], self._x[right])
        return np.where((q >= 0) & (q <= 1), x, np.nan)


@dataclass(frozen=True, repr=False)
class Tabulated(Numerical):
    """A batch of marginals: an array of `CdfTable`s, with `means` and `variances` of its shape."""

    tables: Array
    means: Array
    variances: Array

    def mean(self) -> Array:
        return np.copy(self.means)[()]

    def var(self) -> Array:
        return np.copy(self.variances)[()]

    def cdf(self, x: ArrayLike) -> Array:
        return self._each(CdfTable.cdf, x)

    def pdf(self, x: ArrayLike) -> Array:
        return self._each(CdfTable.pdf, x)

    def logpdf(self, x: ArrayLike) -> Array:
        with np.errstate(divide="ignore"):
            return np.log(self.pdf(x))

    def ppf(self, q: ArrayLike) -> Array:
        return self._each(CdfTable.ppf, q)

    def moved(self, move: Callable[[Array], Array], shape: Shape) -> "Tabulated":
        fields = (self.tables, self.means, self.variances)
        return Tabulated(*(move(np.broadcast_to(field, shape)) for field in fields))

    def _each(self, method: Callable[[Any, Array], Array], x: ArrayLike) -> Array:
        x = np.asarray(x) + np.zeros(self.tables.shape)
        result = np.empty(x.shape)
        which = np.broadcast_to(flat_indices(self.tables.shape), x.shape)
        for index, table in enumerate(self.tables.flat):
            result[which == index] = method(table, x[which == index])
        return result[()]
