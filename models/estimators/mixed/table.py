"""Translates between a table's columns as the user has them, and as its model does."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from conjmc.models.estimators.mixed.likelihood import outcome_counts
from conjmc.models.inputs.columns import AnyColumn, predictor_runs, read_cells, units
from conjmc.models.inputs.levels import Column, level_index
from conjmc.numerics.arrays import Array, consecutive

_NO_LEVEL = pd.Index([""])


class Table:
    """`columns` are in canonical order, and the model has those that vary.

    `names` and `categories` have the user's order of columns and levels.
    """

    def __init__(
        self,
        columns: Sequence[AnyColumn],
        names: Sequence[Hashable],
        categories: Mapping[Hashable, pd.Index],
    ) -> None:
        self.modelled = [column for column in columns if column.varies]
        by_name = {column.name: column for column in columns}
        self._shown, self._categories = [by_name[name] for name in names], categories
        self._places = {column.name: j for j, column in enumerate(self.modelled)}
        self._predictors = predictor_runs(self.modelled)
        self._outcomes = consecutive(outcome_counts(self.modelled))

    def cells(self, frame: pd.DataFrame, ignore_unknown: bool = False) -> Array:
        """Return the modelled cells of a frame whose columns are in the user's order."""
        positions = {column.name: j for j, column in enumerate(self._shown)}
        cells = read_cells(self._shown, frame, ignore_unknown)
        return cells[:, [positions[column.name] for column in self.modelled]]

    def standardised(self, cells: Array) -> Array:
        centres, scales = units(self.modelled)
        return np.asarray((cells - centres) / scales)

    def predictor_index(self) -> pd.MultiIndex:
        """Return the column and level of each predictor, in the user's order."""
        labels = {x.name: self._categories[x.name] for x in self._shown if x.kind == "categorical"}
        return level_index({x.name: labels.get(x.name, _NO_LEVEL) for x in self._shown})

    def by_predictor(self, values: Array, constant: float | None) -> Array:
        """Put a last axis of the model's predictors in the user's order.

        A constant column gets `constant`, or for None the offset that gives its value.
        """
        parts = []
        for column in self._shown:
            if column.varies:
                part = values[..., self._predictors[self._places[column.name]]]
                parts.append(
                    part[..., self._codes(column)] if column.kind == "categorical" else part
                )
            else:
                fill = _constant_offset(column) if constant is None else constant
                parts.append(np.full((*values.shape[:-1], 1), fill))
        return np.concatenate(parts, axis=-1)

    def by_level(self, outcomes: Array, constant: float) -> Array:
        """Return the levels among the model's outcomes, (row, outcome), in the user's order."""
        parts = [outcomes[:, :0]]
        for column in self._with_levels():
            if column.varies:
                run = self._outcomes[self._places[column.name]]
                parts.append(outcomes[:, run][:, self._codes(column)])
            else:
                parts.append(np.full((len(outcomes), 1), constant))
        return np.hstack(parts)

    def lone_levels(self) -> Array:
        """Return, for each level in the user's order, the cells of a row that has only that."""
        blocks = [np.empty((0, len(self.modelled)))]
        for column in self._with_levels():
            blocks.append(np.full((len(column.levels), len(self.modelled)), np.nan))
            if column.varies:
                blocks[-1][:, self._places[column.name]] = self._codes(column)
        return np.vstack(blocks)

    def guesses(self, mean: Array, std: Array) -> Iterator[tuple[Any, Array]]:
        """From the outcomes' moments, yield each column's best guesses and their deviations."""
        for column in self._shown:
            if column.varies:
                run = self._outcomes[self._places[column.name]]
                yield _guess(column, mean[:, run], std[:, run])
            else:
                zeros = np.zeros(len(mean), int)
                guess = column.decode(zeros) if isinstance(column, Column) else column.mean + zeros
                yield guess, zeros

    def _with_levels(self) -> list[Column]:
        return [column for column in self._shown if isinstance(column, Column)]

    def _codes(self, column: Column) -> Array:
        """The model's code for each level, in the user's order."""
        return np.asarray(column.levels.get_indexer(self._categories[column.name]))


def _constant_offset(column: AnyColumn) -> float:
    if isinstance(column, Column):
        return 0.0
    with np.errstate(divide="ignore"):
        return column.mean if column.kind == "normal" else float(np.log(column.mean))


def _guess(column: AnyColumn, mean: Array, std: Array) -> tuple[Any, Array]:
    if column.kind == "categorical":
        return column.decode(mean.argmax(axis=1)), np.full(len(mean), np.nan)
    if column.kind == "ordinal":
        steps = np.arange(mean.shape[1])
        centre = mean @ steps
        spread = np.sqrt(np.vecdot(mean, (steps - centre[:, None]) ** 2))
        return column.decode(centre.round().astype(int)), spread
    if column.kind == "count":
        return mean[:, 0].round(), std[:, 0]
    centre, scale = units([column])
    return centre + scale * mean[:, 0], scale * std[:, 0]
