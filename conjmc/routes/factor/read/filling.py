"""Fills the sampler's arrays from a layout, checking that every cell agrees with them."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conjmc import limits
from conjmc.forms.base import Unsupported
from conjmc.numerics.arrays import Array, compact, flatten
from conjmc.routes.factor.kernels.grouping import first_in_column, first_seen
from conjmc.routes.factor.kernels.model import FactorModel, Precisions
from conjmc.routes.factor.kernels.sparse import SparseTable
from conjmc.routes.factor.kernels.table import Table
from conjmc.routes.factor.read.layout import Layout, Product
from conjmc.routes.factor.read.loadings import find_diagonal, find_shared, split_scales
from conjmc.routes.factor.read.reading import Reading, Sd


@dataclass(frozen=True)
class Places:
    """Where the sampler's unknowns are among the model's slots; slot 0 where they are not there.

    A loading is `multiplier` times its element, a score is `score_multiplier` times its own, and
    tau[i] is `x[i] ** exponents[i]`.
    """

    scores: Array
    loadings: Array
    multiplier: Sd
    score_multiplier: Sd
    exponents: Array


def build(reading: Reading, layout: Layout, side: int) -> tuple[FactorModel, Places]:
    """`side` is the one that serves as the scores."""
    rows, columns = layout.places[side], layout.places[1 - side]
    count, width = layout.counts[side], layout.counts[1 - side]
    cells = sum(view.values.size for view in reading.views)
    if min(count, width) < 2:
        raise Unsupported("a table with one row or column")
    most = max(limits.MAX_CELLS_PER_OBSERVATION * cells, limits.MAX_SPARSE_TABLE_CELLS)
    if not reading.is_normal and count * width > most:
        raise Unsupported(
            f"a table of {count * width:,} cells: the limit is {most:,} for {cells:,} observations"
        )
    components = _with_offsets_joined(layout, side)
    is_latent = np.bincount(components, [term.sides[side] is not None for term in layout.terms]) > 0
    number, latent = np.argsort(np.argsort(~is_latent, kind="stable")), int(is_latent.sum())

    scores, fixed = _Entries(count, latent, np.int32), _Entries(count, len(number) - latent, float)
    loadings = [_Entries(width, len(number), dtype) for dtype in (np.int32, float) * 3]
    present: list[Any] = [0] * len(reading.views)
    for term, k in zip(layout.terms, number[components], strict=True):
        row, column, score = rows[term.view], columns[term.view], term.sides[side]
        fields, known = _split(term, side, column)
        live = fields[1] != 0
        present[term.view] = present[term.view] + live
        for entries, values in zip(loadings, fields, strict=True):
            entries.set(column, k, values, live)
        if score is not None and np.all(known == 1):
            scores.set(row, k, score.slot, live)
        elif k >= latent:
            fixed.set(row, k - latent, known, live)
        else:
            raise Unsupported("scores that are weighted or fixed in some rows")
    slots, *entered = (entries.values for entries in loadings)
    multiplier, score_multiplier = split_scales(slots, entered, latent)
    in_use = np.count_nonzero(multiplier.factor, axis=1)
    if any(np.any(n != in_use[column]) for n, column in zip(present, columns, strict=True)):
        raise Unsupported("a column whose cells have different terms")

    noise = [_Entries(width, 1, dtype) for dtype in (float, np.int32, float)]
    for view, column in zip(reading.views, columns, strict=True):
        for entries, values in zip(noise, view.noise, strict=True):
            entries.set(column, 0, values, True)
    is_shared = find_shared(slots, multiplier, latent)
    free = (slots > 0) & ~is_shared
    normal = free | first_in_column(is_shared)
    centre, loading_prior = _loading_prior(reading, slots, multiplier, normal)
    noise_sd = Sd(*(entries.values[:, 0] for entries in noise))
    sds = loading_prior, _score_prior(reading, scores.values, score_multiplier), noise_sd
    exponents = _exponents(reading.first_normal, sds)
    of_loadings, of_scores, of_noise = (Precisions(sd.factor**-2.0, sd.slot) for sd in sds)
    table = _table(reading, layout, side, fixed.values)
    model = FactorModel(table, free, centre, of_loadings, of_scores, of_noise, len(exponents))
    diagonal = find_diagonal(model, slots, multiplier, exponents)
    model = replace(model, shared=is_shared * multiplier.factor, diagonal=diagonal)
    return model, Places(scores.values, slots, multiplier, score_multiplier, exponents)


def _with_offsets_joined(layout: Layout, side: int) -> Array:
    """The offsets of different views all multiply the same known score, which is 1."""
    components, by_view = layout.components.copy(), dict[int, list[int]]()
    plain = np.array([term.sides[side] is None and not term.others for term in layout.terms])
    for component in np.setdiff1d(components, components[~plain]):
        mask = layout.components == component
        earlier = by_view.setdefault(layout.terms[int(np.argmax(mask))].view, [])
        earlier.append(component)
        components[mask] = -len(earlier)
    return np.unique(components, return_inverse=True)[1]


class _Entries:
    """A matrix whose entries may be set many times, but only ever to the same value."""

    def __init__(self, rows: int, columns: int, dtype: Any) -> None:
        self.values = np.zeros((rows, columns), dtype=dtype, order="F")
        self._is_set = np.zeros((rows, columns), dtype=bool, order="F")

    def set(self, rows: Array, column: int, values: Array, where: Any) -> None:
        rows, values = np.broadcast_arrays(rows, compact(values))
        where = np.reshape(where, (1,) * (rows.ndim - np.ndim(where)) + np.shape(where))
        where = where.any(tuple(axis for axis, n in enumerate(rows.shape) if n == 1), keepdims=True)
        if not where.all():
            rows, values = (x[np.broadcast_to(where, x.shape)] for x in (rows, values))
        stored, is_set = self.values[:, column], self._is_set[:, column]
        stored[rows] = np.where(is_set[rows], stored[rows], values)
        is_set[rows] = True
        if not np.array_equal(stored[rows], values):
            raise Unsupported("a loading, score or noise that changes within a column or row")


def _split(term: Product, side: int, column: Array) -> tuple[tuple[Array, ...], Array]:
    """The loading's slot and factor, with the slot and power of each of two scales; and the
    constant that goes with the row instead."""
    score, loading, zero = term.sides[side], term.sides[1 - side], np.zeros((), dtype=int)
    factor, known, scales = np.ones(()), np.ones(()), list[Array]()
    for operand in filter(None, (score, loading)):
        factor = factor * operand.coefficient
    for other in term.others:
        constant, slot, exponent = other.as_product()
        if slot.any():
            if len(scales) > 2:
                raise Unsupported("a product of three scales")
            scales += [slot, exponent]
        if score is None and not slot.any() and not _is_by_column(constant, column):
            known = known * constant
        else:
            factor = factor * constant
    return (zero if loading is None else loading.slot, factor, *(scales + [zero] * 4)[:4]), known


def _is_by_column(values: Array, column: Array) -> bool:
    if any(n > 1 and column.shape[axis] == 1 for axis, n in enumerate(values.shape, -values.ndim)):
        return False
    try:
        _Entries(column.max() + 1, 1, float).set(column, 0, values, True)
    except Unsupported:
        return False
    return True


def _loading_prior(
    reading: Reading, slots: Array, multiplier: Sd, normal: Array
) -> tuple[Array, Sd]:
    """Of the loadings as they enter the mean, with any multiplier taken into the prior."""
    scaled = (multiplier.slot > 0) & normal
    mean, sd = reading.prior_of(slots)
    if np.any(scaled & ((mean != 0) | (sd.slot > 0) | np.isinf(sd.factor))):
        raise Unsupported("a scale on loadings that have their own scale or mean")
    factor = np.where(normal, np.abs(multiplier.factor) * sd.factor, np.inf)
    slot = np.where(scaled, multiplier.slot, sd.slot * normal)
    power = np.where(scaled, multiplier.power, sd.power)
    return multiplier.factor * np.where(slots > 0, mean, 1), Sd(factor, slot, power)


def _score_prior(reading: Reading, slots: Array, multiplier: Sd) -> Sd:
    if not slots.any(0).all():
        raise Unsupported("a component that is multiplied by zero")
    if np.bincount(slots.ravel(order="K"))[1:].max() > 1:
        raise Unsupported("a score that several rows share")
    fields = []
    for column in slots.T:
        mean, sd = reading.prior_of(column[column > 0])
        if mean.any() or any(np.any(x != x[0]) for x in sd) or np.isinf(sd.factor[0]):
            raise Unsupported("scores whose prior differs between rows, or is not about zero")
        fields.append([x[0] for x in sd])
    sd = Sd(*map(np.array, zip(*fields, strict=True)))
    if np.any((scaled := multiplier.slot > 0) & (sd.slot > 0)):
        raise Unsupported("a scale on scores that have their own")
    return Sd(sd.factor, sd.slot + multiplier.slot, np.where(scaled, multiplier.power, sd.power))


def _exponents(count: int, sds: tuple[Sd, ...]) -> Array:
    exponents = _Entries(count, 1, float)
    for sd in sds:
        exponents.set(sd.slot, 0, -2 * sd.power, sd.slot > 0)
    return np.where(exponents.values[:, 0] == 0, 1, exponents.values[:, 0])


def _table(reading: Reading, layout: Layout, side: int, fixed: Array) -> Table:
    rows, columns = layout.places[side], layout.places[1 - side]
    count, width, parts = len(fixed), layout.counts[1 - side], []
    levels = {view for question in reading.questions for view in question.views}
    for index, (view, constants) in enumerate(zip(reading.views, layout.constants, strict=True)):
        values = view.values
        for term in constants:
            if index in levels or any(other.names for other in term.others):
                raise Unsupported("a scale in the mean, or a constant in the logits")
            offsets = (compact(other.offset) for other in term.others)
            values = values - functools.reduce(np.multiply, offsets)
        parts.append(values)
    if (whole := _side_by_side(parts, rows, columns, count, width)) is not None:
        return Table(whole, fixed, np.zeros(count, dtype=int), np.ones((1, width)), np.zeros(width))

    views = zip(rows, columns, parts, strict=True)
    cell = np.concatenate([flatten(r.astype(np.int64) * width + c, x.shape) for r, c, x in views])
    flat = np.concatenate([x.ravel() for x in parts])
    most = max(limits.DENSE_CELLS_PER_OBSERVATION * len(cell), limits.MAX_SPARSE_TABLE_CELLS)
    if count * width > most and reading.is_normal:
        return SparseTable.of(cell, flat, fixed, width)
    counts: Array = np.bincount(cell, minlength=count * width)
    means = np.bincount(cell, flat, count * width) / np.maximum(counts, 1)
    scatter = np.bincount(cell % width, (flat - means[cell]) ** 2, width)
    counts = counts.reshape(count, width).astype(np.min_scalar_type(counts.max()))
    # Patterns are numbered as they first appear, so that rows that all differ need no look-up.
    first, pattern = first_seen(counts.view(f"V{counts[0].nbytes}")[:, 0], axis=None)
    return Table(means.reshape(count, width), fixed, pattern, counts[first].astype(float), scatter)


def _side_by_side(
    parts: list[Array], rows: list[Array], columns: list[Array], count: int, width: int
) -> Array | None:
    """The views as one table, if each is a whole block of columns. One view is not copied."""
    blocks = []
    for values, row, column in zip(parts, rows, columns, strict=True):
        if row.size != count or column.size * count != values.size or count not in row.shape:
            return None
        axis = row.shape.index(count)
        if not np.array_equal(row.ravel(), np.arange(count)) or column.shape[axis] > 1:
            return None
        blocks.append(np.moveaxis(values, axis, 0).reshape(count, -1))
    order = np.concatenate([column.ravel() for column in columns])
    if not np.array_equal(np.sort(order), np.arange(width)):
        return None
    table = blocks[0] if len(blocks) == 1 else np.hstack(blocks)
    return table if np.array_equal(order, np.arange(width)) else table[:, np.argsort(order)]
