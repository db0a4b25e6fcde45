"""The parameters of a mixed table's model, and the likelihood of some rows under them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from conjmc.models.estimators.mixed.families import FAMILIES, Family
from conjmc.models.inputs.columns import AnyColumn
from conjmc.models.inputs.levels import Column
from conjmc.numerics.arrays import Array, consecutive

_NEWTON_ROUNDS = 60
# In standard deviations. The mode only places the points of an integral, so it need not be exact.
_LAST_STEP = 0.5


@dataclass(frozen=True)
class Parameters:
    """One value of the parameters, or draws of them along a first axis.

    Numbers are standardised, and the loadings and offsets of a column's labels sum to zero.
    """

    loadings: Array  # (predictor, component)
    offsets: Array  # (predictor,)
    extras: dict[str, Array]  # each family's own parameters, by kind

    def __getitem__(self, draws: Any) -> "Parameters":
        extras = {kind: extra[draws] for kind, extra in self.extras.items()}
        return Parameters(self.loadings[draws], self.offsets[draws], extras)

    @cached_property
    def mean(self) -> "Parameters":
        extras = {kind: extra.mean(axis=0) for kind, extra in self.extras.items()}
        return Parameters(self.loadings.mean(axis=0), self.offsets.mean(axis=0), extras)


def outcome_counts(columns: Sequence[AnyColumn]) -> list[int]:
    """Return each column's number of levels, or 1 if it has none."""
    return [len(x.levels) if isinstance(x, Column) else 1 for x in columns]


class Likelihood:
    """The observed cells of some rows. Scores are (component, row), or (component, row, point)."""

    def __init__(self, families: dict[str, Family]) -> None:
        self.families = families
        self._runs = consecutive([family.n_predictors for family in families.values()])

    @classmethod
    def of(cls, columns: Sequence[AnyColumn], cells: Array) -> "Likelihood":
        """`cells` is (row, column), and columns of one kind stand together."""
        families, sizes, start = dict[str, Family](), outcome_counts(columns), 0
        for kind, members in itertools.groupby(column.kind for column in columns):
            run = slice(start, start := start + len(list(members)))
            families[kind] = FAMILIES[kind](tuple(sizes[run]), cells.T[run].copy())
        return cls(families)

    def __getitem__(self, rows: Any) -> "Likelihood":
        pairs = self.families.items()
        return Likelihood({kind: type(x)(x.sizes, x.cells[:, rows]) for kind, x in pairs})

    def by_family(
        self, scores: Array, given: Parameters
    ) -> Iterator[tuple[Family, Array, Array, Array]]:
        """Yield each family, with its linear predictors, its own parameters and its loadings."""
        design = np.concatenate([scores, np.ones_like(scores[:1])]).reshape(len(scores) + 1, -1)
        weights = np.column_stack([given.loadings, given.offsets]).astype(scores.dtype)
        for (kind, family), run in zip(self.families.items(), self._runs, strict=True):
            eta = (weights[run] @ design).reshape(-1, *scores.shape[1:])
            yield family, eta, given.extras.get(kind, np.zeros(0)), weights[run, :-1]

    def log_joint(self, scores: Array, given: Parameters) -> Array:
        """Of shape (row, point), without the constant of the scores' prior."""
        terms = (x.log_likelihood(eta, extra) for x, eta, extra, _ in self.by_family(scores, given))
        return np.asarray(sum(terms, np.einsum("krp,krp->rp", scores, scores) / -2))

    def moments(self, scores: Array, given: Parameters, weights: Array) -> Array:
        """The mean and mean square of every outcome, over weighted points: (2, outcome, row)."""
        parts = self.by_family(scores, given)
        return np.hstack([x.moments(eta, extra, weights) for x, eta, extra, _ in parts])

    def mode(self, start: Array, given: Parameters) -> tuple[Array, Array]:
        """Return each row's mode, by damped Newton steps, and the inverse of its curvature.

        Here rows come first.
        """
        position, step = start.copy(), np.zeros_like(start)
        best = np.full(len(start), -np.inf)
        covariance = np.empty((*start.shape, start.shape[1]), start.dtype)
        active, rows = np.arange(len(start)), self
        for _ in range(_NEWTON_ROUNDS):
            trial = position[active] + step[active]
            log_joint = rows.log_joint(trial.T[..., None], given)[:, 0]
            gradient, curvature = rows._derivatives(trial.T, given)
            better = log_joint >= best[active]
            moved, gradient = active[better], gradient[better]
            position[moved], best[moved] = trial[better], log_joint[better]
            covariance[moved] = inverse = np.linalg.inv(curvature[better])
            step[active] /= 2
            step[moved] = np.matvec(inverse, gradient)
            going = ~better
            going[better] = np.vecdot(step[moved], gradient) > _LAST_STEP**2
            if not len(active := active[going]):
                break
            rows = self[active]
        return position + step, covariance

    def _derivatives(self, scores: Array, given: Parameters) -> tuple[Array, Array]:
        """Return the gradient and the negative Hessian of the log joint, rows first."""
        gradient, curvature = -scores.T, np.eye(len(scores), dtype=scores.dtype)
        for family, eta, extra, loadings in self.by_family(scores, given):
            by_eta, weights = family.derivatives(eta, extra)
            gradient = gradient + by_eta.T @ loadings
            curvature = curvature + family.curvature(weights, loadings)
        return gradient, curvature
