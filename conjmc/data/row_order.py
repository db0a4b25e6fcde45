"""Pairs the rows of arrays by their labels."""

from collections.abc import Mapping

from conjmc.data.containers import Index
from conjmc.data.labels import taken
from conjmc.numerics.arrays import Array


def row_order(name: str, index: Index, other_name: str, other: Index) -> Array | None:
    """Return the order that pairs the rows `index` with `other`, or None if they go by position."""
    if index is None or other is None or index.equals(other):
        return None
    if len(index) == len(other) and index.is_unique and other.is_unique:
        order: Array = index.get_indexer(other)
        if (order >= 0).all():
            return order
    raise ValueError(
        f"the rows of `{other_name}` and `{name}` have different labels, so their indexes cannot "
        "be matched one to one. Align them, or pass plain arrays to pair the rows by position."
    )


def lined_up(
    arrays: Mapping[str, Array], rows: Mapping[str, Index], axes: Mapping[str, int]
) -> dict[str, Array]:
    """Return the arrays with their rows, which lie along `axes`, in the order of the first labels.

    `rows` has the labels of each array that has rows, or None.
    """
    first, *others = [name for name, index in rows.items() if index is not None] or [""]
    paired = dict(arrays)
    for name in others:
        if (order := row_order(name, rows[name], first, rows[first])) is not None:
            if plain := [other for other, index in rows.items() if index is None]:
                raise order_in_doubt(plain[0], name)
            paired[name] = taken(arrays[name], order, axes.get(name, 0))
    return paired


def order_in_doubt(plain: str, reordered: str) -> ValueError:
    """Return the error for an array that may be in the model's order, or in that of another."""
    return ValueError(
        f"`{reordered}` has labels in another order, and `{plain}` has none, so its order is in "
        "doubt. Label both, or neither."
    )
