"""One observed variable's old rows, laid out as a model with more labels reads them.

A batch's arrays seldom have dims, so each layout that their lengths allow is tried. One is taken
only if the new likelihood of the moved rows is the old one, on the kept rows and on made-up rows
that name every label.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pytensor.graph.traversal import ancestors

from conjmc.graph.rows.inputs import Input, integer_uses
from conjmc.numerics.arrays import Array
from conjmc.updating import signature
from conjmc.updating.label_map import LabelMap, Places, holds, refusal
from conjmc.updating.statistics import Rows
from conjmc.updating.template import Template, filled, resized

type _Trial = tuple[Rows, list[Array]]  # old rows, and `signature.likelihood` of them

_MOST_LAYOUTS = 1000
_FEW_ROWS, _MOST_COMBINATIONS = 16, 2**12


@dataclass(frozen=True)
class Pair:
    """An observed variable in both models. `new_point` agrees with the old template's point."""

    old: Template
    new: Template
    label_map: LabelMap
    new_point: Mapping[str, Array]


@dataclass(frozen=True)
class _Move:
    """Of one input: the places along each axis but the rows', and of its values if an index."""

    axes: Sequence[Places | None]
    levels: Places | None


@dataclass(frozen=True)
class RowMove:
    """Lays old rows out anew. `core` has the places of the categories, or within a vector."""

    template: Template
    moves: Sequence[_Move]
    core: Places

    def __call__(self, rows: Rows) -> Rows:
        return _moved(self.template, self.moves, rows)

    def reordered_axes(self) -> Iterator[tuple[str, int]]:
        """Each axis of a named input whose old elements do not stay where they were."""
        for input_, move in zip(self.template.inputs, self.moves, strict=True):
            for axis, places in enumerate(move.axes):
                if places is not None and np.any(places != np.arange(len(places))):
                    yield from ((key, axis) for key in input_.keys)


def proved(pair: Pair, kept: Sequence[Rows]) -> RowMove:
    """The move under which the two likelihoods are one, or a `ValueError` with the cause."""
    old, new = pair.old, pair.new
    _check_inputs(old, new)
    options = [_moves(pair.label_map, *both) for both in zip(old.inputs, new.inputs, strict=True)]
    _check_growth(pair)
    probes = [*_probes(old), *(tuple(map(filled, rows)) for rows in kept)]
    trials = [(rows, signature.likelihood(old, rows, old.point)) for rows in probes]
    count = len(trials[0][1]) - (old.variable.distribution is None)
    trials = [(rows, values) for rows, values in trials if not any(map(_failed, values[:count]))]
    unclear = refusal(
        f"it is unclear which labels the rows of `{old.name}` follow. Keep the old labels first, "
        "in their order."
    )
    if math.prod(map(len, options)) > _MOST_LAYOUTS:
        raise unclear
    found = (
        RowMove(new, moves, core)
        for moves in itertools.product(*options)
        if (core := _core_if_same(pair, moves, trials)) is not None
    )
    if not (trials and _same_tables(pair)) or (move := next(found, None)) is None:
        raise refusal(
            f"the likelihood of `{old.name}` is another for the old labels. A constant or a table "
            "differs, or is not in the new order; or it is computed from all the labels, as a "
            "softmax or a mean is; or an index is computed, so that its labels cannot be followed."
        )
    # Elements may be alike at one point and no other, as under a `clip`.
    if (kept or len(move.core) > 1) and any(_differ(move, other, kept) for other in found):
        raise unclear
    return move


def _differ(first: RowMove, second: RowMove, kept: Sequence[Rows]) -> bool:
    arrays = (both for rows in kept for both in zip(first(rows), second(rows), strict=True))
    return not all(
        np.array_equal(*both, equal_nan=True)
        for both in itertools.chain([(first.core, second.core)], arrays)
    )


def _check_inputs(old: Template, new: Template) -> None:
    layouts = [
        [(x.keys[:1], x.data.ndim, x.axis, x.holds_observations, not x.levels) for x in inputs]
        for inputs in (old.inputs, new.inputs)
    ]
    if layouts[0] != layouts[1]:
        names = [", ".join(x.name for x in template.inputs) for template in (old, new)]
        raise refusal(f"`{old.name}` reads other arrays, or other rows: {' against '.join(names)}")


def _check_growth(pair: Pair) -> None:
    """Old rows may lack new observations, and what goes with those, but nothing else."""
    old, new = (x.evaluate([x.variable.value], x.probe, {})[0].shape for x in (pair.old, pair.new))
    variable = pair.old.variable
    batch = None if variable.discrete else len(old) - variable.support_ndim
    observed = list(zip(old, new, strict=False))[:batch]
    for before, after in zip(pair.old.inputs, pair.new.inputs, strict=True):
        for axis, lengths in enumerate(zip(before.data.shape, after.data.shape, strict=True)):
            if axis != before.axis and lengths[0] != lengths[1] and lengths not in observed:
                raise refusal(
                    f"`{after.name}` goes from {lengths[0]} to {lengths[1]} columns, and the old "
                    "rows have no values for a new one. Update the new model with all the rows."
                )


