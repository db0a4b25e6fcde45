"""Names what a sampler monitors as the user would: by variable, and by label or position."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conjmc.graph.density.coordinates import Coordinates
from conjmc.graph.model import ModelGraph
from conjmc.mcmc.convergence import Quantity
from conjmc.numerics.arrays import Shape


@dataclass(frozen=True)
class Names:
    """The elements of a graph's variables, with the labels of `model` if there is one."""

    graph: ModelGraph
    model: Any = None

    def element(self, name: str, shape: Shape, index: Sequence[int | None]) -> str:
        """Such as `w[height, :]`, where None is a whole axis. Axes are in the graph's order."""
        axes = self.graph.variables[name].axes
        axes = axes if len(axes) == len(shape) else tuple(range(len(shape)))
        labels = [self._label(name, i, shape[axis], index[axis]) for i, axis in enumerate(axes)]
        return f"`{name}[{', '.join(labels)}]`" if labels else f"`{name}`"

    def at(self, name: str, shape: Shape, position: int) -> Quantity:
        """The element at a position in the flattened variable."""
        index = [int(i) for i in np.unravel_index(position, shape)]
        return Quantity(self.element(name, shape, index), element=(name, int(position)))

    def coordinates(self, coordinates: Coordinates) -> list[Quantity]:
        """One for each unconstrained coordinate of the graph's own variables."""
        return [
            Quantity(f"unconstrained coordinate {position} of `{axis.variable.name}`")
            if axis.transform and axis.variable.support_ndim
            else self.at(axis.variable.name, axis.shape, position)
            for axis in coordinates.axes
            if axis.variable.name in self.graph.variables
            for position in range(axis.span.stop - axis.span.start)
        ]

    def _label(self, name: str, axis: int, length: int, position: int | None) -> str:
        if position is None:
            return ":"
        dims = self.model.named_vars_to_dims.get(name, ()) if self.model is not None else ()
        labels = self.model.coords.get(dims[axis]) if axis < len(dims) else None
        return str(labels[position] if labels is not None and len(labels) == length else position)
