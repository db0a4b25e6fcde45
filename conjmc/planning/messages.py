"""Turns one variable's density into messages to its conjugate parents."""

import math

import numpy as np
import scipy

from conjmc.arrays import Array, Shape, compact, total
from conjmc.families.likelihoods import Likelihood, Role
from conjmc.forms import algebra
from conjmc.forms.algebra import Value, shape_of
from conjmc.forms.base import Form, Unsupported
from conjmc.gaussian.rows import Noise, Rows, pool
from conjmc.graph.model import Variable
from conjmc.planning.factor import Factor
from conjmc.planning.links import Link
from conjmc.planning.slots import Slots


def absorb(factor: Factor, likelihood: Likelihood, y: Array, slots: Slots) -> None:
    """Add the messages of observations that are not Gaussian."""
    link, others = factor.link(likelihood, slots)
    shape = np.broadcast_shapes(y.shape, factor.batch_shape() + (1,) * factor.variable.support_ndim)
    if likelihood.by_category:
        width = shape_of(factor.parameters[likelihood.parameter])[-1]
        chosen = np.broadcast_to(y, shape)[..., None]
        fields = (
            np.broadcast_to(x, (*shape, width)) for x in (link.factor, link.slot, link.complement)
        )
        link = Link(*(np.take_along_axis(x, chosen, -1)[..., 0] for x in fields))
    term = likelihood.term(np.asarray(y, dtype=float), **others)
    slots.add_constant(term.constant, shape)

    if likelihood.role is Role.POSITIVE:
        log = term.log / likelihood.exponent(**others)
        slots.add(link.slot, shape, log=log, decay=term.decay * link.factor)
    else:
        log, kept, lost = term.log, term.log, term.log_complement
        if link.complement.any():
            kept, lost = (
                np.where(link.complement, lost, kept),
                np.where(link.complement, kept, lost),
            )
        slots.add(link.slot, shape, log=kept, log_complement=lost)
        if not link.slot.all():
            fixed = np.where(link.slot == 0, link.factor, 0)
            slots.add_constant(scipy.special.xlog1py(term.log_complement, -fixed), shape)
    if np.any(link.factor != 1):
        slots.add_constant(scipy.special.xlogy(log, link.factor), shape)


def absorb_gaussian(
    factor: Factor, value: Value, slots: Slots
) -> tuple[frozenset[str], Rows | None]:
    """Add what a Gaussian density says of its precision; return its rows and their unknowns."""
    variable, mean = factor.variable, factor.mean()
    shape = np.broadcast_shapes(
        shape_of(value), mean.shape, factor.batch_shape() + (1,) * variable.support_ndim
    )
    noise = factor.noise(shape, slots)
    if variable.kind == "LogNormal":
        value = np.log(value)
        slots.add_constant(-value, shape)
    _add_normalizer(noise, _rank_per_element(variable, shape), slots)

    if isinstance(value, Form):
        try:
            mean, value = algebra.add(mean, algebra.negative(value)), 0.0
        except Unsupported as error:
            raise factor.refuse("mu", f"through {error}") from None
    target = np.broadcast_to(value - compact(mean.offset), shape).reshape(noise.slot.shape)
    if not mean.names:
        slots.add_residuals(noise.whiten(target))
        return mean.names, None
    pick = np.broadcast_to(mean.pick, shape).reshape(noise.slot.shape)
    rows, within = pool(mean.matrix, pick, target, noise)
    if not (np.isfinite(rows.matrix.data).all() and np.isfinite(rows.target).all()):
        raise ValueError("invalid `mu`: it is not finite")
    if within is not None:
        slots.add_residuals(within)
    return mean.names, rows


def _rank_per_element(variable: Variable, shape: Shape) -> float:
    if variable.kind != "ZeroSumNormal":
        return 1.0
    return math.prod(1 - 1 / length for length in shape[len(shape) - variable.support_ndim :])


def _add_normalizer(noise: Noise, rank: float, slots: Slots) -> None:
    count, width = noise.slot.shape
    log_dets = np.log(np.diagonal(noise.whitener, axis1=1, axis2=2)).sum(-1)
    constant = total(log_dets[compact(noise.which)], (count,)) + rank * width * (
        total(np.log(compact(noise.weight)), (count,)) - count * np.log(2 * np.pi) / 2
    )
    slot = noise.slot[:, :1] if noise.wishart else noise.slot
    slots.add(slot, slot.shape, log=rank / 2)
    slots.add_constant(constant)
