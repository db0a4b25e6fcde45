"""Turns observations that are not Gaussian into messages to their conjugate parents."""

import math

import numpy as np
import scipy

from conjmc.eliminate.links import Link
from conjmc.eliminate.parsed import ParsedVariable
from conjmc.eliminate.slots import Slots
from conjmc.families.likelihoods import Likelihood, Role
from conjmc.forms.algebra import shape_of
from conjmc.numerics.arrays import Array, Shape, by_rows


def absorb(parsed: ParsedVariable, likelihood: Likelihood, y: Array, slots: Slots) -> None:
    """Add the messages of the observations `y`."""
    shape, link, others = _linked(parsed, likelihood, y, slots)
    fields = (link.factor, link.slot, link.complement, link.key)
    # A vector's other parameters have no axis for its entries, so it is taken whole.
    least = len(slots.accepts) if not parsed.variable.support_ndim else math.prod(shape)
    for chunk_shape, values, *parts in by_rows(shape, y, *fields, *others.values(), least=least):
        known = dict(zip(others, parts[len(fields) :], strict=True))
        _absorb_rows(likelihood, chunk_shape, values, Link(*parts[: len(fields)]), known, slots)


def absorb_whole(parsed: ParsedVariable, likelihood: Likelihood, y: Array, slots: Slots) -> None:
    """The same in one piece, for slots that keep the rows apart."""
    shape, link, others = _linked(parsed, likelihood, y, slots)
    _absorb_rows(likelihood, shape, y, link, others, slots)


def _linked(
    parsed: ParsedVariable, likelihood: Likelihood, y: Array, slots: Slots
) -> tuple[Shape, Link, dict[str, Array]]:
    link, others = parsed.link(likelihood, slots)
    shape = np.broadcast_shapes(y.shape, parsed.batch_shape() + (1,) * parsed.variable.support_ndim)
    if likelihood.by_category:
        width = shape_of(parsed.parameters[likelihood.parameter])[-1]
        chosen = np.broadcast_to(y, shape)[..., None]
        tables = (
            np.broadcast_to(x, (*shape, width)) for x in (link.factor, link.slot, link.complement)
        )
        weight, slot, complement = (np.take_along_axis(x, chosen, -1)[..., 0] for x in tables)
        link = Link(weight, slot, complement, link.key)
    return shape, link, others


def _absorb_rows(
    likelihood: Likelihood,
    shape: Shape,
    y: Array,
    link: Link,
    others: dict[str, Array],
    slots: Slots,
) -> None:
    term = likelihood.term(np.asarray(y, dtype=float), **others)
    slots.add_constant(term.constant, shape)

    if likelihood.role is Role.POSITIVE:
        log = term.log / likelihood.exponent(**others)
        slots.add(link.slot, shape, log=log, decay=term.decay * link.factor, key=link.key)
        slots.given.add_log(link.key, log, shape)
    else:
        log, kept, lost = term.log, term.log, term.log_complement
        if link.complement.any():
            kept = np.where(link.complement, term.log_complement, term.log)
            lost = np.where(link.complement, term.log, term.log_complement)
        slots.add(link.slot, shape, log=kept, log_complement=lost)
        if not link.slot.all():
            fixed = np.where(link.slot == 0, link.factor, 0)
            slots.add_constant(scipy.special.xlog1py(term.log_complement, -fixed), shape)
    if np.any(link.factor != 1):
        slots.add_constant(scipy.special.xlogy(log, link.factor), shape)


def absorb_given_probability(
    parsed: ParsedVariable, likelihood: Likelihood, y: Array, slots: Slots
) -> None:
    """Reduce the data on a probability that is a function of the remainder alone."""
    parsed.require_constant(likelihood.parameter)
    form = parsed.parameters[likelihood.parameter]
    shape = np.broadcast_shapes(y.shape, parsed.batch_shape())
    term = likelihood.term(np.asarray(y, dtype=float), **parsed.constants)
    slots.add_constant(term.constant, shape)
    for weights, function in ((term.log, np.asarray), (term.log_complement, lambda p: 1 - p)):
        key = form.givens.cut(form, function).key
        slots.given.require_positive(key)
        slots.given.add_log(key, weights, shape)
