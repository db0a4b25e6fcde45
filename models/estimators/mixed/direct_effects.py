"""What the other cells of a row say of a number, beyond what the components carry.

A few Normal scores cannot hold every dependence of a real table, such as a shift for each species.
So each number is regressed on the rest of its row, twice: shrunk towards the model's guess, which
is best where the model holds, and towards zero, which is best where it is far out. The evidence
cannot choose, as the model has seen these rows. Their mean is nearly as good as the better one.
"""

from collections.abc import Mapping

import numpy as np
import scipy

from conjmc.models.estimators.mixed.likelihood import outcome_counts
from conjmc.models.estimators.mixed.scores import Predictive
from conjmc.models.inputs.levels import Column
from conjmc.numerics.arrays import Array, consecutive

# Each number costs a pass over the table, and in a wide one the components have enough to go by.
_MOST_OUTCOMES = 200
_MOST_ROWS = 10_000
_PENALTIES = np.logspace(-3, 7, 41)


def fit_effects(predictive: Predictive, cells: Array) -> dict[int, Array]:
    """Return the coefficients of each Normal column, by its position."""
    if sum(outcome_counts(predictive.columns)) > _MOST_OUTCOMES:
        return {}
    effects, rng = {}, np.random.default_rng(0)
    for j in (j for j, column in enumerate(predictive.columns) if column.kind == "normal"):
        rows = cells[rng.permutation(np.flatnonzero(~np.isnan(cells[:, j])))[:_MOST_ROWS]]
        values, rows[:, j] = rows[:, j].copy(), np.nan
        design, place = _design(predictive, rows), _place(predictive, j)
        about_guess = _ridge(design, values - design[:, place])
        about_guess[place] += 1
        design[:, place] = 0
        effects[j] = (about_guess + _ridge(design, values)) / 2
    return effects


def apply_effects(
    predictive: Predictive, effects: Mapping[int, Array], cells: Array, means: Array
) -> None:
    """Replace, in place, the `means` (row, outcome) of the numbers that rows lack."""
    if len(rows := np.flatnonzero(np.isnan(cells[:, list(effects)]).any(axis=1))):
        design = _design(predictive, cells[rows])
        for j, coefficients in effects.items():
            means[rows, _place(predictive, j)] = design @ coefficients


def _place(predictive: Predictive, column: int) -> int:
    return sum(outcome_counts(predictive.columns[:column]))


def _design(predictive: Predictive, cells: Array) -> Array:
    """The rows' outcomes, with the model's guess in each gap; and a column of ones."""
    design, columns = predictive.outcomes_at_modes(cells), predictive.columns
    for column, values, run in zip(
        columns, cells.T, consecutive(outcome_counts(columns)), strict=True
    ):
        seen = ~np.isnan(values)
        known = values[seen, None]
        design[seen, run] = (
            known == range(len(column.levels)) if isinstance(column, Column) else known
        )
        if column.kind == "count":
            design[:, run] = np.log1p(design[:, run]) - np.log1p(column.mean)
    return np.column_stack([design, np.ones(len(design))])


def _ridge(design: Array, y: Array) -> Array:
    """The posterior mean of the coefficients, with the noise and the penalty integrated out."""
    variances, axes = np.linalg.eigh(design.T @ design)
    projections, totals = y @ design @ axes, np.maximum(variances, 0) + _PENALTIES[:, None]
    left = np.maximum(y @ y - np.sum(projections**2 / totals, axis=1), 1e-12)
    log_evidence = -np.log(totals / _PENALTIES[:, None]).sum(axis=1) / 2 - len(y) / 2 * np.log(left)
    return np.asarray(axes @ (scipy.special.softmax(log_evidence) @ (projections / totals)))
