"""What a family of likelihoods on the cells of a table must provide."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from conjmc.numerics.arrays import Array

type Real = type[np.float32 | np.float64]


@dataclass(frozen=True)
class Terms:
    """For each chain and row: the log likelihood of each item, if it was asked for, and its slopes
    in the predictors. `by_auxiliary` (chains, parameters) is summed over the rows."""

    logp: Array | None
    slopes: Array
    by_auxiliary: Array | None = None


class Family(Protocol):
    """Some items, each with a few linear predictors in every row.

    The predictors' loadings are `contrasts` (predictors, columns) times the table's, and `owners`
    has each one's item. Predictors are (chains, predictors, rows), and may be overwritten.
    `auxiliary` (chains, parameters) has any others, such as cutpoints; parameter 0 is 0.
    """

    contrasts: Array
    owners: Array
    count: int

    def block(self, rows: slice, dtype: Real) -> Self:
        """For these rows alone, in this precision."""

    def terms(
        self, predictors: Array, auxiliary: Array, with_logp: bool, with_auxiliary: bool
    ) -> Terms:
        """Without those that have no predictor, which `rest` has."""

    def curvatures(self, predictors: Array, auxiliary: Array, steps: Array) -> tuple[Array, Array]:
        """In each row's scores (chains, rows, K, K), if the predictors have the slopes `steps`
        (chains, predictors, K) in those; and in each predictor, summed over the rows."""

    def rest(self, auxiliary: Array) -> tuple[Array, Array] | None:
        """The terms in `auxiliary` alone, for each item, and their gradient."""
        return None

    def auxiliary_by_row(self, predictors: Array, auxiliary: Array) -> Array | None:
        """The whole gradient of each row, as (chains, parameters, rows)."""
        return None

    def links(self) -> Sequence[tuple[int, int]]:
        """Each item with each auxiliary parameter that it uses."""
        return ()
