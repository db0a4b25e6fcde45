"""Expressions that exist twice: as a PyTensor graph, and as a NumPy function.

The NumPy side has two more axes at the end, for batches of points, so indexing and broadcasting
read the same on both sides.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import special


@dataclass(frozen=True)
class Expr:
    """`names` are the free variables in it, and `bent` those that it may not be affine in."""

    tensor: Any
    array: Callable
    names: frozenset = frozenset()
    bent: frozenset = frozenset()

    __array_ufunc__ = None

    def __add__(self, other):
        return affine(operator.add, operator.add, self, other)

    def __radd__(self, other):
        return affine(operator.add, operator.add, other, self)

    def __sub__(self, other):
        return affine(operator.sub, operator.sub, self, other)

    def __rsub__(self, other):
        return affine(operator.sub, operator.sub, other, self)

    def __neg__(self):
        return affine(operator.neg, operator.neg, self)

    def __mul__(self, other):
        return product(operator.mul, operator.mul, self, other)

    def __rmul__(self, other):
        return product(operator.mul, operator.mul, other, self)

    def __truediv__(self, other):
        return affine(operator.truediv, operator.truediv, self, _bend(other))

    def __rtruediv__(self, other):
        return lift(other) / self

    def __lt__(self, other):
        return curved(pt.lt, np.less, self, other)

    def __gt__(self, other):
        return curved(pt.gt, np.greater, self, other)

    def __pow__(self, power):
        return curved(lambda x: x**power, lambda x: x**power, self)

    def __getitem__(self, index):
        parts = [lift(i) if isinstance(i, Expr) else i for i in np.index_exp[index]]
        symbolic = tuple(i.tensor if isinstance(i, Expr) else i for i in parts)
        numeric = tuple(i.array({})[..., 0, 0] if isinstance(i, Expr) else i for i in parts)
        return affine(lambda x: x[symbolic], lambda x: x[numeric], self)

    def sum(self, axis):
        return affine(lambda x: x.sum(axis), lambda x: x.sum(axis), self)

    def cumsum(self):
        return affine(lambda x: x.cumsum(0), lambda x: x.cumsum(0), self)

    def reshape(self, shape):
        return affine(lambda x: x.reshape(shape), lambda x: x.reshape(shape + x.shape[-2:]), self)

    @property
    def T(self):
        return affine(lambda x: x.T, lambda x: x.swapaxes(0, 1), self)


def lift(value, tensor=None):
    if isinstance(value, Expr):
        return value
    batched = np.asarray(value)[..., None, None]
    return Expr(value if tensor is None else tensor, lambda _: batched)


def affine(symbolic, numeric, *operands):
    operands = [lift(x) for x in operands]
    return Expr(
        symbolic(*(x.tensor for x in operands)),
        lambda values: numeric(*(x.array(values) for x in operands)),
        frozenset().union(*(x.names for x in operands)),
        frozenset().union(*(x.bent for x in operands)),
    )


def curved(symbolic, numeric, *operands):
    return affine(symbolic, numeric, *map(_bend, operands))


def product(symbolic, numeric, left, right):
    """It is affine in the left factor, given the right."""
    return affine(symbolic, numeric, left, _bend(right) if lift(left).names else right)


def _bend(value):
    x = lift(value)
    return Expr(x.tensor, x.array, x.names, x.names)


def _elementwise(symbolic, numeric):
    return lambda *operands: curved(symbolic, numeric, *operands)


exp, log = _elementwise(pt.exp, np.exp), _elementwise(pt.log, np.log)
sqrt, square = _elementwise(pt.sqrt, np.sqrt), _elementwise(pt.square, np.square)
log1p, tanh = _elementwise(pt.log1p, np.log1p), _elementwise(pt.tanh, np.tanh)
absolute, clip = _elementwise(pt.abs, np.abs), _elementwise(pt.clip, np.clip)
maximum, sigmoid = _elementwise(pt.maximum, np.maximum), _elementwise(pt.sigmoid, special.expit)
reciprocal = _elementwise(pt.reciprocal, np.reciprocal)
sin, cos = _elementwise(pt.sin, np.sin), _elementwise(pt.cos, np.cos)
at_least = _elementwise(pt.ge, np.greater_equal)


def where(condition, yes, no):
    return affine(pt.switch, np.where, _bend(condition), yes, no)


def stack(parts, axis=0):
    return affine(
        lambda *x: pt.stack(x, axis), lambda *x: np.stack(np.broadcast_arrays(*x), axis), *parts
    )


def matmul(left, right, symbolic=pt.matmul):
    """A matrix times a vector or a matrix."""

    def numeric(a, b):
        return (a * b).sum(1) if b.ndim == 3 else (a[:, :, None] * b).sum(1)

    return product(symbolic, numeric, left, right)
