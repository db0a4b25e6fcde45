"""Arithmetic on any mix of constants and forms. What has no known form raises `Unsupported`."""

import math
from collections.abc import Callable, Sequence
from types import UnionType
from typing import Any

import numpy as np

from conjmc.forms import affine, matrices, monomial, polynomial, scaled
from conjmc.forms.affine import Affine
from conjmc.forms.base import Form, Unsupported
from conjmc.forms.linked import Linked
from conjmc.forms.monomial import Monomial, Ratio
from conjmc.forms.polynomial import Polynomial
from conjmc.forms.scaled import Scaled
from conjmc.numerics.arrays import Array, Shape, compact

type Value = Any  # a Form or a constant


def shape_of(value: Value) -> Shape:
    return value.shape if isinstance(value, Form) else np.shape(value)


def rearranged(value: Value, move: Callable[[Array], Array]) -> Value:
    return value.rearranged(move) if isinstance(value, Form) else move(value)


def broadcast(value: Value, shape: Shape) -> Value:
    return rearranged(value, lambda x: np.broadcast_to(x, shape))


def gather(values: Sequence[Value], places: Array) -> Value:
    """Index the values, ravelled end to end."""
    joined: Value
    if not _any(Form, *values):
        joined = np.concatenate([np.ravel(value) for value in values])
    elif _any(Polynomial, *values):
        joined = polynomial.concatenate([as_polynomial(value) for value in values])
    elif _any(Affine, *values):
        joined = affine.concatenate([as_affine(value) for value in values])
    elif _any(Scaled, *values):
        joined = scaled.concatenate(_all_scaled(*values))
    else:
        joined = monomial.concatenate([as_monomial(value) for value in values])
    return rearranged(joined, lambda x: x[places])


def as_affine(value: Value) -> Affine:
    if isinstance(value, Scaled):
        return scaled.as_affine(value)
    if isinstance(value, Form) and not isinstance(value, Affine):
        raise Unsupported
    return value if isinstance(value, Affine) else Affine.constant(value)


def as_monomial(value: Value) -> Monomial:
    if isinstance(value, Form) and not isinstance(value, Monomial):
        raise Unsupported
    return value if isinstance(value, Monomial) else Monomial.constant(value)


def as_polynomial(value: Value) -> Polynomial:
    return value if isinstance(value, Polynomial) else Polynomial.of(as_monomial(value))


def simplified(value: Value) -> Value:
    """A form in which no variable is left becomes a constant."""
    if isinstance(value, Monomial) and not value.live.any():
        return np.broadcast_to(value.offset, value.shape)
    return value


def add(left: Value, right: Value) -> Value:
    if _any(Polynomial, left, right):
        return polynomial.add(as_polynomial(left), as_polynomial(right))
    if _any(Affine | Scaled, left, right):
        return affine.add(as_affine(left), as_affine(right))
    if _is_logged(left) or _is_logged(right):
        return log(multiply(exp(left), exp(right)))
    if _any(Ratio, left, right):
        (a, b), (c, d) = _fraction(left), _fraction(right)
        above = monomial.add(monomial.multiply(a, d), monomial.multiply(c, b))
        return monomial.divide(above, monomial.multiply(b, d))
    return monomial.add(as_monomial(left), as_monomial(right))


def negative(value: Value) -> Value:
    return multiply(value, -1.0) if isinstance(value, Form) else -np.asarray(value, dtype=float)


def multiply(left: Value, right: Value) -> Value:
    if _any(Polynomial, left, right):
        return polynomial.multiply(as_polynomial(left), as_polynomial(right))
    if not isinstance(left, Form):
        left, right = right, left
    if not isinstance(left, Form):
        return np.multiply(left, right, dtype=float)
    if isinstance(left, Affine) and not isinstance(right, Form):
        return affine.scale(left, np.asarray(right, dtype=float))
    if _any(Scaled, left, right):
        if not _any(Affine, left, right):
            return scaled.multiply(*_all_scaled(left, right))
        return scaled.times_affine(*((left, right) if isinstance(left, Scaled) else (right, left)))
    if _is_logged(left) and not isinstance(right, Form):
        return log(power(exp(left), right))
    if _any(Ratio, left, right):
        (a, b), (c, d) = _fraction(left), _fraction(right)
        return monomial.divide(monomial.multiply(a, c), monomial.multiply(b, d))
    return monomial.multiply(as_monomial(left), as_monomial(right))


