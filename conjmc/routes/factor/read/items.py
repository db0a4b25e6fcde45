"""Gathers the columns that are not Normal into items, and those into families of likelihoods."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from conjmc.forms.base import Unsupported
from conjmc.forms.expression import Expression
from conjmc.graph.density.transforms import is_bounded
from conjmc.likelihoods.base import ItemFamily
from conjmc.likelihoods.elementwise import Elementwise
from conjmc.likelihoods.softmax import Items, Softmax
from conjmc.likelihoods.table import TableLikelihood
from conjmc.numerics.arrays import Array, flatten
from conjmc.routes.factor.kernels.auxiliary import Auxiliary
from conjmc.routes.factor.kernels.items import ItemColumns
from conjmc.routes.factor.kernels.table import Table
from conjmc.routes.factor.read.layout import Layout
from conjmc.routes.factor.read.reading import Reading


def gather_items(reading: Reading, layout: Layout, side: int, table: Table) -> ItemColumns | None:
    """None if all the data is Normal."""
    rows, columns = layout.places[side], layout.places[1 - side]
    by_formula = defaultdict[Expression, list[int]](list)
    for view, curve in reading.curves.items():
        by_formula[curve.logp].append(view)
    levels = [view for question in reading.questions for view in question.views]
    if not (families := [views for views in (levels, *by_formula.values()) if views]):
        return None
    normal = sorted(set(range(len(columns))).difference(*families))
    own = [_distinct([columns[view] for view in views]) for views in (*families, normal)]
    if sum(map(len, own)) != len(table.values.T):
        raise Unsupported("a column with two kinds of likelihood")

    chosen, (places, follows) = np.sort(np.concatenate(own[:-1])), _ordered_slots(reading)
    renumbered = [np.searchsorted(chosen, x) for x in columns]
    number = np.zeros(reading.first_normal, dtype=int)
    number[places] = 1 + np.arange(len(places))
    found: list[ItemFamily] = []
    if levels:
        found.append(_softmax(reading, rows, renumbered, table.weighted.T[chosen], len(own[0])))
    for views in by_formula.values():
        shape = len(chosen), len(table.values)
        found.append(_elementwise(reading, views, (rows, renumbered), number, shape))
    likelihood = TableLikelihood(found, len(table.values))
    located = _located(reading, likelihood, number, follows)
    return ItemColumns(chosen, likelihood, Auxiliary(places, follows, located))


def _distinct(arrays: Sequence[Array]) -> Array:
    return np.unique(np.concatenate([np.empty(0, dtype=int), *map(np.ravel, arrays)]))


def _softmax(
    reading: Reading, rows: Sequence[Array], columns: Sequence[Array], counted: Array, width: int
) -> Softmax:
    """`counted` (columns, n) has the counts of the levels that have logits, which are `width`."""
    references, found = np.zeros(counted.shape), set[tuple[int, ...]]()
    for question in reading.questions:
        first, shape = question.views[0], reading.views[question.views[0]].values.shape
        if any(np.any(rows[view] != rows[first]) for view in question.views):
            raise Unsupported("levels of one answer that have different scores")
        levels = np.stack(np.broadcast_arrays(*(columns[view] for view in question.views)), axis=-1)
        implicit = () if question.reference is None else (-1,)
        found |= {
            implicit + tuple(item)
            for item in np.unique(levels.reshape(-1, levels.shape[-1]), axis=0).tolist()
        }
        if question.reference is not None:
            cells = tuple(np.broadcast_to(x[first], shape) for x in (columns, rows))
            np.add.at(references, cells, question.reference)
    if sum(column >= 0 for item in found for column in item) != width:
        raise Unsupported("loadings that several softmaxes share")
    if any(len(item) == 1 for item in found):
        raise Unsupported("a variable with a single level")

    items = []
    for size in sorted({len(item) for item in found}):
        item_columns = np.array(sorted(item for item in found if len(item) == size)).T
        counts = counted[item_columns]
        counts[0] = np.where(item_columns[0, :, None] < 0, references[item_columns[1]], counts[0])
        items.append(Items(item_columns, np.ascontiguousarray(counts[1:]), counts.sum(0)))
    return Softmax(items, len(counted))


def _elementwise(
    reading: Reading,
    views: Sequence[int],
    places: tuple[Sequence[Array], Sequence[Array]],
    number: Array,
    shape: tuple[int, int],
) -> Elementwise:
    """The views' cells as tables (items, n). `number` has each slot's auxiliary parameter."""

    def cells(arrays: Sequence[Array]) -> Array:
        pairs = zip(arrays, views, strict=True)
        return np.concatenate([flatten(x, reading.views[view].values.shape) for x, view in pairs])

    def tabled(arrays: Sequence[Array]) -> Array:
        values = cells(arrays)
        if np.array_equal(values, values[first][item]):
            return values[first, None]
        table = values[first, None].repeat(shape[1], axis=1)
        table[item, row] = values
        return table

    row, column = (cells([x[view] for view in views]) for x in places)
    columns, first, item = np.unique(column, return_index=True, return_inverse=True)
    seen = np.zeros((len(columns), shape[1]), dtype=bool)
    seen[item, row] = True
    if seen.sum() < len(row):
        raise Unsupported("several counts or ratings in one cell")
    curves = [reading.curves[view] for view in views]
    slots = [number[tabled(x)] for x in zip(*(curve.slots for curve in curves), strict=True)]
    constants = [tabled(x) for x in zip(*(curve.constants for curve in curves), strict=True)]
    limits = min(x.limits[0] for x in curves), max(x.limits[1] for x in curves)
    return Elementwise(curves[0].logp, slots, constants, seen, columns, shape[0], limits)


def _ordered_slots(reading: Reading) -> tuple[Array, Array]:
    """The auxiliary parameters' slots, and whether each is a cutpoint above the one before it.

    The likelihood of a rating orders all of its cutpoints, so a transform that does adds nothing.
    """
    used = _distinct([x for curve in reading.curves.values() for x in curve.slots])
    sets = sorted({tuple(row) for x in reading.cutpoints for row in x.slots.tolist()})
    sets = [members for members in sets if np.isin(members, used).any()]
    in_sets = [slot for members in sets for slot in members]
    if len(set(in_sets)) < len(in_sets):
        raise Unsupported("sets of cutpoints that overlap")
    for variable in (v for v in reading.scales if v.obstacle):
        start, shape = reading.spans[variable.name]
        vectors = (start + np.arange(np.prod(shape))).reshape(-1, *shape[-1:]).tolist()
        if variable.name in reading.recentred or not shape or {*map(tuple, vectors)} - {*sets}:
            raise Unsupported(f"`{variable.name}`, which {variable.obstacle}")
    for variable in (v for v in reading.scales if is_bounded(v.symbol)):
        if reading.find(variable.name, np.array(in_sets, dtype=int))[0].any():  # they barely mix
            raise Unsupported(f"the bounds on the cutpoints `{variable.name}`")
    sets += [(slot,) for slot in np.setdiff1d(used, [0, *in_sets]).tolist()]
    places = np.array([slot for members in sets for slot in members], dtype=int)
    return places, np.array([i > 0 for members in sets for i in range(len(members))], dtype=bool)


def _located(reading: Reading, likelihood: TableLikelihood, number: Array, follows: Array) -> Array:
    """For each auxiliary parameter, the column whose predictor it shifts with, or -1."""
    sets, located = np.cumsum(~follows) - 1, np.full(len(follows), -1)
    cutpoints, additive = (
        set(sets[np.setdiff1d(number[_distinct(slots)], 0) - 1].tolist())
        for slots in (
            [x.slots for x in reading.cutpoints],
            [x.slots for x in reading.cutpoints if x.are_additive],
        )
    )
    users, used = defaultdict[int, set[int]](set), defaultdict[int, set[int]](set)
    for item, parameter in likelihood.links:
        if (members := int(sets[parameter - 1])) in cutpoints:
            users[members].add(item)
            used[item].add(members)
    for item, own in used.items():
        if own <= additive and all(users[members] == {item} for members in own):
            located[np.isin(sets, list(own))] = np.argmax(likelihood.item_of == item)
    return located
