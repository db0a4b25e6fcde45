"""The posterior of affine functions of the Gaussian variables, with their precisions integrated."""

from dataclasses import dataclass

import numpy as np

from conjmc.eliminate.closed_form import ClosedForm
from conjmc.eliminate.groups import keyed_rows
from conjmc.families.gamma import Gamma
from conjmc.families.vectors import MultivariateT
from conjmc.families.wishart import Wishart
from conjmc.forms.affine import Affine
from conjmc.forms.tape import ONE, Columns
from conjmc.gaussian.block import Block, MixedScales, fold
from conjmc.gaussian.rows import Noise
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Shape, Sparse, compact


@dataclass(frozen=True)
class _Covariance:
    """Covariances (S, n, D, D) at unit precision, and each entry's slot, or -1 for none."""

    covariance: Array
    slot: Array

    def plus(self, other: "_Covariance") -> "_Covariance":
        if np.any((self.slot != other.slot) & (self.slot >= 0) & (other.slot >= 0)):
            raise MixedScales
        return _Covariance(self.covariance + other.covariance, np.maximum(self.slot, other.slot))


@dataclass(frozen=True)
class Mean:
    """A form broadcast to `shape`, and what its columns stand for. Its elements are taken
    singly, or if `vector` along the last axis."""

    form: Affine
    shape: Shape
    vector: bool
    columns: Columns
    givens: Array


def joint(closed_form: ClosedForm, form: Affine, vector: bool = False) -> MultivariateT:
    """The distribution of each element of a form, or if `vector` along its last axis."""
    mean = Mean(form, form.shape, vector, closed_form.slots.columns, closed_form.givens)
    return distribution(closed_form, mean, None)


def distribution(closed_form: ClosedForm, mean: Mean, noise: Noise | Array | None) -> MultivariateT:
    """The distribution of the mean plus noise, which may be a covariance matrix at each node.

    Raises `MixedScales` if that is a mixture with no closed form.
    """
    form, shape, count = mean.form, mean.shape, closed_form.givens.shape[1]
    batch, width = (shape[:-1], shape[-1]) if mean.vector else (shape, 1)
    pick = np.broadcast_to(form.pick, shape).reshape(-1, width)
    _, first, back = np.unique(pick[:, 0], return_index=True, return_inverse=True)
    if not np.array_equal(pick[first][back], pick):
        first = back = np.arange(len(pick))
    matrix = form.matrix[pick[first].ravel()]

    # The terms in no unknown come first, so each group then takes only its own.
    given = keyed_rows(matrix, mean.columns, np.empty(0, dtype=int))
    loc = given.times(np.ones((1, count)), mean.givens).T.reshape(count, len(first), width)
    matrix = matrix @ sparse.diagonal(1.0 * (mean.columns.unknown[: matrix.shape[1]] != ONE))
    total = _Covariance(np.zeros((1, len(first), width, width)), np.full((len(first), width), -1))
    for group in closed_form.groups:
        if not form.names.isdisjoint(group.forms):
            if keyed_rows(matrix, mean.columns, group.columns).key.any():
                raise MixedScales
            rows = group.local(matrix)
            loc = loc + (rows @ group.block.mean.ravel()).reshape(-1, width)
            total = total.plus(_fixed_covariance(group.block, rows, width))
    for varying, factors in closed_form.varying:
        if not form.names.isdisjoint(varying.forms):
            keyed = keyed_rows(matrix, mean.columns, varying.columns)
            shift, covariance = varying.block.moments(
                factors, closed_form.givens, keyed, mean.givens, width
            )
            loc, total = loc + shift, total.plus(_Covariance(covariance, np.zeros_like(total.slot)))
    loc = loc[:, back] + np.broadcast_to(form.offset, shape).reshape(-1, width)
    total = _Covariance(total.covariance[:, back], total.slot[back])

    if isinstance(noise, Noise):
        root = np.linalg.inv(noise.whitener)
        precision = noise.weight**2 * mean.givens[noise.key].T
        covariance = (root @ root.mT)[compact(noise.which)] / precision[..., None, None]
        total = total.plus(_Covariance(covariance, noise.slot + noise.wishart * _diagonal(width)))
    elif noise is not None:
        covariance = noise.reshape(count, -1, width, width)
        total = total.plus(_Covariance(covariance, np.zeros_like(total.slot)))
    df, scale = _integrated(closed_form, np.maximum(total.slot, 0), total.covariance)
    batch = closed_form.lead + batch
    return MultivariateT(
        loc.reshape(*batch, width), scale.reshape(*batch, width, width), df.reshape(batch)
    )


def _fixed_covariance(block: Block, rows: Sparse, width: int) -> _Covariance:
    depth = block.columns.shape[1]
    slot = _row_slots(rows, (block.slot[:, None] + _diagonal(depth)).ravel()).reshape(-1, width)
    if not block.wishart:
        covariance = block.covariance(rows, width)
    elif width == depth:
        vectors = fold(rows, np.arange(rows.shape[1]).reshape(-1, depth))
        covariance = block.covariance(vectors) * np.eye(width)
    elif width == 1:
        vectors = sparse.with_columns(rows, rows.indices // depth, len(block.mean))
        covariance = block.covariance(vectors)
    else:
        raise MixedScales
    return _Covariance(covariance[None], slot)


def _diagonal(width: int) -> Array:
    return np.arange(width) * (width + 1)


def _row_slots(rows: Sparse, column_slot: Array) -> Array:
    slot, (row, column) = np.full(rows.shape[0], -1), rows.nonzero()
    slot[row] = column_slot[column]
    if np.any(slot[row] != column_slot[column]):
        raise MixedScales
    return slot


def _integrated(closed_form: ClosedForm, slot: Array, covariance: Array) -> tuple[Array, Array]:
    """Degrees of freedom and shape matrices, once the precision at `slot` is integrated out."""
    slots, width, lead = closed_form.slots, slot.shape[1], closed_form.lead
    degrees, scatters = {}, {}
    for name in slots.owners(slot):
        family = closed_form.families[name]
        if isinstance(family, Wishart):
            degrees[name] = (family.nu - family.width + 1)[..., None, None]
            scatters[name] = family.scatter
        elif isinstance(family, Gamma):
            degrees[name], scatters[name] = 2 * family.alpha, 2 * family.beta
    first = slot[:, 0]
    df = slots.look_up(first, degrees, lead)
    whole = (slots.width[first] == width) & (width > 1)
    if np.any(slot != first[:, None] + whole[:, None] * _diagonal(width)):
        raise MixedScales
    entries = (first[:, None] + np.outer(whole, np.arange(width**2))).reshape(-1, width, width)
    covariance = np.where(whole[:, None, None], covariance[..., :1, :1], covariance)
    scale = covariance * slots.look_up(entries, scatters, lead) / df[..., None, None]
    return np.where(first == 0, np.inf, df), scale
