"""The priors of a mixed table's model, for standardised Normal columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.models.inputs.arrays import as_positive
from conjmc.models.inputs.columns import AnyColumn, by_predictor, predictor_runs
from conjmc.models.inputs.levels import Column
from conjmc.numerics.arrays import Array

LOADING_SCALE = 1.5
OFFSET_SCALE = 3.0
NOISE_FLOOR = 0.1

# The least noise of a number, as a share of its standard deviation given the other columns.
_LEAST_OF_RESIDUAL = 0.5
_FILLING_ROUNDS = 6


@dataclass(frozen=True)
class Priors:
    loading_scale: float = LOADING_SCALE
    offset_scale: float = OFFSET_SCALE
    noise_floor: float = NOISE_FLOOR

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            as_positive(name, value)
        if self.noise_floor >= 1:
            raise ValueError(f"`noise_floor` must be below 1, not {self.noise_floor!r}.")

    def loading_sds(self, columns: Sequence[AnyColumn], n_sharing: int) -> Array:
        """For each predictor. A number's variance of 1 is shared by `n_sharing` components."""
        sds = [self.loading_scale if isinstance(x, Column) else n_sharing**-0.5 for x in columns]
        return by_predictor(columns, np.array(sds, dtype=float))

    def offset_means(self, columns: Sequence[AnyColumn]) -> Array:
        """For each predictor."""
        means = [np.log(x.mean) if x.kind == "count" else 0.0 for x in columns]
        return by_predictor(columns, means)

    def noise_floors(self, columns: Sequence[AnyColumn], cells: Array) -> Array:
        """For each Normal column.

        Noise far below what the other columns leave would mean that a component is this column and
        little else (a Heywood case). The data can hardly tell that from a moderate noise, and the
        chains barely move there. Columns that are all precise keep their small noise.
        """
        return np.maximum(self.noise_floor, _LEAST_OF_RESIDUAL * _residual_sds(columns, cells))


def _residual_sds(columns: Sequence[AnyColumn], cells: Array) -> Array:
    """What a linear regression on the other columns leaves of each number; 0 on too few rows."""
    runs = predictor_runs(columns)
    numbers = [run.start for x, run in zip(columns, runs, strict=True) if x.kind == "normal"]
    if not numbers or len(cells) < 2 * runs[-1].stop:
        return np.zeros(len(numbers))
    design = np.empty((len(cells), runs[-1].stop))
    for column, values, run in zip(columns, cells.T[..., None], runs, strict=True):
        if column.kind == "categorical":
            design[:, run] = np.where(np.isnan(values), np.nan, values == range(len(column.levels)))
        else:
            design[:, run] = np.log1p(values) if column.kind == "count" else values
    seen = ~np.isnan(design)
    means = np.nansum(design, axis=0) / np.maximum(seen.sum(axis=0), 1)
    design = np.where(seen, design - means, 0)
    for _ in range(1 if seen[:, numbers].all() else _FILLING_ROUNDS):
        precision = np.linalg.inv(design.T @ design / len(design) + 1e-6 * np.eye(len(means)))
        # Each residual is a row's product with one of these.
        contrasts = (precision / np.diag(precision))[:, numbers]
        for j, contrast in zip(numbers, contrasts.T, strict=True):
            design[~seen[:, j], j] -= design[~seen[:, j]] @ contrast
    squares = np.sum((design @ contrasts) ** 2, axis=0, where=seen[:, numbers])
    return np.asarray(np.sqrt(squares / np.maximum(seen[:, numbers].sum(axis=0), 1)))
