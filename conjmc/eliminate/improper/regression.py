"""Finds the observations that a linear mean fits exactly, to within rounding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.eliminate.improper.linear import Linear, dense, entries, largest
from conjmc.forms.base import Unsupported
from conjmc.forms.monomial import ROUNDING
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph, Variable
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse, flatten

# The location and the scale of each likelihood that has them. A LogNormal's are those of log y.
LOCATION_SCALE = {
    "Cauchy": ("alpha", "beta"),
    "Gumbel": ("mu", "beta"),
    "Laplace": ("mu", "b"),
    "Logistic": ("mu", "s"),
    "LogNormal": ("mu", "sigma"),
    "MvNormal": ("mu", "cov"),
    "Normal": ("mu", "sigma"),
    "StudentT": ("mu", "sigma"),
}
# Large terms that cancel magnify rounding. Beyond this share of the data, a residual is noise.
NOISE = 1e-8
_FIRST_ROWS = 16


def data_of(graph: ModelGraph, outcome: Variable) -> Array:
    return np.asarray(graph.evaluator()([outcome.value])[0])


@dataclass(frozen=True)
class Fit:
    """Values for some columns that fit the rows `exact`, to within `resolution`."""

    exact: Array
    columns: Array
    values: Array
    slack: Array  # the change of each value that is lost in rounding
    rank: int
    resolution: float


@dataclass(frozen=True)
class Regression:
    """Observations, end to end, as `(design @ x)[means] = targets` plus noise.

    Attributes
    ----------
    sizes
        Of the terms whose difference is the target.
    means
        The row of `design` that each observation has.
    counts
        How many observations each row stands for.
    tails
        The nu for which the noise's density falls as a Student-t's; inf if that is not known.
    """

    design: Sparse
    targets: Array
    sizes: Array
    means: Array
    counts: Array
    tails: Array

    @classmethod
    def of(cls, linear: Linear, outcomes: Sequence[Variable]) -> "Regression":
        """Raises `Unsupported` unless all their means are affine."""
        graph, designs, columns, first = linear.graph, [], [], 0
        for outcome in outcomes:
            kind, parameters = outcome.kind or "", outcome.parameters
            if (mean := linear.form(parameters[LOCATION_SCALE[kind][0]])) is None:
                raise Unsupported
            y = data_of(graph, outcome).astype(float)
            y, size = (np.log(y), 1 + abs(np.log(y))) if kind == "LogNormal" else (y, abs(y))
            if outcome.value is not graph.variables[outcome.name].value:  # the steps of a series
                size = size + abs(data_of(graph, graph.variables[outcome.name])).max()
            if np.broadcast_shapes(y.shape, mean.shape) != y.shape:
                raise Unsupported
            count, nu = np.ones(()), 1.0 if kind == "Cauchy" else np.inf
            if "count" in parameters:
                [count] = graph.evaluator()([parameters["count"]])
                count = np.reshape(count, np.shape(count) + (1,) * outcome.support_ndim)
            if "nu" in parameters and not free_ancestors(graph, [parameters["nu"]]):
                [nu] = graph.evaluator()([parameters["nu"]])
            fields = y - mean.offset, size + abs(mean.offset), first + mean.pick, count, nu
            designs.append(sparse.widen(mean.matrix, linear.width))
            columns.append([flatten(x, y.shape) for x in fields])
            first += mean.matrix.shape[0]
        return cls(sparse.stack(designs), *map(np.concatenate, zip(*columns, strict=True)))

    def combined(self, weights: Array) -> "Regression":
        """The regression of weighted sums of consecutive observations, as in an MvNormal."""
        means = self.means.reshape(-1, len(weights))
        summing = sparse.from_rows(weights, means, self.design.shape[0])
        design = summing @ self.design
        # What is left of terms that cancel would fit anything, with a large enough coefficient.
        design = design.multiply(abs(design) > NOISE * (abs(summing) @ abs(self.design))).tocsr()
        targets, sizes = (x.reshape(means.shape) for x in (self.targets, self.sizes))
        counts, tails = (x[:: len(weights)] for x in (self.counts, self.tails))
        rows = np.arange(len(means))
        return Regression(design, targets @ weights, sizes @ abs(weights), rows, counts, tails)

    def fit(self, rows: Array) -> Fit | None:
        """An exact fit of these rows. Under heavy tails, it may leave out all but tied values."""
        rows = self._tied(rows)
        return self._fit(rows) if len(rows) else None

    def _tied(self, rows: Array) -> Array:
        """For each mean, the rows with its commonest value; none if others have light tails."""
        rows = rows[np.lexsort((self.targets[rows], self.means[rows]))]
        new_mean = np.diff(self.means[rows], prepend=-1) != 0
        new_value = np.diff(self.targets[rows], prepend=0) > ROUNDING * self.sizes[rows].max()
        starts = new_mean | new_value
        run, mean = np.cumsum(starts) - 1, self.means[rows[starts]]
        longest_first = np.lexsort((-np.bincount(run), mean))
        tied = np.isin(run, longest_first[new_mean[starts]])
        # Each value that is left out costs the likelihood a factor of s^nu.
        can_diverge = self.tails[rows[~tied]].sum() < self.counts[rows[tied]].sum()
        return rows[tied] if can_diverge else rows[:0]

    def _fit(self, rows: Array) -> Fit | None:
        """Fit ever more rows. Noise shows in the first few, so most data is never factored."""
        size, count = self.sizes[rows].max(), _FIRST_ROWS
        if len(rows) > count:
            rows = rows[_by_rarest_column(self.design, self.means[rows])]
        while True:
            means, targets = self.means[rows[:count]], self.targets[rows[:count]]
            columns = np.unique(self.design.indices[entries(self.design, means)[1]])
            if count > len(columns) or count >= len(rows):
                matrix = dense(self.design, means, columns)
                values, rank = _least_squares(matrix, targets)
                residual = np.abs(targets - matrix @ values).max()
                if not residual <= NOISE * size:
                    return None
            if count >= len(rows):
                break
            count *= 4
        resolution = min(ROUNDING * (size + (abs(matrix) @ abs(values)).max()), NOISE * size)
        if not residual <= resolution:
            return None
        return Fit(rows, columns, values, resolution / largest(matrix, axis=0)[0], rank, resolution)


def _least_squares(design: Array, targets: Array) -> tuple[Array, int]:
    """A solution, refined once on its residuals, and the design's rank."""
    units = largest(design, axis=0)
    left, values, right = np.linalg.svd(design / units, full_matrices=False)
    kept = values > ROUNDING * values.max(initial=0)
    solution = np.zeros(design.shape[1])
    for _ in range(2):
        projected = ((targets - design @ solution) @ left)[kept]
        solution += projected / values[kept] @ right[kept] / units[0]
    return solution, int(kept.sum())


def _by_rarest_column(design: Sparse, rows: Array) -> Array:
    """An order that keeps each group's rows together, so that a few rows reach few columns."""
    (row, entry), width = entries(design, rows), design.shape[1]
    column, keys = design.indices[entry], np.full(len(rows), np.inf)
    np.minimum.at(keys, row, np.bincount(column)[column] + column / max(width, 1))
    return np.argsort(keys, kind="stable")
