"""Linear algebra on matrices of monomials: a constant matrix times a scalar, or a Wishart."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.forms import monomial
from conjmc.forms.base import Unsupported
from conjmc.forms.monomial import ROUNDING, Entry, Monomial
from conjmc.numerics.arrays import Array, compact

_INVERSES = {Entry.MATRIX: Entry.INVERSE, Entry.INVERSE: Entry.MATRIX}
_ROOTS = {Entry.MATRIX: Entry.ROOT, Entry.INVERSE: Entry.INVERSE_ROOT}
_SQUARES = {root: square for square, root in _ROOTS.items()}


@dataclass(frozen=True)
class ScaledRows:
    """The matrix `x[slot, None] ** power[..., None] * constant`, with x[0] = 1."""

    constant: Array
    slot: Array
    power: Array


def entry_slots(width: int, part: Entry) -> Array:
    """Where a matrix's entries lie after its first slot. Symmetric entries share one."""
    slots = np.arange(width**2, dtype=np.int32).reshape(width, width)
    return slots if part in _SQUARES else np.minimum(slots, slots.T)


def whole_matrix(form: Monomial) -> tuple[Array, Array]:
    """The multiplier and first slot of each matrix, if it is a multiple of one Wishart part."""
    factor, slot, _ = _square_fields(form)
    multiplier, first = factor[..., :1, :1], slot[..., :1, :1]
    uniform = np.all(np.abs(factor - multiplier) <= ROUNDING * np.abs(multiplier))
    if not (uniform and np.all(slot - first == entry_slots(form.shape[-1], form.part))):
        raise Unsupported("a part of the matrix")
    return multiplier[..., 0, 0], first[..., 0, 0]


def scaled_rows(form: Monomial) -> ScaledRows:
    if form.part is not Entry.SCALAR:
        raise Unsupported
    factor, slot, power = _matrix_fields(form)
    used = factor != 0
    first = used.argmax(-1, keepdims=True)
    row_slot, row_power = (np.take_along_axis(x, first, -1) for x in (slot, power))
    if np.any(used & ((slot != row_slot) | (power != row_power))):
        raise Unsupported("a matrix whose entries scale differently")
    return ScaledRows(factor, row_slot[..., 0], row_power[..., 0])


def scaled_blocks(form: Monomial) -> ScaledRows:
    """As `scaled_rows`, where rows that scale differently are not coupled."""
    _square_fields(form)
    rows = scaled_rows(form)
    slot, power = rows.slot[..., None], rows.power[..., None]
    if np.any((rows.constant != 0) & ((slot != slot.mT) | (power != power.mT))):
        raise Unsupported("a matrix whose entries scale differently")
    return rows


def inverse(form: Monomial) -> Monomial:
    if form.part is Entry.SCALAR:
        return _of_blocks(form, np.linalg.inv, -1)
    return _of_wishart(form, _INVERSES, np.reciprocal)


def root(form: Monomial, cholesky: Callable[[Array], Array]) -> Monomial:
    if form.part is Entry.SCALAR:
        return _of_blocks(form, cholesky, 0.5)
    return _of_wishart(form, _ROOTS, np.sqrt)


def transpose(form: Monomial) -> Monomial:
    return form.rearranged(lambda x: x.mT)


def matmul(left: Monomial, right: Monomial, generic_points: Array) -> Monomial:
    if left.part in _SQUARES and right.part is left.part:
        multiplier, first = whole_matrix(transpose(right))
        if np.any(first != whole_matrix(left)[1]):
            raise Unsupported
        return _of_wishart(left, _SQUARES, lambda x: x * multiplier)
    try:
        rows, columns = scaled_rows(left), scaled_rows(transpose(right))
    except Unsupported:
        # Left to try: a product that picks elements, as a one-hot matrix does.
        if left.size * right.shape[-1] > limits.MAX_MATRIX_TERMS:
            raise
        terms = monomial.multiply(
            left.rearranged(lambda x: x[..., :, None, :]),
            right.rearranged(lambda x: x.mT[..., None, :, :]),
        )
        return monomial.sum_last(terms, generic_points)
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    constant = rows.constant @ columns.constant.mT
    by_row = left.like_product(constant, rows.slot[..., None], rows.power[..., None], shape)
    slot, power = columns.slot[..., None, :], columns.power[..., None, :]
    return monomial.multiply(by_row, right.like_product(np.ones(()), slot, power, shape))


def _matrix_fields(form: Monomial) -> list[Array]:
    return list(np.broadcast_arrays(*form.as_product(), np.empty(form.shape[-2:]))[:3])


def _square_fields(form: Monomial) -> list[Array]:
    if form.shape[-1] != form.shape[-2]:
        raise ValueError(f"a matrix of shape {form.shape[-2:]} is not square")
    return _matrix_fields(form)


def _of_blocks(form: Monomial, function: Callable[[Array], Array], exponent: float) -> Monomial:
    rows = scaled_blocks(form)
    slot, power = rows.slot[..., None], exponent * rows.power[..., None]
    return form.like_product(function(rows.constant), slot, power, form.shape)


def _of_wishart(
    form: Monomial, parts: dict[Entry, Entry], function: Callable[[Array], Array]
) -> Monomial:
    if form.part not in parts:
        raise Unsupported
    part, (multiplier, first) = parts[form.part], whole_matrix(form)
    slot = np.broadcast_to(first[..., None, None] + entry_slots(form.shape[-1], part), form.shape)
    coefficient = compact(function(multiplier))[..., None, None]
    return Monomial(form.names, np.zeros(()), coefficient, slot, np.ones(()), part)
