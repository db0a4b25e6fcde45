"""The posterior of affine functions of the Gaussian variables, with their precisions integrated."""

from dataclasses import dataclass

import numpy as np

from conjmc import sparse
from conjmc.arrays import Array, Shape, Sparse, compact
from conjmc.families.gamma import Gamma
from conjmc.families.vectors import MultivariateT
from conjmc.families.wishart import Wishart
from conjmc.forms.affine import Affine
from conjmc.gaussian.block import MixedScales, fold
from conjmc.gaussian.rows import Noise
from conjmc.planning.closed_form import ClosedForm


@dataclass(frozen=True)
class _Spread:
    """Covariances (n, D, D) at unit precision, with each entry's slot; -1 where there is none."""

    covariance: Array
    slot: Array

    def plus(self, other: "_Spread") -> "_Spread":
        if np.any((self.slot != other.slot) & (self.slot >= 0) & (other.slot >= 0)):
            raise MixedScales
        return _Spread(self.covariance + other.covariance, np.maximum(self.slot, other.slot))


def distribution(
    closed_form: ClosedForm, form: Affine, shape: Shape, vector: bool, noise: Noise | None
) -> MultivariateT:
    """The distribution of `form` plus noise: by its last axis if `vector`, else by element.

    Raises `MixedScales` if that is a mixture with no closed form.
    """
    batch, width = (shape[:-1], shape[-1]) if vector else (shape, 1)
    pick = np.broadcast_to(form.pick, shape).reshape(-1, width)
    _, first, back = np.unique(pick[:, 0], return_index=True, return_inverse=True)
    if not np.array_equal(pick[first][back], pick):
        first = back = np.arange(len(pick))
    matrix = form.matrix[pick[first].ravel()]

    mean = np.broadcast_to(form.offset, shape).reshape(-1, width)
    spread = _Spread(np.zeros((len(pick), width, width)), np.full(pick.shape, -1))
    for group in closed_form.groups:
        if form.names.isdisjoint(group.forms):
            continue
        block, rows = group.block, group.local(matrix)
        mean = mean + (rows @ block.mean.ravel()).reshape(-1, width)[back]
        depth = block.columns.shape[1]
        slot = _row_slots(rows, (block.slot[:, None] + _diagonal(depth)).ravel()).reshape(-1, width)
        if not block.wishart:
            covariance = block.covariance(rows, width)
        elif width == depth:
            vectors = fold(rows, np.arange(rows.shape[1]).reshape(-1, depth))
            covariance = block.covariance(vectors) * np.eye(width)
        elif width == 1:
            merged = np.arange(rows.shape[1])[:, None] // depth
            covariance = block.covariance(
                rows @ sparse.from_rows(np.ones(merged.shape), merged, len(block.mean))
            )
        else:
            raise MixedScales
        spread = spread.plus(_Spread(covariance[back], slot[back]))
    if noise is not None:
        root = np.linalg.inv(noise.whitener)
        covariance = (root @ root.mT)[compact(noise.which)] / noise.weight[:, None, None] ** 2
        spread = spread.plus(_Spread(covariance, noise.slot + noise.wishart * _diagonal(width)))

    df, scale = _integrated(closed_form, np.maximum(spread.slot, 0), spread.covariance)
    return MultivariateT(
        mean.reshape(*batch, width), scale.reshape(*batch, width, width), df.reshape(batch)
    )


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
    slots, width = closed_form.slots, slot.shape[1]
    degrees, scatters = {}, {}
    for name in slots.owners(slot):
        family = closed_form.families[name]
        if isinstance(family, Wishart):
            degrees[name] = (family.nu - family.width + 1)[..., None, None]
            scatters[name] = family.scatter
        elif isinstance(family, Gamma):
            degrees[name], scatters[name] = 2 * family.alpha, 2 * family.beta
    first = slot[:, 0]
    df = slots.look_up(first, degrees)
    whole = (slots.width[first] == width) & (width > 1)
    if np.any(slot != first[:, None] + whole[:, None] * _diagonal(width)):
        raise MixedScales
    entries = first[:, None, None] + whole[:, None, None] * np.arange(width**2).reshape(
        width, width
    )
    covariance = np.where(whole[:, None, None], covariance[:, :1, :1], covariance)
    scale = covariance * slots.look_up(entries, scatters) / df[:, None, None]
    return np.where(first == 0, np.inf, df), scale
