"""An array as segments by arms, with their labels."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from conjmc.data.labels import listed
from conjmc.numerics.arrays import Array, Shape, flat_indices
from conjmc.results.tree import Labels, dim_names


class SegmentedArms:
    """An array's arms, which lie along `dim`, and segments, which combine its other labels.

    `places` (segments, arms) has each element's place in the ravelled array.
    """

    def __init__(self, labels: Labels, name: str, shape: Shape, dim: str | None) -> None:
        if not shape or not math.prod(shape):
            raise ValueError(
                f"`{name}` must be a vector or a matrix with elements to choose from, and its "
                f"shape is {shape}. A Deterministic can stack variables into one."
            )
        self._labels, self._name = labels, name
        given = [*labels.dims.get(name, ()), *[None] * len(shape)][: len(shape)]
        dims = dim_names(name, given, len(given))
        self.axis = _axis(name, dims, dim)
        self._has_dim = given[self.axis] is not None
        names = dims if len(shape) > 1 else given
        self._others = [_index(labels, *pair) for pair in zip(names, shape, strict=True)]
        self.arms = self._others.pop(self.axis)
        self.places = np.moveaxis(flat_indices(shape), self.axis, -1).reshape(-1, len(self.arms))
        self._dims = [*dims[: self.axis], *dims[self.axis + 1 :], dims[self.axis]]

    @property
    def segments(self) -> pd.Index | None:
        """None for a vector."""
        return self._product(self._others) if self._others else None

    @property
    def elements(self) -> pd.Index:
        """Segment by segment."""
        return self._product([*self._others, self.arms])

    def arm(self, label: Any) -> int:
        """The position of the arm with this label."""
        try:
            found = np.ravel(np.arange(len(self.arms))[self.arms.get_loc(label)]).tolist()
        except (KeyError, TypeError, pd.errors.InvalidIndexError):
            found = []
        # Python takes True for 1.
        found = [i for i in found if _is_bool(self.arms[i]) == _is_bool(label)]
        if not found:
            along = f" along `{self.arms.name}`" if self._others else ""
            known = listed(self.arms)
            raise KeyError(f"`{self._name}` has no element {label!r}{along}; it has {known}")
        if len(found) > 1:
            raise ValueError(f"{label!r} labels {len(found)} elements of `{self._name}`")
        return int(found[0])

    def check_positions(self, arms: Array, sources: Iterable[str]) -> None:
        """Refuse positions that are also other arms' labels in the variables behind these."""
        pair = tuple(arms.tolist())
        for source in () if self._has_dim else sorted(sources):
            for dim in self._labels.dims.get(source, ()):
                known = np.asarray(self._labels.coords.get(dim, []))
                if known.shape != self.arms.shape or known.dtype.kind not in "iuf":
                    continue
                if set(pair) <= set(known) and (at := tuple(known[arms].tolist())) != pair:
                    raise ValueError(
                        f"`{self._name}` has no dim for its arms, so {pair} may be labels of "
                        f"`{dim}`, or the positions of its labels {at}. Give `{self._name}` the "
                        f"dim {dim!r}, and pass labels."
                    )

    def _product(self, indexes: list[pd.Index]) -> pd.Index:
        if len(indexes) == 1:
            return indexes[0]
        flat = [x.to_flat_index() for x in indexes]
        return pd.MultiIndex.from_product(flat, names=self._dims[: len(indexes)])


def _axis(name: str, dims: list[str], dim: str | None) -> int:
    if dim is None and len(dims) == 1:
        return 0
    if isinstance(dim, str) and dims.count(dim) == 1:
        return dims.index(dim)
    if isinstance(dim, str) and dim in dims:
        raise ValueError(f"`{name}` has the dim {dim!r} twice; give each axis a dim of its own")
    choices = " or ".join(f"dim={x!r}" for x in dict.fromkeys(dims))
    cause = f"has {len(dims)} dims" if dim is None else f"has no dim {dim!r}"
    raise ValueError(f"`{name}` {cause}. Name the one to choose along: pass {choices}.")


def _is_bool(label: Any) -> bool:
    return isinstance(label, bool | np.bool_)


def _index(labels: Labels, dim: Any, count: int) -> pd.Index:
    values = labels.coords.get(dim)
    if values is None or len(values) != count:
        return pd.RangeIndex(count, name=dim)
    index: pd.Index = pd.Index(list(values) if values.dtype == object else values, name=dim)
    return index
