"""Reads a column of labels as positions along a coord, and finds the levels of one."""

import numbers as abstract
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from conjmc import cluster
from conjmc.data.containers import Index, cells_of, unwrap
from conjmc.data.floats import as_floats, is_numeric
from conjmc.data.labels import Coord, folded, listed
from conjmc.numerics.arrays import Array

type Reading = Literal["labels", "positions"]

GAP = -1
_READINGS: dict[Any, Reading | None] = {"labels": "labels", "positions": "positions", None: None}


def checked_reading(numbers: Any) -> Reading | None:
    """Return the argument `numbers` of `update` and `predictive`."""
    if not (numbers is None or isinstance(numbers, str)) or numbers not in _READINGS:
        raise ValueError(f"`numbers` must be 'labels', 'positions' or None, not {numbers!r}")
    return _READINGS[numbers]


def factorize(subject: str, held: Any) -> tuple[Array, list[Any]]:
    """Return the distinct labels of unwrapped values, after each cell's place among them or GAP."""
    is_extension = isinstance(getattr(held, "dtype", None), pd.api.extensions.ExtensionDtype)
    cells = getattr(held, "array", held) if is_extension else cells_of(subject, held)
    try:
        codes, labels = pd.factorize(cells if is_extension else cells.ravel())
    except TypeError as error:
        raise ValueError(f"{subject} must hold one label in each cell: {error}.") from error
    is_time = getattr(labels.dtype, "kind", "") in ("m", "M")  # NumPy would list these as integers
    return codes.reshape(cells.shape), (pd.Index(labels) if is_time else labels).tolist()


def distinct(name: str, held: Any) -> list[Any]:
    """Return the distinct labels of unwrapped values, which Dask may hold."""
    if not cluster.is_lazy(held):
        return factorize(f"`{name}`", held)[1]

    def of_block(block: Mapping[str, Any]) -> set[Any]:
        return set(factorize(f"`{name}`", unwrap(block[name]))[1])

    return list(cluster.reduce_rows({name: held}, of_block, lambda found: set().union(*found)))


def declared_levels(held: Any) -> Index:
    """Return the categories of a Categorical, which may include some that no cell has."""
    dtype = getattr(held, "dtype", None)
    return dtype.categories if isinstance(dtype, pd.CategoricalDtype) else None


def levels_of(subject: str, labels: Sequence[Any]) -> Index:
    """Return the levels that some distinct labels make, sorted. `subject` names their column."""
    spellings = defaultdict(list)
    for label in labels:
        if isinstance(label, str):
            spellings[folded(label)].append(label)
    if alike := [sorted(texts) for texts in spellings.values() if len(texts) > 1]:
        raise ValueError(
            f"{subject} has levels that differ only in case or outer spaces: {listed(alike)}. "
            "Spell them alike or, if they are distinct, declare them in a pandas Categorical."
        )
    if any(isinstance(label, float) and np.isinf(label) for label in labels):
        raise ValueError(f"{subject} holds an infinite value.")
    if all(_is_whole_float(label) or type(label) is int for label in labels):
        labels = [int(label) for label in labels]  # a gap turns a column of integers into floats
    levels = pd.Index(labels, tupleize_cols=False)
    try:
        return levels.sort_values()
    except TypeError:  # labels of several types
        return levels[np.argsort([repr(label) for label in levels])]


def as_positions(
    name: str, held: Any, coord: Coord, numbers: Reading | None, least: int = 0
) -> Array:
    """Return positions along `coord`, in float64 with NaN for gaps, from labels or positions.

    `numbers` says which of the two plain numbers are. Positions may go down to `least`.
    """
    if is_numeric(held) and not (coord.has_numbers and numbers != "positions"):
        return as_floats(name, held, copy=False)
    codes, labels = factorize(f"`{name}`", held)
    if reading_of(name, held, labels, coord, numbers, least) == "positions":
        places = np.array(labels, dtype=float)
    elif ((places := coord.locate(labels)) < 0).any():
        unknown = [label for label, place in zip(labels, places, strict=True) if place < 0]
        raise ValueError(
            f"`{name}` holds the unknown label(s) {listed(unknown)}{coord.hint(unknown)}; "
            f"the model has {listed(coord.index)}. `extend` gives a posterior more labels."
        )
    elif not coord.index.is_unique and (twice := coord.index.duplicated(keep=False)[places]).any():
        repeated = listed(coord.index[places[twice]])
        raise ValueError(f"`{name}` holds {repeated}, which `{coord.dim}` has more than once")
    return np.asarray(np.append(places, np.nan)[codes])


def reading_of(
    name: str,
    held: Any,
    labels: Sequence[Any],
    coord: Coord,
    numbers: Reading | None,
    least: int = 0,
) -> Reading:
    """Return the one way to read the distinct `labels` of `held`, unless `numbers` says which."""
    if not all(isinstance(label, abstract.Number | np.bool_) for label in labels):
        return "labels"
    if not coord.has_numbers:
        return "positions"
    if numbers is not None or declared_levels(held) is not None:
        return numbers or "labels"
    values, by_label = np.array(labels, dtype=float), coord.locate(labels)
    are_booleans = all(isinstance(label, bool | np.bool_) for label in labels)
    if np.any((values < least) | (values >= len(coord)) | (values % 1 != 0)):
        return "labels"
    if (by_label < 0).any():
        return "positions"
    if (are_booleans and coord.is_boolean) or (differ := by_label != values).sum() == 0:
        return "labels"
    number, place = labels[differ.argmax()], by_label[differ.argmax()]
    raise ValueError(
        f"`{name}` has numbers that may be labels or positions along `{coord.dim}`, which is "
        f"{listed(coord.index)}: {number!r} means {coord.labels[place]!r} as a label, and "
        f'{coord.labels[int(number)]!r} as a position. Pass numbers="labels" or '
        'numbers="positions" to say which.'
    )


def _is_whole_float(label: Any) -> bool:
    return isinstance(label, float) and label.is_integer() and abs(label) < 2**53
