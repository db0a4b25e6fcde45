"""A predictive distribution of vectors that reads labelled points by their labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from conjmc.arrays import Array
from conjmc.families.base import Frozen
from conjmc.floats import as_floats, unwrap
from conjmc.results.tree import Labels
from conjmc.updating import alignment

_DENSITIES = ("pdf", "logpdf", "pmf", "logpmf")


@dataclass(frozen=True)
class LabelledVectors:
    """In all but the reading of points, it is `frozen`."""

    frozen: Frozen
    variable: str
    width: int
    labels: Labels

    def __getattr__(self, name: str) -> Any:
        member = getattr(object.__getattribute__(self, "frozen"), name)
        return self._reading(member) if name in _DENSITIES else member

    def __dir__(self) -> list[str]:
        return dir(self.frozen)

    def __repr__(self) -> str:
        return repr(self.frozen)

    def _reading(self, density: Callable[[Array], Array]) -> Callable[[Any], Array]:
        name, coords = self.variable, self.labels.coords
        dim = ("", *self.labels.dims.get(name, ()))[-1]

        def at(x: Any) -> Array:
            x, axes = alignment.axes_of(unwrap(x), [dim])
            points = as_floats(name, x)
            own = axes[-1] if axes and dim in coords else None
            # Labels count only where those of both sides are more than positions.
            if own is not None and not any(
                map(alignment.is_positional, (own, pd.Index(coords[dim])))
            ):
                last = points.ndim - 1
                points = alignment.in_coord_order(name, points, last, own, dim, coords[dim], True)
            if (points.shape or (1,))[-1] != self.width:
                raise ValueError(
                    f"a value of `{name}` has {self.width} elements, not the shape {points.shape}"
                )
            return density(points)

        return at
