"""Turns a Gaussian density into rows for its unknowns, and messages to its precision."""

import dataclasses
import math

import numpy as np
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.linalg import MatrixInverse

from conjmc.eliminate.parsed import ParsedVariable
from conjmc.eliminate.slots import Slots
from conjmc.eliminate.unknowns import Unknowns
from conjmc.forms import algebra, matrices
from conjmc.forms.affine import Affine
from conjmc.forms.algebra import Value, shape_of
from conjmc.forms.base import Form, Opaque, Unsupported
from conjmc.forms.monomial import Entry, Monomial
from conjmc.gaussian.rows import Noise, Rows, pool
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import Variable
from conjmc.graph.read.givens import Deferred
from conjmc.graph.walk import Symbol
from conjmc.numerics import dense, sparse
from conjmc.numerics.arrays import Array, Shape, compact, distinct, flat_indices, flatten

_MAX_COMPRESSED = 64


def absorb(parsed: ParsedVariable, value: Value, slots: Slots, unknowns: Unknowns) -> None:
    """`value` is the data, or the variable's own form."""
    mean, target, noise, shape = residuals(parsed, value, slots)
    if not mean.names:
        slots.add_residuals(noise.whiten(target))
        return
    pick = np.broadcast_to(mean.pick, shape).reshape(noise.slot.shape)
    rows, within = pool(mean.matrix, pick, target, noise)
    if not (np.isfinite(rows.matrix.data).all() and np.isfinite(rows.target).all()):
        raise ValueError("invalid `mu`: it is not finite")
    for scatter in within:
        slots.add_residuals(scatter)
    if names := unknowns.among(mean.names):
        unknowns.add(names, rows)
    elif noise.wishart:
        raise parsed.refuse("cov", "while its mean depends on other variables")
    else:
        _add_given_rows(rows, slots)


