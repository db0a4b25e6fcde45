"""Whether a parameter's form makes a likelihood conjugate, and if so, how."""

import math
from dataclasses import dataclass

import numpy as np

from conjmc.eliminate.slots import Slots
from conjmc.families.base import Accepts
from conjmc.forms import matrices, monomial
from conjmc.forms.algebra import Value, as_monomial
from conjmc.forms.base import Form, Unsupported
from conjmc.forms.monomial import ROUNDING, Entry, Monomial
from conjmc.forms.scaled import Scaled
from conjmc.gaussian.rows import Noise
from conjmc.numerics.arrays import Array, Shape, compact, flatten
from conjmc.numerics.dense import checked_cholesky, solve_triangular

_NO_KEY = np.zeros((), dtype=int)


class Unlinked(Exception):
    """The parameter is not conjugate. A message says how its variables reach it."""


@dataclass(frozen=True)
class Link:
    """How a likelihood's parameter depends on its conjugate variable.

    To the likelihood's exponent, it is `factor` times the given value `g[key]` times the element
    in `slot`: a Gamma variable, the reciprocal of an inverse Gamma, a probability, one minus a
    probability where `complement`, or 1.
    """

    factor: Array
    slot: Array
    complement: Array
    key: Array


def positive_link(value: Value, exponent: Array | float, slots: Slots) -> Link:
    key = _NO_KEY
    if isinstance(value, Scaled):
        value, key = value.base, value.key
    try:
        factor, slot, power = _scalars(value).as_product()
    except Unsupported:
        raise Unlinked("with a constant added") from None
    _check_power(slot, power, exponent, slots)
    if key.any():
        if np.any(factor < 0) or compact(exponent).size > 1:
            raise Unlinked("with a factor whose sign or power is not known")
        slots.given.require_positive(key)
        key = slots.columns.tape.power(key, float(np.ravel(exponent)[0]))
    if np.any(factor < 0):
        raise ValueError("it is negative")
    return Link(factor**exponent, slot, np.zeros((), dtype=bool), key)


def probability_link(value: Value, slots: Slots, simplex: bool) -> Link:
    """A probability must be p or 1 - p. In a vector that sums to 1 it may be a multiple."""
    form = _scalars(value)
    offset, coefficient, slot, power = form.fields()
    live, accepts = form.live, slots.accepts[_representatives(slot, slots)]
    complement = live & (offset != 0)
    is_beta = accepts == Accepts.PROBABILITY
    if np.any(live & ~is_beta & ~(simplex & (accepts == Accepts.SIMPLEX))):
        raise Unlinked
    if np.any(live & (power != 1)):
        raise Unlinked("raised to a power")
    factor = np.where(live & ~complement, coefficient, offset)
    shifted = complement & ~(is_beta & _close(-coefficient, offset))
    if np.any(shifted | (live & ~_close(factor, 1) & (not simplex))):
        raise Unlinked("scaled or shifted")
    if simplex:
        _check_sums_to_one(form, slots)
    if np.any(factor < 0) or (not simplex and np.any(factor > 1 + ROUNDING)):
        raise ValueError("it is not between 0 and 1")
    return Link(factor, slot if live.all() else np.where(live, slot, 0), complement, _NO_KEY)


def scalar_noise(sigma: Value, shape: Shape, slots: Slots) -> Noise:
    link = positive_link(sigma, -2.0, slots)
    count = math.prod(shape)
    return Noise(
        weight=flatten(np.sqrt(link.factor), shape),
        whitener=np.ones((1, 1, 1)),
        which=np.broadcast_to(0, count),
        slot=flatten(link.slot, shape)[:, None],
        key=flatten(link.key, shape),
    )


def vector_noise(cov: Value, shape: Shape, slots: Slots) -> Noise:
    form, (*batch, width) = _monomial(cov), shape
    count = math.prod(batch)
    zeros = np.broadcast_to(0, count)
    if form.shape[-2:] != (width, width):
        raise ValueError(f"its shape is {form.shape}, for vectors of length {width}")
    try:
        if form.part is Entry.SCALAR:
            rows = matrices.scaled_blocks(form)
        else:
            multiplier, first = matrices.whole_matrix(form)
    except Unsupported as error:
        raise Unlinked(f"through {error}") from None

    if form.part is Entry.SCALAR:
        _check_power(rows.slot, rows.power, -1.0, slots)
        constant = compact(rows.constant)
        constant = np.broadcast_to(constant, (*constant.shape[:-2], width, width))
        whitener = solve_triangular(checked_cholesky(constant), np.eye(width))
        whitener = whitener.reshape(-1, width, width)
        which = flatten(np.arange(len(whitener)).reshape(constant.shape[:-2]), tuple(batch))
        slot = np.broadcast_to(rows.slot, shape).reshape(count, width)
        if width == 1:  # the noise of scalars is all in their weights
            return Noise(whitener[which, 0, 0], np.ones((1, 1, 1)), zeros, slot, zeros)
        return Noise(np.broadcast_to(1.0, count), whitener, which, slot, zeros)
    if form.part is not Entry.INVERSE or np.any(slots.width[first] != width):
        raise Unlinked("other than as the precision, where a Wishart is conjugate")
    if np.any(multiplier <= 0):
        raise ValueError("it is not positive definite")
    slot = np.broadcast_to(first[..., None], shape).reshape(count, width)
    weight = flatten(multiplier**-0.5, tuple(batch))
    return Noise(weight, np.eye(width)[None], zeros, slot, zeros, wishart=True)


def _monomial(value: Value) -> Monomial:
    if isinstance(value, Scaled):
        raise Unlinked("together with other variables")
    if isinstance(value, Form) and not isinstance(value, Monomial):
        raise Unlinked
    form = as_monomial(value)
    if not all(np.isfinite(compact(x)).all() for x in (form.offset, form.coefficient)):
        raise ValueError("it is not finite")
    return form


def _scalars(value: Value) -> Monomial:
    form = _monomial(value)
    if form.part is not Entry.SCALAR:
        raise Unlinked("as single entries of a matrix")
    return form


def _check_power(slot: Array, power: Array, exponent: Array | float, slots: Slots) -> None:
    signs = np.zeros(len(Accepts), dtype=np.int8)
    signs[[Accepts.RATE, Accepts.SCALE]] = 1, -1
    if np.size(power) == np.size(exponent) == 1:
        slot = _representatives(slot, slots)
    sign, live = signs[slots.accepts][slot], slot != 0
    product = power * exponent
    is_matched = np.where(sign > 0, _close(product, 1), _close(product, -1))
    if np.any(live & ((sign == 0) | ~is_matched)):
        raise Unlinked


def _representatives(slot: Array, slots: Slots) -> Array:
    """One slot in place of many, if they are all of one kind."""
    if slot.size <= 1 or np.ptp(slots.accepts[slot.min() : slot.max() + 1]):
        return slot
    return np.asarray(slot.min())


def _check_sums_to_one(form: Monomial, slots: Slots) -> None:
    try:
        total = monomial.sum_last(form, slots.generic_points)
    except Unsupported:
        total = None
    if total is None or total.live.any() or not np.allclose(total.offset, 1):
        raise Unlinked("in a vector that need not sum to 1")


def _close(values: Array, expected: Array | float) -> Array:
    return np.asarray(np.abs(values - expected) <= ROUNDING * np.abs(expected))