def power(base: Value, exponent: Value) -> Value:
    if isinstance(exponent, Form):
        raise Unsupported
    if not isinstance(base, Form):
        return np.float_power(base, exponent)
    if np.all(exponent == 1):
        return multiply(base, exponent)
    if isinstance(base, Scaled):
        if compact(exponent).size != 1:
            raise Unsupported
        value = float(np.ravel(compact(exponent))[0])
        shape = np.broadcast_shapes(base.shape, np.shape(exponent))
        return broadcast(scaled.of_factors(base, lambda x: x**value, value), shape)
    above, below = _fraction(base)
    if np.all(exponent == -1):
        return monomial.divide(monomial.multiply(below, as_monomial(-exponent)), above)
    return monomial.divide(monomial.raise_to(above, exponent), monomial.raise_to(below, exponent))


def divide(above: Value, below: Value) -> Value:
    if isinstance(below, Monomial) and isinstance(above, Monomial):
        return monomial.divide(above, below)
    return multiply(above, power(below, -1.0))


def of_factors(value: Value, function: Callable[[Array], Array], exponent: float) -> Value:
    """Apply a function with f(a * b) = f(a) * f(b), and f(x) = x**exponent for positive x."""
    if isinstance(value, Scaled):
        return scaled.of_factors(value, function, exponent)
    return monomial.of_factor(as_monomial(value), function, exponent)


def log(value: Value) -> Value:
    return Ratio(*_fraction(value), logged=True)


def exp(value: Value) -> Value:
    if not isinstance(value, Form):
        return np.exp(np.asarray(value, dtype=float))
    if not (isinstance(value, Ratio) and value.logged):
        raise Unsupported
    return monomial.divide(value.above, value.below)


def softmax(value: Value, axes: Sequence[int], generic_points: Array) -> Value:
    if isinstance(value, Polynomial) and len(axes) == 1:
        return Linked.softmax(value, axes[0])
    weights = exp(value)
    sums = total(weights, axes, generic_points)
    return divide(weights, rearranged(sums, lambda x: np.expand_dims(x, tuple(axes))))


def sigmoid(value: Value) -> Value:
    above, below = _fraction(exp(value))
    return monomial.divide(above, monomial.add(above, below))


def total(value: Value, axes: Sequence[int], generic_points: Array) -> Value:
    shape = shape_of(value)
    kept = [length for axis, length in enumerate(shape) if axis not in axes]
    terms = math.prod(shape[axis] for axis in axes)
    last = range(-len(axes), 0)
    value = rearranged(value, lambda x: np.moveaxis(x, axes, last).reshape(*kept, terms))
    if isinstance(value, Polynomial):
        return polynomial.sum_last(value)
    if isinstance(value, Affine | Scaled):
        return affine.contract(as_affine(value), np.ones(1))
    return monomial.sum_last(as_monomial(value), generic_points)


def matmul(left: Value, right: Value, generic_points: Array) -> Value:
    if shape_of(left)[-1] != shape_of(right)[-2]:
        raise ValueError(f"shapes {shape_of(left)} and {shape_of(right)} do not match")
    if not _any(Affine | Scaled | Polynomial, left, right):
        return matrices.matmul(as_monomial(left), as_monomial(right), generic_points)
    if shape_of(left)[-1] == 1 and _any(Scaled, left, right):  # an outer product has no sum
        return multiply(left, right)
    rows = rearranged(left, lambda x: x[..., :, None, :])
    columns = rearranged(right, lambda x: x.mT[..., None, :, :])
    if _any(Polynomial, left, right):
        return polynomial.sum_last(multiply(rows, columns))
    form, weights = (rows, columns) if isinstance(left, Form) else (columns, rows)
    if not isinstance(weights, Form):
        return affine.contract(as_affine(form), weights)
    if not _any(Scaled, left, right):
        raise Unsupported("a product")
    if _any(Affine, left, right):
        scaled.require_solvable(*((rows, columns) if isinstance(left, Scaled) else (columns, rows)))
    return affine.contract(as_affine(multiply(form, weights)), np.ones(1))


def matvec(matrix: Value, vector: Value, generic_points: Array) -> Value:
    column = rearranged(vector, lambda x: x[..., None])
    return rearranged(matmul(matrix, column, generic_points), lambda x: x[..., 0])


def _any(kind: type | UnionType, *values: Value) -> bool:
    return any(isinstance(value, kind) for value in values)


def _all_scaled(*values: Value) -> list[Scaled]:
    columns = next(value.columns for value in values if isinstance(value, Scaled))
    bases = [value if isinstance(value, Scaled) else as_monomial(value) for value in values]
    unit = np.zeros((), dtype=int)
    return [x if isinstance(x, Scaled) else Scaled(x.names, x, unit, columns) for x in bases]


def _is_logged(value: Value) -> bool:
    return isinstance(value, Ratio) and value.logged


def _fraction(value: Value) -> tuple[Monomial, Monomial]:
    if isinstance(value, Ratio) and not value.logged:
        return value.above, value.below
    return as_monomial(value), Monomial.constant(1.0)
