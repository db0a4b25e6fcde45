"""Groups rows, columns or components that are alike, so that they share their work."""

import numpy as np

from conjmc.numerics.arrays import Array

_FEW_GROUPS = 8  # few enough to loop over


def first_seen(items: Array, axis: int | None = 0) -> tuple[Array, Array]:
    """Where each distinct item first appears, in order, and which of those each item is."""
    _, first, which = np.unique(items, axis=axis, return_index=True, return_inverse=True)
    return np.sort(first), np.argsort(np.argsort(first))[which]


def first_in_column(mask: Array) -> Array:
    return np.asarray(mask & (mask.cumsum(0) == 1))


def grouped(components: Array, traits: Array) -> list[Array]:
    """These components, in sets that have the same column of `traits`."""
    _, which = np.unique(traits[:, components], axis=1, return_inverse=True)
    return [components[which == index] for index in range(which.max(initial=-1) + 1)]


def few_members(which: Array) -> list[Array | slice] | None:
    """The places that have each number, if the numbers are few."""
    if (count := which.max() + 1) > _FEW_GROUPS:
        return None
    found = [np.flatnonzero(which == group) for group in range(count)]
    return [slice(x[0], x[-1] + 1) if len(x) and np.ptp(x) < len(x) else x for x in found]