def residuals(
    parsed: ParsedVariable, value: Value, slots: Slots
) -> tuple[Affine, Array, Noise, Shape]:
    """Add the normaliser. Returns a mean, the target of its unknowns, the noise and the shape."""
    variable, mean = parsed.variable, parsed.mean()
    for name, parameter in parsed.parameters.items():
        if isinstance(parameter, Opaque):  # even its shape may be unknown
            raise parsed.refuse(name)
    batch = parsed.batch_shape() + (1,) * variable.support_ndim
    shape = np.broadcast_shapes(shape_of(value), mean.shape, batch)
    cov = parsed.parameters.get("cov")
    if isinstance(cov, Deferred):
        noise = Noise.unit(math.prod(shape))
    else:
        noise = _noise(parsed, shape, slots)
    if variable.kind == "LogNormal":
        value = np.log(value)
        slots.add_constant(-value, shape)
    counts = parsed.constants.get("count", 1.0)
    # Under a covariance that the remainder decides, the noise is of single elements.
    each = np.repeat(counts, len(noise.slot) // np.size(counts)) if np.size(counts) > 1 else counts
    _add_normalizer(noise, np.ravel(_rank_per_element(variable, shape) * each), slots)
    try:
        if isinstance(value, Form) or isinstance(cov, Deferred):
            mean, value = algebra.add(mean, algebra.negative(value)), 0.0
        if isinstance(cov, Deferred):
            mean = _whitened(mean, cov, shape, counts, slots)
    except Unsupported as error:
        raise parsed.refuse("mu", f"through {error}") from None

    offset = compact(mean.offset)
    target = value - offset if offset.any() else value
    target = np.broadcast_to(target, shape).reshape(noise.slot.shape)
    return mean, target, noise, shape


def precision_of(variable: Variable) -> Symbol | None:
    """The `tau` of an MvNormal that was given one, whose `cov` PyMC writes as its inverse."""
    node = variable.parameters["cov"].owner if variable.kind == "MvNormal" else None
    while node and isinstance(node.op, DimShuffle) and node.op.is_left_expand_dims:
        node = node.inputs[0].owner
    return node.inputs[0] if node and type(core_op(node.op)) is MatrixInverse else None


def _noise(parsed: ParsedVariable, shape: Shape, slots: Slots) -> Noise:
    """A `tau` is factored as it stands, as by PyMC's sampler: its inverse has lost digits."""
    cov, symbol = parsed.parameters.get("cov"), precision_of(parsed.variable)
    is_scaled = isinstance(cov, Monomial) and cov.part is Entry.SCALAR
    if symbol is None or not is_scaled or shape[-1] == 1:
        return parsed.noise(shape, slots)
    [tau] = parsed.read([symbol])
    with parsed.reading("cov"):
        rows = matrices.scaled_blocks(algebra.as_monomial(tau))
        # The lower triangular W with `W.T @ W == tau`.
        whitener = dense.checked_cholesky(rows.constant[..., ::-1, ::-1])[..., ::-1, ::-1].mT
    assert isinstance(cov, Monomial)
    identity = np.eye(whitener.shape[-1])
    scales = cov.like_product(identity, rows.slot[..., None], -rows.power[..., None], cov.shape)
    scaled = dataclasses.replace(parsed, parameters={**parsed.parameters, "cov": scales})
    which = flatten(flat_indices(whitener.shape[:-2]), shape[:-1])
    whitener = whitener.reshape(-1, *identity.shape)
    return dataclasses.replace(scaled.noise(shape, slots), whitener=whitener, which=which)


def _whitened(
    residual: Affine, cov: Deferred, shape: Shape, counts: Array | float, slots: Slots
) -> Affine:
    """Multiply by the inverse Cholesky factor of a covariance that the remainder decides."""
    width = shape[-1]
    inverse = cov.givens.cut(
        cov, lambda x: dense.solve_triangular(dense.checked_cholesky_or_nan(x), np.eye(width))
    )
    diagonal = np.diagonal(inverse.key, axis1=-2, axis2=-1)
    slots.given.require_positive(diagonal)
    slots.given.add_log(diagonal, np.expand_dims(counts, -1), shape)
    lower, residual = algebra.multiply(inverse, np.tri(width)), algebra.broadcast(residual, shape)
    return algebra.as_affine(algebra.matvec(lower, residual, slots.generic_points))


def _add_given_rows(rows: Rows, slots: Slots) -> None:
    """Rows whose mean is a function of the remainder alone."""
    noise, tape = rows.noise, slots.columns.tape
    by_key = sparse.with_columns(rows.matrix, slots.columns.key[rows.matrix.indices], tape.count)
    target = sparse.from_rows(rows.target.reshape(-1, 1), 0, tape.count)
    white = noise.whitening_matrix() @ (by_key - target)
    slot, key = noise.slot.ravel(), np.repeat(noise.key, noise.slot.shape[1])
    [used], _ = distinct(white.indices)
    if len(used) < min(_MAX_COMPRESSED, len(slot)) and len(distinct(slot, key)[0][0]) == 1:
        root = np.linalg.qr(white[:, used].toarray(), mode="r")
        white = sparse.from_rows(root, used, tape.count)
        slot, key = slot[: len(root)], key[: len(root)]
    (slot, key), groups = distinct(slot, key)
    squares = tape.sums_of_squares(white, np.broadcast_to(groups, white.shape[:1]))
    slots.add(slot, slot.shape, decay=0.5, key=tape.product(squares, key))


def _rank_per_element(variable: Variable, shape: Shape) -> float:
    if variable.kind != "ZeroSumNormal":
        return 1.0
    return math.prod(1 - 1 / length for length in shape[len(shape) - variable.support_ndim :])


def _add_normalizer(noise: Noise, rank: Array, slots: Slots) -> None:
    count, width = noise.slot.shape
    log_dets = np.log(np.diagonal(noise.whitener, axis1=1, axis2=2)).sum(-1)
    slots.add_constant(rank * log_dets[compact(noise.which)], (count,))
    slots.add_constant(rank * width * np.log(compact(noise.weight)), (count,))
    slots.add_constant(rank * width * np.log(2 * np.pi) / -2, (count,))
    slot = noise.slot[:, :1] if noise.wishart else noise.slot
    slots.add(slot, slot.shape, log=rank[:, None] / 2)
    slots.given.add_log(noise.key, rank * width / 2, (count,))
