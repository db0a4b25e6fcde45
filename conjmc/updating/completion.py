"""Makes whole rows of a batch's arrays: repeats single values, drops gaps, and checks the rest."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from conjmc.graph.rows.inputs import is_held_as_it_is
from conjmc.numerics.arrays import Array
from conjmc.updating.statistics import Rows
from conjmc.updating.template import Template, filled, resized


class Completer:
    """Completes the rows of one observed variable. `least` has the lowest value of each index."""

    def __init__(self, template: Template) -> None:
        self._template, self._inputs = template, template.inputs
        self._as_it_is = is_held_as_it_is(template.graph, template.original)
        self.least = [-x.levels[0] if x.levels and np.any(x.data < 0) else 0 for x in self._inputs]

    def rows(
        self, names: Sequence[str], arrays: list[Array], by_row: Mapping[int, int]
    ) -> Iterator[Rows]:
        """`by_row` has the axis of rows of each array that has one, by its place."""
        stacked = [i for i in by_row if self._inputs[i].axis is None]
        if not stacked:
            yield self._complete(names, arrays, by_row)
        elif rowwise := {i: axis for i, axis in by_row.items() if i not in stacked}:
            for subset in self._by_single_values(arrays, stacked, rowwise):
                yield self._complete(names, subset, rowwise)
        else:
            self._check_observations_repeat(names, stacked)
            for copy in range(len(arrays[stacked[0]])):
                subset = [x[copy, ...] if i in stacked else x for i, x in enumerate(arrays)]
                yield self._complete(names, subset, {})

    def _by_single_values(
        self, arrays: Sequence[Array], stacked: Sequence[int], rowwise: Mapping[int, int]
    ) -> Iterator[list[Array]]:
        """Rows that agree in each column that is one value in the model, as a known `sigma`."""
        used = np.ones(len(arrays[stacked[0]]), bool)
        for i in (i for i in rowwise if self._inputs[i].holds_observations):
            gaps = np.moveaxis(np.isnan(arrays[i]), rowwise[i], 0)
            used = ~gaps.all(tuple(range(1, gaps.ndim)))
        if not len(rows := np.flatnonzero(used)):
            return
        values = np.hstack([arrays[i][rows].reshape(len(rows), -1) for i in stacked])
        order = np.lexsort(values.T)
        for alike in np.split(rows[order], 1 + np.flatnonzero(np.diff(values[order].T).any(0))):
            taken = [x.take(alike, rowwise[i]) if i in rowwise else x for i, x in enumerate(arrays)]
            yield [x[alike[0], ...] if i in stacked else x for i, x in enumerate(taken)]

    def _check_observations_repeat(self, names: Sequence[str], stacked: Sequence[int]) -> None:
        """Or else they would count once for each copy of another array."""
        holders = [i for i, x in enumerate(self._inputs) if x.holds_observations]
        required = holders or [i for i, x in enumerate(self._inputs) if not x.optional]
        if set(required).isdisjoint(stacked):
            raise ValueError(
                f"`{names[stacked[0]]}` has one more axis than in the model, where its shape is "
                f"{self._inputs[stacked[0]].data.shape}, but `{self._template.name}` does not"
            )

    def _complete(
        self, names: Sequence[str], arrays: list[Array], by_row: Mapping[int, int]
    ) -> Rows:
        """Broadcast single values, drop the rows with no observation, and check what is left."""
        count = next((arrays[i].shape[axis] for i, axis in by_row.items()), 1)
        gaps = None
        for i, input_ in enumerate(self._inputs):
            if arrays[i].ndim < input_.data.ndim:
                arrays[i] = np.broadcast_to(arrays[i], resized(input_, count))
            if input_.holds_observations and np.isnan(arrays[i]).any():
                gaps = i
        if gaps is not None:
            arrays = self._without_gaps(names[gaps], gaps, arrays)
        for i, (input_, name, array) in enumerate(zip(self._inputs, names, arrays, strict=True)):
            if not input_.holds_observations and np.isnan(array).any():
                raise ValueError(f"`{name}` has missing values; only observations may be missing")
            if input_.whole and (fractions := array % 1 > 0).any():
                raise ValueError(
                    f"`{name}` must hold whole numbers, but holds {array[fractions][0]}"
                )
            levels = input_.levels
            if levels and (bad := (array < self.least[i]) | (array >= levels[0])).any():
                raise ValueError(
                    f"`{name}` must be from 0 to {levels[0] - 1}, but holds {array[bad][0]:.0f}"
                )
        return tuple(arrays)

    def _without_gaps(self, name: str, place: int, arrays: list[Array]) -> list[Array]:
        variable, axis = self._template.variable, self._inputs[place].axis
        missing = np.isnan(arrays[place])
        empty = missing.all(tuple(i for i in range(missing.ndim) if i != (axis or 0)))
        for i, input_ in enumerate(self._inputs):
            if axis is not None and input_.axis is not None:
                if i != place and arrays[i].shape == missing.shape:
                    arrays[i] = np.where(missing, filled(arrays[i]), arrays[i])
                arrays[i] = arrays[i].compress(~empty, input_.axis)
            elif i != place and axis is None and arrays[i].shape[:1] == missing.shape[:1]:
                unused = missing if arrays[i].shape == missing.shape else empty
                unused = unused.reshape(unused.shape + (1,) * (arrays[i].ndim - unused.ndim))
                arrays[i] = np.where(unused, filled(arrays[i]), arrays[i])
        missing = np.isnan(arrays[place])
        if variable.support_ndim and np.any(missing.any(-1) != missing.all(-1)):
            raise ValueError(f"`{name}` has a partly missing vector: drop or complete it")
        if missing.any() and not (self._as_it_is and variable.distribution):
            raise ValueError(f"`{name}` has gaps that are not whole rows: drop or complete those")
        return arrays
