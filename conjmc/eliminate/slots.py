"""Numbers the elements of the variables that are not Gaussian, and sums their messages."""

import copy
import itertools
import math
from collections.abc import Mapping

import numpy as np

from conjmc.eliminate.given_terms import GivenTerms
from conjmc.families.base import Accepts, Message
from conjmc.forms.matrices import entry_slots
from conjmc.forms.monomial import Entry, Monomial
from conjmc.forms.tape import Columns
from conjmc.gaussian.rows import Residuals
from conjmc.numerics.arrays import Array, Shape, broadcast, compact, scatter_sum, total


class Slots:
    """The sufficient statistics of the conjugate variables, with a slot for each element.

    Slot 0 is the number 1, so that a constant is a multiple of a slot like anything else.
    """

    def __init__(self, columns: Columns) -> None:
        self.columns, self.given = columns, GivenTerms()
        self.accepts = np.array([Accepts.NOTHING], dtype=np.int8)
        self.width = np.zeros(1, dtype=int)  # of the Wishart matrix that starts at a slot
        self.generic_points = np.ones((2, 1))
        self._sums = np.zeros((3, 1))
        self._constant = 0.0
        self._places: dict[str, tuple[int, Shape]] = {}

    def with_columns(self, columns: Columns) -> "Slots":
        """The same slots, for reading forms that have their own given values."""
        other = copy.copy(self)
        other.columns, other.given = columns, GivenTerms()
        return other

    def declare(self, name: str, accepts: Accepts, shape: Shape) -> Monomial:
        """Give a variable its slots, and return its form."""
        start, size = len(self.accepts), math.prod(shape)
        slot = np.arange(start, start + size, dtype=np.int32).reshape(shape)
        points = np.random.default_rng(start).uniform(0.1, 0.9, (2, *shape))
        if accepts is Accepts.SIMPLEX:
            points /= points.sum(-1, keepdims=True)
        self._places[name] = start, shape
        self.accepts = np.append(self.accepts, np.full(size, accepts, dtype=np.int8))
        self.width = np.append(self.width, np.zeros(size, dtype=int))
        self.generic_points = np.hstack([self.generic_points, points.reshape(2, size)])
        self._sums = np.hstack([self._sums, np.zeros((3, size))])
        if accepts is not Accepts.MATRIX:
            return Monomial.of_slots(name, slot)
        self.width[slot[..., 0, 0]] = shape[-1]
        entries = slot[..., :1, :1] + entry_slots(shape[-1], Entry.MATRIX)
        return Monomial.of_slots(name, entries, Entry.MATRIX)

    def add(
        self,
        slot: Array,
        shape: Shape,
        log: Array | float = 0.0,
        log_complement: Array | float = 0.0,
        decay: Array | float = 0.0,
        key: Array | int = 0,
    ) -> None:
        """Add one message for each element of `shape`. Its decay is `decay * g[key]`."""
        if compact(key).any():
            self.given.add_decay(slot, np.asarray(key), decay, shape)
            decay = 0.0
        for sums, weights in zip(self._sums, (log, log_complement, decay), strict=True):
            if compact(weights).any():
                sums += scatter_sum(slot, weights, shape, len(sums))

    def add_constant(self, values: Array | float, shape: Shape = ()) -> None:
        self._constant += total(values, shape)

    def add_residuals(self, residuals: Residuals) -> None:
        values, slot = residuals.values, residuals.slot
        if not residuals.wishart:
            self.add(slot, values.shape, decay=values**2 / 2, key=residuals.key)
            return
        width, first = values.shape[1], compact(slot)[:, :1]
        if first.size and np.all(first == first[0]):
            entries = first[0] + np.arange(width**2)
            self.add(entries, entries.shape, decay=np.ravel(values.T @ values) / 2)
            return
        for row in range(width):
            entries = first + row * width + np.arange(width)
            self.add(entries, values.shape, decay=values * values[:, [row]] / 2)

    @property
    def constant(self) -> float:
        """The part of the log likelihood that depends on no slot."""
        return self._constant - float(self._sums[2, 0])

    def is_finite(self) -> bool:
        return bool(np.isfinite(self._constant) and np.isfinite(self._sums).all())

    def span(self, name: str) -> slice:
        start, shape = self._places[name]
        return slice(start, start + math.prod(shape))

    def message(self, name: str) -> Message:
        """What a variable absorbs, apart from the terms that depend on the remainder."""
        log, complement, decay = self._sums[:, self.span(name)].reshape(3, *self._places[name][1])
        return Message(log, complement, decay)

    def owners(self, slot: Array) -> list[str]:
        """The variables that these slots belong to."""
        starts = np.array([start for start, _ in self._places.values()], dtype=int)
        is_owner = np.zeros(len(starts) + 1, dtype=bool)  # slot 0 comes first, and has none
        is_owner[starts.searchsorted(compact(slot), side="right")] = True
        return list(itertools.compress(self._places, is_owner[1:].tolist()))

    def look_up(self, slot: Array, values: Mapping[str, Array], leading: Shape) -> Array:
        """Pick from `values`, which give each owner's elements after the `leading` axes."""
        result = np.ones((*leading, *slot.shape))
        for name in self.owners(slot):
            start, shape = self._places[name]
            size = math.prod(shape)
            mine = (slot >= start) & (slot < start + size)
            elements = broadcast(values[name], leading + shape).reshape(*leading, size)
            result[..., mine] = elements[..., slot[mine] - start]
        return result
