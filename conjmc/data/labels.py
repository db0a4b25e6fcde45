"""Matches the labels of an axis with a model's, or with those of other data."""

import datetime
import functools
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from conjmc.data.containers import Index
from conjmc.numerics.arrays import Array

_NUMBER = re.compile(r"[-+]?(\d{1,99}\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII)
_BOOLEANS = {"true": True, "false": False}
_MOST_LISTED = 8


class Coord:
    """The labels along one axis of a model.

    A label is found as it is, or else by its text: polars spells every column's name as text, and
    a CSV file reads the labels "01" and "true" as a number and a boolean.

    Parameters
    ----------
    labels
    dim
        The name of the axis, if it has one.
    owner
        What has these labels, in the words of a message.
    """

    def __init__(self, labels: Any, dim: str = "", owner: str = "the model has") -> None:
        self.index, self.dim, self._owner = pd.Index(labels), dim, owner

    def __len__(self) -> int:
        return len(self.index)

    @functools.cached_property
    def labels(self) -> list[Any]:
        return list(self.index.tolist())

    @functools.cached_property
    def is_positional(self) -> bool:
        return is_positional(self.index)

    @functools.cached_property
    def is_boolean(self) -> bool:
        return all(isinstance(_value_of(label), bool) for label in self.labels)

    @functools.cached_property
    def has_numbers(self) -> bool:
        """Whether a plain number could be a label of one element and the position of another."""
        return not self.is_positional and bool(self._by_value)

    def locate(self, labels: Iterable[Any]) -> Array:
        """Return the position of each label, or -1."""
        exact = self._by_label
        found = [exact[x] if x in exact else self._by_spelling(x) for x in labels]
        return np.array(found, dtype=np.intp)

    def has_all(self, given: Index) -> bool:
        return given is not None and bool((self.locate(given) >= 0).all())

    def reads(self, given: Index) -> bool:
        """Whether an axis goes by its labels, and not by position."""
        if given is None or not is_positional(given):
            return given is not None
        if is_default(given) and (self.is_boolean or len(given) != len(self)):
            return False
        return self.has_all(given)

    def order(self, name: str, given: Index, complete: bool = True) -> Array | None:
        """Return where in `given` each of these labels is, or None if all are in their places.

        Unless `given` must be `complete`, a label that it lacks gets -1.
        """
        if (labels := given.tolist()) == self.labels:
            return None
        places, order = self.locate(labels), np.full(len(self), -1)
        order[places[places >= 0]] = np.flatnonzero(places >= 0)
        unknown = [label for label, place in zip(labels, places, strict=True) if place < 0]
        causes = [f"{listed(unknown)} is unknown{self.hint(unknown)}"] if unknown else []
        if np.sum(order >= 0) < np.sum(places >= 0):
            causes.append(f"{listed(given[pd.Index(places).duplicated() & (places >= 0)])} repeats")
        if complete and (order < 0).any():
            causes.append(f"{listed(self.index[order < 0])} is missing")
        if causes:
            along = f" along `{self.dim}`" if self.dim else ""
            raise ValueError(
                f"`{name}` has the labels {listed(given)}{along}, where {self._owner} "
                f"{listed(self.index)}: {'; '.join(causes)}"
            )
        return None if np.array_equal(order, np.arange(len(self))) else order

    def arrange(self, name: str, array: Array, axis: int, given: Index) -> Array:
        """Return `array` with an axis in this order, if its labels `given` count."""
        return taken(array, self.order(name, given), axis) if self.reads(given) else array

    def hint(self, unknown: Iterable[Any]) -> str:
        """Return words on an unknown label that is nearly a known one, if there is such."""
        known = {folded(label): label for label in self.labels if isinstance(label, str)}
        for label in unknown:
            if isinstance(label, str) and (near := known.get(folded(label))) is not None:
                return f" ({label!r} differs from {near!r} only in case or outer spaces)"
        return ""

    def _by_spelling(self, label: Any) -> int:
        value, place = _value_of(label), self._by_text.get(text_of(label), -1)
        if value is None or (isinstance(label, str) and place >= 0):
            return place
        return (self._by_label if isinstance(label, str) else self._by_value).get(value, -1)

    @functools.cached_property
    def _by_value(self) -> dict[Hashable, int]:
        """A number that two labels spell, as "1.1" and "1.10" do, finds neither."""
        places: dict[Hashable, int] = {}
        for place, value in enumerate(map(_value_of, self.labels)):
            if value is not None:
                places[value] = -1 if value in places else place
        return places

    @functools.cached_property
    def _by_label(self) -> dict[Hashable, int]:
        # A dictionary, unlike an index, takes True, 1 and 1.0 for the same label.
        return {label: place for place, label in enumerate(self.labels)}

    @functools.cached_property
    def _by_text(self) -> dict[str, int]:
        return {text_of(label): place for place, label in enumerate(self.labels)}


def text_of(label: Any) -> str:
    """Return a label as text that does not depend on the container that it came in."""
    if isinstance(label, tuple):
        return ", ".join(filter(None, map(text_of, label)))
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    if isinstance(label, datetime.date | np.datetime64):
        return str(pd.Timestamp(label)).removesuffix(" 00:00:00")
    return str(label)


def _value_of(label: Any) -> Hashable:
    """The number or boolean that a label is, or that a CSV reader makes of it; else None."""
    if not _NUMBER.fullmatch(text := folded(text_of(label))):
        return _BOOLEANS.get(text)
    return int(text) if text.lstrip("+-").isdigit() else float(text)


def flattened(labels: Index) -> Index:
    """Return labels that a coord can hold: those of several levels, as from a pivot, as text."""
    if not any(isinstance(label, tuple) for label in labels):
        return labels
    return pd.Index([text_of(label) for label in labels])


def folded(label: str) -> str:
    return label.strip().casefold()


def is_positional(index: Index) -> bool:
    """Whether the labels are 0, 1, 2, ..., in order."""
    return index.inferred_type != "boolean" and bool(index.equals(pd.RangeIndex(len(index))))


def is_default(index: Index) -> bool:
    """Whether the labels are those that pandas makes when it is given none."""
    return isinstance(index, pd.RangeIndex) and index.name is None and is_positional(index)


def taken(array: Array, order: Array | None, axis: int) -> Array:
    """Return `array` in an order from `Coord.order`, with NaN for what is absent."""
    if order is None:
        return array
    if (order < 0).any():
        padding = [(0, int(i == axis)) for i in range(array.ndim)]
        array = np.pad(array, padding, constant_values=np.nan)
    return array.take(order, axis)


def listed(labels: Sequence[Any] | Index) -> str:
    """Return some labels for a message."""
    first = labels[:_MOST_LISTED]
    rest = f" and {len(labels) - _MOST_LISTED:,} more" if len(labels) > _MOST_LISTED else ""
    return f"{first.tolist() if hasattr(first, 'tolist') else list(first)}{rest}"
