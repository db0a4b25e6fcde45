"""Finds the rows, columns and components in the products that make up the views' means.

Elements that meet in a cell on the side of the scores belong to one row, and likewise for loadings
and columns. Index arrays keep their broadcast form, so a full table is never listed cell by cell.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.forms.base import Unsupported
from conjmc.forms.monomial import Monomial
from conjmc.numerics.arrays import Array, compact, flatten
from conjmc.numerics.linking import component_labels, connected
from conjmc.routes.factor.read.reading import Reading


@dataclass(frozen=True)
class Side:
    """`coefficient * x[slot]`; the slot is 0 in cells where the factor is zero."""

    slot: Array
    coefficient: Array
    names: frozenset[str]


@dataclass(frozen=True)
class Product:
    """A product in one view. A side that is None is constant; `others` are constants and scales."""

    view: int
    sides: tuple[Side | None, Side | None]
    others: Sequence[Monomial]


@dataclass(frozen=True)
class Layout:
    """The table that the products form. Either side may serve as the scores.

    For each side, `counts` has its number of rows and `places` the row of each view's cells.
    `components` has each term's.
    """

    terms: Sequence[Product]
    constants: Sequence[Sequence[Product]]
    counts: tuple[int, int]
    places: tuple[list[Array], list[Array]]
    components: Array


def find_layout(reading: Reading, scores: int, sharing: bool = False) -> Layout:
    """A term that fits either way round, as in a view of one cell, is turned to suit `scores`.

    With `sharing`, a variable that follows neither rows nor columns is a loading of many columns.
    """
    terms, constants = list[Product](), [list[Product]() for _ in reading.views]
    for index, view in enumerate(reading.views):
        for product in view.mean.products:
            sides = [_side(x) for x in product if not x.names.isdisjoint(reading.priors)]
            others = [x for x in product if x.names.isdisjoint(reading.priors)]
            if len(sides) > 2:
                raise Unsupported("a product of three normal variables")
            first, second, *_ = *sides, None, None
            term = Product(index, (first, second), others)
            (terms if sides else constants[index]).append(term)
    terms.sort(key=lambda term: term.sides[1] is None)
    names = _shared_names(reading, terms, scores) if sharing else set()
    shared = [term for term in terms if _names(term) & names]
    terms = _oriented(reading, [term for term in terms if not _names(term) & names], scores)
    counts, places = zip(*(_places(reading, terms, side) for side in (0, 1)), strict=True)
    terms += [one for term in shared for one in _by_element(term, scores)]
    return Layout(terms, constants, counts, places, _components(terms, reading.size))


def _names(term: Product) -> set[str]:
    return {name for side in term.sides if side for name in side.names}


def _shared_names(reading: Reading, terms: Sequence[Product], scores: int) -> set[str]:
    """The variables outside the products that have an element in several rows and columns."""
    inside = {name for term in terms if all(term.sides) for name in _names(term)}
    core = _oriented(reading, [term for term in terms if _names(term) & inside], scores)
    places, names = [_places(reading, core, side)[1] for side in (0, 1)], set()
    for name in reading.priors.keys() - inside:
        slots = [(t.view, x.slot) for t in terms if (x := t.sides[0]) and name in x.names]
        if slots and all(_spans_several(slots, by_view) for by_view in places):
            names.add(name)
    count = sum(math.prod(reading.spans[name][1]) for name in names)
    if count > (most := limits.MAX_SHARED_COEFFICIENTS):
        raise Unsupported(f"{count:,} coefficients that columns share: the limit is {most}")
    return names


def _spans_several(slots: Sequence[tuple[int, Array]], places: Sequence[Array]) -> bool:
    """Whether an element is in cells that have different `places`."""
    pairs = []
    for view, slot in slots:
        if _are_crossed(slot, places[view]):
            return True
        shape = np.broadcast_shapes(slot.shape, places[view].shape)
        pairs.append([flatten(x, shape) for x in (slot, places[view])])
    slot, place = np.hstack(pairs)
    return not _follows(place + 1, slot)


def _by_element(term: Product, scores: int) -> Iterable[Product]:
    """A lone factor as loadings, with a term for each element. Its constants may follow rows."""
    side = term.sides[0]
    assert side is not None
    for slot in np.setdiff1d(side.slot, 0):
        loading = Side(np.asarray(slot), np.ones(()), side.names)
        weights = Monomial.constant(side.coefficient * (side.slot == slot))
        sides = (loading, None) if scores else (None, loading)
        yield Product(term.view, sides, [*term.others, weights])


def _side(factor: Monomial) -> Side:
    coefficient, slot, _ = factor.as_product()
    return Side(slot, coefficient, factor.names)


def _oriented(reading: Reading, terms: Sequence[Product], scores: int) -> list[Product]:
    """Order each term's sides as the first term's are."""
    if not terms or terms[0].sides[1] is None:
        raise Unsupported("no product of two normal variables")
    sides: dict[str, int] = {}
    done, waiting = list[Product](), list(terms)
    while waiting:
        votes = ((term, _flipped(term, sides, done)) for term in waiting)
        undecided = waiting[0], bool(done) and _flipped_to_suit(reading, waiting[0], scores)
        term, flipped = next(((t, vote) for t, vote in votes if vote is not None), undecided)
        waiting = [other for other in waiting if other is not term]
        done.append(Product(term.view, term.sides[::-1] if flipped else term.sides, term.others))
        for index, side in enumerate(done[-1].sides):
            if side and any(sides.setdefault(name, index) != index for name in side.names):
                raise Unsupported("a variable on both sides of a product")
    return done


def _flipped(term: Product, sides: dict[str, int], done: Sequence[Product]) -> bool | None:
    """By a variable that is already placed, else by which known side its first factor follows."""
    for index, side in enumerate(term.sides):
        for name in side.names & sides.keys() if side else ():
            return sides[name] != index
    leading = term.sides[0]
    assert leading is not None
    for other in (other for other in done if other.view == term.view and all(other.sides)):
        follows = [_follows(leading.slot, side.slot) for side in other.sides if side]
        if follows[0] != follows[1]:
            return follows[1]
        if follows[0]:  # a single column's offset follows the rows as well
            first, second = (_count_met(leading.slot, side.slot) for side in other.sides if side)
            if first != second:
                return second < first
    return None


def _flipped_to_suit(reading: Reading, term: Product, scores: int) -> bool:
    """A lone factor serves as a loading, and so does the smaller variable in a one-cell product."""
    first, second = term.sides
    if first is None or second is None:
        return scores == 0
    if any(np.ptp(side.slot) for side in (first, second)):
        return False
    sizes = [sum(math.prod(reading.spans[n][1]) for n in side.names) for side in (first, second)]
    return sizes[scores] < sizes[1 - scores]


def _count_met(slot: Array, other: Array) -> int:
    """How many different elements of `other` share a cell with one of `slot`."""
    slot, other = np.broadcast_arrays(slot, other)
    return int(np.count_nonzero(np.bincount(other[slot > 0])[1:]))


def _follows(slot: Array, other: Array) -> bool:
    """Whether `slot` is a function of `other`, where both are in use."""
    if _are_crossed(slot, other):
        return False
    slot, other = np.broadcast_arrays(slot, other)
    both = (slot > 0) & (other > 0)
    table = np.zeros(other.max() + 1, dtype=slot.dtype)
    table[other[both]] = slot[both]
    return np.array_equal(table[other[both]], slot[both])


def _are_crossed(first: Array, second: Array) -> bool:
    """Whether each varies along an axis that the other lacks."""
    return np.broadcast(first, second).size > max(first.size, second.size)


def _places(reading: Reading, terms: Sequence[Product], side: int) -> tuple[int, list[Array]]:
    """Number the sets of elements that meet in a cell, in the order of their first slots."""
    slots = [(term.view, x.slot) for term in terms if (x := term.sides[side])]
    anchors = [np.zeros((), dtype=np.int32)] * len(reading.views)
    for view, slot in slots:
        if _are_crossed(anchors[view], slot):
            raise Unsupported("factors that do not follow rows and columns")
        anchors[view] = np.where(anchors[view] > 0, anchors[view], slot)
    for term in (term for term in terms if term.sides[side] is None):
        if not anchors[term.view].all():  # a column whose one loading is on a positive diagonal
            slots.append((term.view, slot := np.where(anchors[term.view], 0, _scale_slots(term))))
            anchors[term.view] = anchors[term.view] + slot
    if not all(anchor.all() for anchor in anchors):
        raise Unsupported("cells with no scores or no loadings")

    # Each element is tied to one anchor that it meets; only meetings with others need a search.
    first, edges = np.zeros(reading.size, dtype=np.int32), []
    for view, slot in slots:
        slot, anchor = np.broadcast_arrays(slot, anchors[view])
        first[slot] = np.where(first[slot] > 0, first[slot], anchor)
        differs = (first[slot] != anchor) & (slot > 0)
        edges.append(np.stack([first[slot[differs]], anchor[differs]]))
    used = np.unique(np.concatenate([anchor.ravel() for anchor in anchors]))
    ends = np.searchsorted(used, np.concatenate([*edges, np.stack([used, first[used]])], axis=1))
    labels = component_labels(len(used), *ends)
    count = int(labels.max()) + 1
    return count, [labels[np.searchsorted(used, compact(anchor))] for anchor in anchors]


def _scale_slots(term: Product) -> Array:
    """The slot of a scale in each cell where the term is not zero."""
    fields = [other.as_product() for other in term.others]
    slots = functools.reduce(np.maximum, (slot for _, slot, _ in fields), np.zeros((), np.int32))
    return functools.reduce(np.multiply, (factor != 0 for factor, _, _ in fields), slots)


def _components(terms: Sequence[Product], size: int) -> Array:
    """Terms that share an element are the same component."""
    owner, links = np.full(size, -1, dtype=np.int16), []
    for index, term in enumerate(terms):
        met = {index}
        for side in filter(None, term.sides):
            owner[0] = -1
            met.update(np.flatnonzero(np.bincount(owner[side.slot].ravel() + 1)[1:]).tolist())
            owner[side.slot] = index
        links.append(met)
    component = np.empty(len(terms), dtype=int)
    for index, members in enumerate(connected(links)):
        component[list(members)] = index
    return component
