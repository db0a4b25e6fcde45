"""What a family of likelihoods on the cells of a table must provide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from conjmc.numerics.arrays import Array

# Adds a family's terms, as the kernels in `compiled` do. It takes the slopes, the design, `by_row`,
# the log likelihood and its gradient, and the auxiliary parameters and the gradient in those.
type Pass = Callable[[Array, Array, bool, Array, Array, Array, Array], None]


@dataclass(frozen=True)
class Terms:
    """For each chain and row: the log likelihood of each item, if it was asked for, and its slopes
    in the predictors. `by_auxiliary` (chains, parameters) is summed over the rows."""

    logp: Array | None
    slopes: Array
    by_auxiliary: Array | None = None


class ItemFamily(Protocol):
    """Some items, each with a few linear predictors in every row.

    The predictors' loadings are `contrasts` (predictors, columns) times the table's, and `owners`
    has each one's item. Predictors are (chains, predictors, rows), and may be overwritten.
    `auxiliary` (chains, parameters) has any others, such as cutpoints; parameter 0 is 0.
    """

    contrasts: Array
    owners: Array
    count: int

    def block(self, rows: slice) -> Self:
        """For these rows alone."""

    def compiled(self) -> Pass | None:
        """The `terms` of all the rows in single precision, if there is a kernel for them."""

    def terms(
        self, predictors: Array, auxiliary: Array, with_logp: bool, with_auxiliary: bool
    ) -> Terms:
        """Without those that have no predictor, which `add_rest` has."""

    def curvatures(self, predictors: Array, auxiliary: Array, steps: Array) -> tuple[Array, Array]:
        """In each row's scores (chains, rows, K, K), if the predictors have the slopes `steps`
        (chains, predictors, K) in those; and in each predictor, summed over the rows."""

    def add_rest(self, auxiliary: Array, logp: Array, by_auxiliary: Array) -> None:
        """Add the gradient of the terms in `auxiliary` alone, and those to any `logp`, by item."""
        return

    def auxiliary_by_row(self, predictors: Array, auxiliary: Array) -> Array | None:
        """The whole gradient of each row, as (chains, parameters, rows)."""
        return None

    def links(self) -> Sequence[tuple[int, int]]:
        """Each item with each auxiliary parameter that it uses."""
        return ()
