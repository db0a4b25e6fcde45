"""Predictive distributions that read points by their labels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
import xarray as xr

from conjmc.data.containers import axes_of, unwrap
from conjmc.data.floats import as_floats
from conjmc.data.labels import Coord
from conjmc.families.base import Frozen
from conjmc.numerics.arrays import Array
from conjmc.results.tree import Labels

_DENSITIES = ("pdf", "logpdf", "pmf", "logpmf")


@dataclass(frozen=True)
class LabelledVectors:
    """The distribution `frozen` of vectors, whose densities read a point by its labels."""

    frozen: Frozen
    variable: str
    width: int
    coord: Coord | None

    def __getattr__(self, name: str) -> Any:
        member = getattr(object.__getattribute__(self, "frozen"), name)
        return functools.partial(self._at, member) if name in _DENSITIES else member

    def __dir__(self) -> list[str]:
        return dir(self.frozen)

    def __repr__(self) -> str:
        return repr(self.frozen)

    def _at(self, density: Callable[[Array], Array], x: Any) -> Array:
        name, coord = self.variable, self.coord
        if isinstance(held := unwrap(x, name), xr.DataArray) and coord:
            held = held.transpose(..., coord.dim, missing_dims="ignore")
        points, axes = as_floats(name, held), axes_of(held)
        if axes and coord and (not coord.is_positional or coord.has_all(axes[-1])):
            points = coord.arrange(name, points, points.ndim - 1, axes[-1])
        if (points.shape or (1,))[-1] != self.width:
            raise ValueError(
                f"a value of `{name}` has {self.width} elements, not the shape {points.shape}"
            )
        return density(points)


def over_labels(frozen: Frozen, labels: Labels, parameter: str) -> Frozen:
    """One category's distribution over the labels of `parameter`, if those are numbers."""
    values = np.asarray(labels.coords[labels.dims[parameter][-1]])
    if values.dtype.kind not in "biuf" or np.array_equal(values, np.arange(len(values))):
        return frozen
    return scipy.stats.rv_discrete(values=(values * 1, frozen.pmf(np.arange(len(values)))))()
