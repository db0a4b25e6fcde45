"""Selects and labels elements by ArviZ's `var_names`, `filter_vars`, `coords` and `labeller`."""

from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import arviz_base
import numpy as np
import xarray as xr
from arviz_base.labels import BaseLabeller

from conjmc.errors import quoted
from conjmc.numerics.arrays import Array, flat_indices
from conjmc.plots.text import element_label

type Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Selection:
    """Some elements of a variable.

    Attributes
    ----------
    places
        Where they lie in the ravelled variable.
    indexes
        The labels along each dim of the whole variable.
    """

    name: str
    places: Array
    indexes: Mapping[Hashable, Any]
    labeller: Any

    @property
    def title(self) -> str:
        return element_label(self.labeller, self.name, {}, {})

    def element(self, place: int) -> "Selection":
        return replace(self, places=self.places[[place]])

    def labels(self, *, named: bool = True, dims: Collection[Hashable] | None = None) -> list[str]:
        """Each element's escaped label, with or without the variable's name, along `dims`."""
        labels, positions = [], self.positions()
        for element in range(len(self.places)):
            isel = {k: int(x[element]) for k, x in positions.items() if dims is None or k in dims}
            sel = {dim: _short(self.indexes[dim][i]) for dim, i in isel.items()}
            name = self.name if named or not sel else None
            labels.append(element_label(self.labeller, name, sel, isel))
        return labels

    def positions(self) -> dict[Hashable, Array]:
        """Each element's position along each dim."""
        shape = [len(index) for index in self.indexes.values()]
        along = np.unravel_index(self.places, shape) if shape else ()
        return dict(zip(self.indexes, along, strict=True))


def select(
    layout: xr.Dataset,
    free: Container[str],
    var_names: Names,
    filter_vars: str | None,
    coords: Mapping[str, Any] | None,
    labeller: Any,
) -> list[Selection]:
    """Choose from a dataset of draws. Deterministics come only when they are asked for."""
    one = layout.isel(chain=[0], draw=[0])
    names = [var_names] if isinstance(var_names, str) else list(var_names or [])
    if all(name.startswith("~") and name not in one for name in names):
        excluded = {name[1:] for name in names}
        one = one[[name for name in map(str, one) if name in free or name in excluded]]
    if names:
        one = arviz_base.extract(
            one, var_names=names, filter_vars=filter_vars, combined=False, keep_dataset=True
        )
    if unknown := set(coords or {}) - (set(layout.dims) - {"chain", "draw"}):
        raise ValueError(f"`coords` has {quoted(unknown)}, which no variable has as a dim")
    selections = []
    for name, draw in one.items():
        whole = draw.isel(chain=0, draw=0, drop=True)
        numbered = whole.copy(data=flat_indices(whole.shape))
        chosen = numbered.sel({dim: x for dim, x in (coords or {}).items() if dim in whole.dims})
        if chosen.size:
            indexes = {dim: whole.get_index(dim) for dim in whole.dims}
            places = chosen.to_numpy().ravel()
            selections.append(Selection(str(name), places, indexes, labeller or BaseLabeller()))
    if not selections:
        raise ValueError("there is nothing to plot: `var_names` and `coords` select no element")
    return selections


def _short(label: Any) -> Any:
    """A date without its midnight."""
    return label.date() if hasattr(label, "normalize") and label == label.normalize() else label