def _moves(label_map: LabelMap, old: Input, new: Input) -> list[_Move]:
    def options(named: Sequence[tuple[str, int]], before: int, after: int) -> list[Places | None]:
        if (declared := label_map.declared(named, before, after)) is not None:
            return [declared]
        if after < before:
            raise refusal(f"an axis that `{new.name}` has or picks from is shorter")
        return list(label_map.candidates(before, after))

    axes = [
        [None] if axis == old.axis else options([(key, axis) for key in old.keys[::-1]], *lengths)
        for axis, lengths in enumerate(zip(old.data.shape, new.data.shape, strict=True))
    ]
    levels: list[Places | None] = [None]
    if old.levels and new.levels:
        levels = options(old.levels[1], old.levels[0], new.levels[0])
    return [_Move(places, picked) for picked, *places in itertools.product(levels, *axes)]


def _moved(template: Template, moves: Sequence[_Move], rows: Rows, gaps: bool = True) -> Rows:
    """A new category has no counts. A new observation is missing, or else unlike any old one."""
    moved, counts = [], template.variable.support_ndim > 0
    for input_, move, values in zip(template.inputs, moves, rows, strict=True):
        values = np.asarray(values, dtype=float)
        if move.levels is not None:
            values = np.where(np.isnan(values), np.nan, move.levels[filled(values).astype(int)])
        for axis, places in enumerate(move.axes):
            if places is None:
                continue
            sources = np.full(input_.data.shape[axis], -1)
            sources[places] = np.arange(len(places))
            values = values.take(sources, axis)  # what goes with a missing observation is a copy
            if input_.holds_observations:
                blank = np.nan if gaps else values.max(initial=0) + 1
                is_category = counts and axis == values.ndim - 1
                np.moveaxis(values, axis, 0)[sources < 0] = 0 if is_category else blank
        moved.append(values)
    return tuple(moved)


def _probes(template: Template) -> Iterator[Rows]:
    """With every label of each index, and every combination if they are few."""
    rng = np.random.default_rng(0)
    levels = [input_.levels[0] for input_ in template.inputs if input_.levels]
    combinations = math.prod(levels)
    count = max(_FEW_ROWS, min(combinations, _MOST_COMBINATIONS), *levels)
    # Large whole numbers tell cells apart; small ones suit an index that is computed from them.
    for whole, sign, (least, most) in ((1000, 1, (0, 6)), (2, 1, (-1, 0)), (1, -1, (0, 6))):
        codes = [rng.permutation(count) % length for length in levels]
        if levels and combinations <= count:
            codes = list(np.unravel_index(rng.permutation(count) % combinations, levels))
        rows = []
        for input_ in template.inputs:
            shape = resized(input_, count)
            if input_.levels:
                rows.append(np.resize(codes.pop(0), shape))
            elif input_.whole:
                rows.append(rng.integers(1, whole + 1, shape))
            else:
                rows.append(np.asarray(sign * 10 ** rng.uniform(least, most, shape)))
        yield tuple(np.asarray(values, dtype=float) for values in rows)


def _failed(values: Array) -> bool:
    return not np.ndim(values) and bool(np.isnan(values))


def _same_tables(pair: Pair) -> bool:
    """And the same thresholds. A table of indices changes with the labels, but is probed whole."""
    values = []
    for template, point in ((pair.old, pair.old.point), (pair.new, pair.new_point)):
        indices = set(ancestors(integer_uses(template.graph, template.variable)[0]))
        symbols = [x for x in signature.fixed(template) if not (x.ndim and x in indices)]
        values.append(list(map(np.asarray, template.evaluate(symbols, template.probe, point))))
    return len(values[0]) == len(values[1]) and all(map(pair.label_map.matches, *values))


def _core_if_same(pair: Pair, moves: Sequence[_Move], trials: Sequence[_Trial]) -> Places | None:
    """The places in the core axis, if the moved rows have the old likelihood cell by cell."""
    variable, label_map, cores = pair.old.variable, pair.label_map, list[Places]()
    for i, (rows, old) in enumerate(trials):
        moved = _moved(pair.new, moves, rows, gaps=False)
        new = signature.likelihood(pair.new, moved, pair.new_point)
        if len(new) != len(old) or np.ndim(new[0]) != np.ndim(old[0]):
            return None
        vector = -1 if variable.kind == "Categorical" else 0 if variable.support_ndim else None
        lengths = [1 if vector is None else np.shape(x[vector])[-1:] for x in (old, new)]
        cores = cores if i else label_map.candidates(*(int(np.prod(x)) for x in lengths))
        batches = (np.shape(x[0])[: np.ndim(x[0]) - variable.support_ndim] for x in (old, new))
        cells = list(itertools.product(*map(label_map.candidates, *batches)))
        cores = [core for core in cores if any(_same_cells(pair, old, new, x, core) for x in cells)]
        if not cores:
            return None
    return cores[0]


def _same_cells(
    pair: Pair, old: Sequence[Array], new: Sequence[Array], cells: Sequence[Places], core: Places
) -> bool:
    """`old` and `new` are the value, the parameters, and the density if those do not tell it."""
    variable = pair.old.variable
    value = core[old[0]] if variable.kind == "Categorical" else old[0]
    if not holds(value, new[0], [*cells, *[core] * variable.support_ndim]):
        return False
    pairs = list(zip(map(np.asarray, old[1:]), map(np.asarray, new[1:]), strict=True))
    if variable.distribution:
        ndims = zip(pairs, variable.distribution.core_ndims, strict=True)
        return all(holds(*both, [*cells, *[core] * ndim]) for both, ndim in ndims)
    *parameters, densities = pairs
    return (_failed(densities[0]) or holds(*densities, cells)) and all(
        pair.label_map.matches(*both) for both in parameters
    )
