"""Coordinates for a packed Cholesky factor that keep each row's length apart from its direction.

In PyMC's own, a short row confines its other entries too. That is a funnel, whose neck has the
highest density and next to none of the mass.
"""

import numpy as np
import pytensor.tensor as pt

from conjmc.graph.walk import Symbol


class RowScales:
    """A transform to each row's log length on the diagonal, and arcsinh(entry / diagonal) below."""

    def __init__(self, width: int) -> None:
        self._row, column = np.tril_indices(width)
        self._below, self._diagonal = column < self._row, np.flatnonzero(column == self._row)
        self._by_row = np.eye(width)[self._row]

    def forward(self, packed: Symbol, *_: Symbol) -> Symbol:
        slopes = packed / packed[..., self._diagonal[self._row]]
        return pt.where(self._below, pt.arcsinh(slopes), self._log_lengths(packed)[..., self._row])

    def backward(self, free: Symbol, *_: Symbol) -> Symbol:
        slopes = self._slopes(free)
        log_diagonal = free[..., self._diagonal] - self._log_lengths(slopes)
        return slopes * pt.exp(log_diagonal)[..., self._row]

    def log_jac_det(self, free: Symbol, *_: Symbol) -> Symbol:
        log_diagonal = free[..., self._diagonal] - self._log_lengths(self._slopes(free))
        stretch = pt.where(self._below, pt.log(pt.cosh(free)), 0)
        return (log_diagonal[..., self._row] + stretch).sum(-1)

    def _slopes(self, free: Symbol) -> Symbol:
        return pt.where(self._below, pt.sinh(free), 1)

    def _log_lengths(self, packed: Symbol) -> Symbol:
        return pt.log(pt.dot(packed**2, self._by_row)) / 2
