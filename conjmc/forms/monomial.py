"""Expressions in which each element is a power of one element of one variable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from conjmc.forms.base import Form, Unsupported
from conjmc.numerics.arrays import Array, Shape, compact, flatten, moved

ROUNDING = 1e-13  # the relative error that a chain of constants may have picked up


class Entry(Enum):
    """What a slot stands for: a positive scalar, or an entry of a matrix made from a Wishart."""

    SCALAR = "scalar"
    MATRIX = "matrix"
    INVERSE = "inverse"
    ROOT = "Cholesky factor"
    INVERSE_ROOT = "Cholesky factor of the inverse"


@dataclass(frozen=True, eq=False)
class Monomial(Form):
    """`offset + coefficient * x[slot] ** power`, elementwise.

    x holds the elements of the Beta, Dirichlet, Gamma and Wishart variables. `slot` has the
    expression's shape. An element whose coefficient is 0 is constant, whatever its slot and power.
    """

    names: frozenset[str]
    offset: Array
    coefficient: Array
    slot: Array
    power: Array
    part: Entry = Entry.SCALAR

    @property
    def shape(self) -> Shape:
        return self.slot.shape

    @property
    def live(self) -> Array:
        return np.asarray(compact(self.coefficient) != 0)

    @classmethod
    def of_slots(cls, name: str, slot: Array, part: Entry = Entry.SCALAR) -> "Monomial":
        return cls(frozenset([name]), np.zeros(()), np.ones(()), slot, np.ones(()), part)

    @classmethod
    def constant(cls, values: Any) -> "Monomial":
        slot = np.broadcast_to(np.zeros((), dtype=np.int32), np.shape(values))
        return cls(frozenset(), np.asarray(values, dtype=float), np.zeros(()), slot, np.ones(()))

    def rearranged(self, move: Callable[[Array], Array]) -> "Monomial":
        fields = (self.offset, self.coefficient, self.power)
        offset, coefficient, power = (moved(x, self.shape, move) for x in fields)
        slot = np.asarray(move(self.slot))
        return Monomial(self.names, offset, coefficient, slot, power, self.part)

    def fields(self) -> tuple[Array, ...]:
        """Offset, coefficient, slot and power, each without the axes that it is constant along."""
        return tuple(map(compact, (self.offset, self.coefficient, self.slot, self.power)))

    def as_product(self) -> tuple[Array, Array, Array]:
        """Factor, slot and power, such that this is `factor * x[slot] ** power` with x[0] = 1."""
        offset, coefficient, slot, power = self.fields()
        live = self.live
        if np.any(live & (offset != 0)):
            raise Unsupported("a sum")
        if live.all():
            return coefficient, slot, power
        factor = np.where(live, coefficient, offset)
        return factor, np.where(live, slot, 0), np.where(live, power, 0)

    def like_product(self, factor: Array, slot: Array, power: Array, shape: Shape) -> "Monomial":
        """The inverse of `as_product`."""
        live = (power != 0) & (True if not power.any() or slot.all() else slot != 0)
        offset, coefficient = np.zeros(()), factor
        if not live.all():
            offset, coefficient = np.where(live, 0.0, factor), np.where(live, factor, 0.0)
        slot = np.broadcast_to(slot, shape)
        return Monomial(self.names, offset, coefficient, slot, power, self.part)


@dataclass(frozen=True, eq=False)
class Ratio(Form):
    """`above / below`, or its logarithm: the way to a link function and back."""

    above: Monomial
    below: Monomial
    logged: bool = False

    @property
    def names(self) -> frozenset[str]:  # type: ignore[override]
        return self.above.names | self.below.names

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(self.above.shape, self.below.shape)

    def rearranged(self, move: Callable[[Array], Array]) -> "Ratio":
        above, below = (
            side.rearranged(lambda x: move(np.broadcast_to(x, self.shape)))
            for side in (self.above, self.below)
        )
        return Ratio(above, below, self.logged)


def concatenate(forms: Sequence[Monomial]) -> Monomial:
    """Ravel the forms and join them end to end."""
    columns = zip(*([flatten(x, form.shape) for x in form.fields()] for form in forms), strict=True)
    offset, coefficient, slot, power = map(np.concatenate, columns)
    names = frozenset[str]().union(*(form.names for form in forms))
    return Monomial(names, offset, coefficient, slot, power, _common_part(forms))


def add(left: Monomial, right: Monomial) -> Monomial:
    left_offset, left_coefficient, left_slot, left_power = left.fields()
    right_offset, right_coefficient, right_slot, right_power = right.fields()
    differ = (left_slot != right_slot) | (left_power != right_power)
    if np.any(left.live & right.live & differ):
        raise Unsupported("a sum")
    return Monomial(
        left.names | right.names,
        _cancelling_sum(left_offset, right_offset),
        _cancelling_sum(left_coefficient, right_coefficient),
        _either_slot(left, right),
        _where(left.live, left_power, right_power),
        _common_part([left, right]),
    )


def multiply(left: Monomial, right: Monomial) -> Monomial:
    left_offset, left_coefficient, left_slot, left_power = left.fields()
    right_offset, right_coefficient, right_slot, right_power = right.fields()
    part, both = _common_part([left, right]), left.live & right.live
    offset = _times(left_offset, right_offset)
    coefficient = _times(left_coefficient, right_offset) + _times(right_coefficient, left_offset)
    power = _where(left.live, left_power, right_power)
    if both.any():
        unlike = (left_slot != right_slot) | (left_offset != 0) | (right_offset != 0)
        if part is not Entry.SCALAR or np.any(both & unlike):
            raise Unsupported("a product")
        power = np.where(both, left_power + right_power, power)
        product = left_coefficient * right_coefficient
        offset = np.where(both & (power == 0), product, offset)
        coefficient = np.where(both & (power != 0), product, coefficient)
    slot = _either_slot(left, right)
    return Monomial(left.names | right.names, offset, coefficient, slot, power, part)


def of_factor(form: Monomial, function: Callable[[Array], Array], exponent: Any) -> Monomial:
    """Apply a function with f(c * x) = f(c) * x**exponent for positive x."""
    if form.part is not Entry.SCALAR:
        raise Unsupported
    factor, slot, power = form.as_product()
    shape = np.broadcast_shapes(form.shape, np.shape(exponent))
    return form.like_product(function(factor), slot, power * compact(exponent), shape)


def raise_to(form: Monomial, exponent: Any) -> Monomial:
    exponent = np.asarray(exponent, dtype=float)
    if np.all(exponent == 1):
        return multiply(form, Monomial.constant(exponent))
    return of_factor(form, lambda factor: factor ** compact(exponent), exponent)


def divide(above: Monomial, below: Monomial) -> Monomial | Ratio:
    try:
        return multiply(above, raise_to(below, -1))
    except Unsupported:
        return Ratio(above, below)


def sum_last(form: Monomial, generic_points: Array) -> Monomial:
    """Sum over the last axis.

    The sum may also be constant, as a Dirichlet's is. An affine function that agrees at two
    generic points of the slots' supports is constant there.
    """
    fields = np.broadcast_arrays(*form.fields(), np.empty(form.shape[-1]))
    offset, coefficient, slot, power = fields[:4]
    live, shape = coefficient != 0, form.shape[:-1]
    if not form.shape[-1]:
        return Monomial.constant(np.zeros(shape))
    first = live.argmax(-1, keepdims=True)
    one_slot, one_power = np.take_along_axis(slot, first, -1), np.take_along_axis(power, first, -1)
    if not np.any(live & ((slot != one_slot) | (power != one_power))):
        summed = _snap(coefficient.sum(-1), np.abs(coefficient).sum(-1))
        one_slot = np.broadcast_to(one_slot[..., 0], shape)
        return Monomial(form.names, offset.sum(-1), summed, one_slot, one_power[..., 0], form.part)
    here, there = ((coefficient * point[slot]).sum(-1) for point in generic_points)
    varies = _snap(here - there, np.abs(coefficient).sum(-1)).any()
    if varies or form.part is not Entry.SCALAR or np.any(live & (power != 1)):
        raise Unsupported("a sum")
    return Monomial.constant(np.broadcast_to(offset.sum(-1) + here, shape))


def _common_part(forms: Sequence[Monomial]) -> Entry:
    parts = {form.part for form in forms if form.names}
    if len(parts) > 1:
        raise Unsupported
    return parts.pop() if parts else Entry.SCALAR


def _either_slot(left: Monomial, right: Monomial) -> Array:
    slot = _where(left.live, compact(left.slot), compact(right.slot))
    return np.broadcast_to(slot, np.broadcast_shapes(left.shape, right.shape))


def _where(condition: Array, chosen: Array, other: Array) -> Array:
    if condition.all():
        return chosen
    return np.where(condition, chosen, other) if condition.any() else other


def _times(left: Array, right: Array) -> Array:
    """A product that stays small when one side is all zero."""
    if any(not x.any() and np.isfinite(y).all() for x, y in ((left, right), (right, left))):
        return np.zeros(())
    return np.asarray(left * right)


def _cancelling_sum(left: Array, right: Array) -> Array:
    if not (left.any() and right.any()):
        return left if left.any() else right
    return _snap(left + right, np.abs(left))


def _snap(value: Array, scale: Array) -> Array:
    return np.where(np.abs(value) < ROUNDING * scale, 0.0, value)
