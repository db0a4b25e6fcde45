"""Where the elements of one model's arrays lie in those of a model with more labels."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from conjmc.errors import FAILURES, quoted
from conjmc.numerics.arrays import Array, compact
from conjmc.updating.signature import close
from conjmc.updating.updatable import UpdatableModel

type Places = Array  # for each old element along an axis, its position on the new axis
type PlacesByName = Mapping[str, Sequence[Places]]  # along each axis of each free variable


def refusal(cause: str) -> ValueError:
    return ValueError(f"`extend` needs a model that only has more labels, but {cause}")


class LabelMap:
    """The `old` and `new` models, and the places of each dim's old labels."""

    def __init__(self, old: UpdatableModel, new: UpdatableModel) -> None:
        self.old, self.new = old, new
        self._places: dict[str, Places] = {}
        self._faults: dict[str, str] = {}  # of no matter for a dim of rows
        for dim, coord in old.coords.items():
            before, after = pd.Index(coord), pd.Index(new.coords.get(dim, []))
            if after.inferred_type == "string":  # one text among numbers makes text of them all
                before = before.map(str)
            if before.equals(after):
                self._places[dim] = np.arange(len(before))
            elif not (before.is_unique and after.is_unique):
                self._faults[dim] = f"`{dim}` has a label twice"
            elif ((places := after.get_indexer(before)) < 0).any():
                self._faults[dim] = f"`{dim}` has lost {quoted(map(str, before[places < 0]))}"
            else:
                self._places[dim] = places

    def declared(self, axes: Iterable[tuple[str, int]], old: int, new: int) -> Places | None:
        """By the first of these axes of named arrays that has labels, if one has."""
        for name, axis in axes:
            dim, now = (_dim(x, name, axis) for x in (self.old, self.new))
            if dim and now and dim != now:
                raise refusal(f"`{name}` has the dim `{now}` in place of `{dim}`")
            if dim not in self.old.coords or len(self.old.coords[dim]) != old:
                continue
            if dim in self._faults:
                raise refusal(self._faults[dim])
            if len(self.new.coords.get(dim, ())) != new:
                raise refusal(f"`{name}` does not have one element for each label of `{dim}`")
            return self._places[dim]
        return None

    def reordered(self, old: int, new: int) -> dict[str, Places]:
        """The dims of these lengths whose old labels do not stay where they were."""
        return {
            dim: places
            for dim, places in self._places.items()
            if (len(places), len(self.new.coords.get(dim, ()))) == (old, new)
            and np.any(places != np.arange(old))
        }

    def candidates(self, old: int, new: int) -> list[Places]:
        """For an axis with no labels: it grows at its end, or follows some dim."""
        distinct = {x.tobytes(): x for x in self.reordered(old, new).values()}
        return [np.arange(old), *distinct.values()] if old <= new else []

    def matches(self, old: Array, new: Array, last: Sequence[Places] = ()) -> list[list[Places]]:
        """Each set of places along the axes at which `new` holds `old`. The `last` are known."""
        ndim = max(old.ndim, new.ndim)
        lengths = list(zip(_padded(old, ndim).shape, _padded(new, ndim).shape, strict=True))
        options = itertools.starmap(self.candidates, lengths[: ndim - len(last)])
        return [[*x] for x in itertools.product(*options) if holds(old, new, [*x, *last])]


def holds(old: Array, new: Array, places: Sequence[Places]) -> bool:
    """Whether `new` has the values of `old` at these places. Either may be broadcast."""
    old, new = (np.asarray(compact(np.asarray(x)), dtype=float) for x in (old, new))
    try:
        for axis in range(-min(len(places), new.ndim), 0):
            new = new if new.shape[axis] == 1 else new.take(places[axis], axis)
        return close(old, new)
    except FAILURES:
        return False


def _padded(values: Array, ndim: int) -> Array:
    return values[(None,) * (ndim - values.ndim)]


def _dim(updatable: UpdatableModel, name: str, axis: int) -> str:
    dims = updatable.dims.get(name, ())
    return str(dims[axis] or "") if axis < len(dims) else ""
