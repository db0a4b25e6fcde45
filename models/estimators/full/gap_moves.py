"""The chain's moves of the missing cells."""

import itertools
from dataclasses import dataclass

import numpy as np

from conjmc.mcmc.kernels.metropolis import accepts
from conjmc.models.estimators.algebra import gaps
from conjmc.models.estimators.full.covariance import InverseWishart, bartlett
from conjmc.models.estimators.full.rows import TrainingRows
from conjmc.numerics.arrays import Array
from conjmc.numerics.dense import solve_triangular

# Rows with more leverage than this hold the covariance to their own imputed cells, and it them.
_HIGH_LEVERAGE, _COLLAPSED_MOVES, _TRIED = 0.8, 3, 30


@dataclass(frozen=True)
class FullDraws:
    """Draws of the model's parameters, along the first axis. A precision is ``root @ root.T``."""

    mean: Array
    x_root: Array
    intercept: Array
    slopes: Array
    y_root: Array


class GapMoves:
    """Redraws the missing cells. The filling `start` shows which rows have high leverage."""

    def __init__(self, rows: TrainingRows, prior: InverseWishart, start: Array) -> None:
        self._rows, self._prior, self._missing = rows, prior, np.isnan(rows.gappy)
        self._groups = list(gaps.groups(self._missing))
        # The cross products of a constant and `x`, over the prior and the rows that never change.
        fixed = rows.fixed_x
        centre = np.append(1, fixed.mean)
        self._gram = fixed.count * np.outer(centre, centre)
        self._gram[1:, 1:] += fixed.root.T @ fixed.root + prior.scale * np.eye(rows.width)
        self._count = fixed.count + len(start)
        self._stiff = self._stiff_blocks(self._design(start[None])[0])
        self._turns = itertools.cycle(self._stiff)

    def __call__(self, drawn: FullDraws, rng: np.random.Generator) -> Array:
        """Return a new filling for each chain."""
        filled = self._conditional(drawn, rng)
        for rows, columns in itertools.islice(self._turns, min(len(self._stiff), _COLLAPSED_MOVES)):
            self._collapsed_move(filled, rows, columns, drawn, rng)
        return filled

    def _conditional(self, drawn: FullDraws, rng: np.random.Generator) -> Array:
        mean = np.hstack([drawn.mean, drawn.intercept + np.vecmat(drawn.mean, drawn.slopes)])
        zeros = np.zeros(drawn.slopes.mT.shape)
        root = np.block([[drawn.x_root, -drawn.slopes @ drawn.y_root], [zeros, drawn.y_root]])
        deviations = np.where(self._missing, 0, self._rows.gappy - mean[:, None])
        # Noise with the covariance of a precision's block, solved by it, has that precision.
        pull = (rng.standard_normal(deviations.shape) - deviations @ root) @ root.mT
        precision = root @ root.mT
        for group in self._groups:
            cells, blocks = (slice(None), *group.cells), group.blocks(precision)
            if 2 * len(group.patterns) < len(group.rows):
                deviations[cells] = np.matvec(np.linalg.inv(blocks)[:, group.which], pull[cells])
            else:
                solved = np.linalg.solve(blocks[:, group.which], pull[cells][..., None])
                deviations[cells] = solved[..., 0]
        return np.asarray(deviations + mean[:, None])

    def _collapsed_move(
        self,
        filled: Array,
        rows: Array,
        columns: Array,
        drawn: FullDraws,
        rng: np.random.Generator,
    ) -> None:
        """Redraw in place what some rows lack, with the covariance of `x` integrated out.

        The other rows alone give the regression of those columns on the rest. `y` accepts or not.
        """
        design, chains, width = self._design(filled), len(filled), self._rows.width
        others, seen = np.delete(design, rows, axis=1), np.delete(np.arange(width + 1), columns + 1)
        order = np.append(seen, columns + 1)
        root = np.linalg.cholesky((self._gram + others.mT @ others)[:, order[:, None], order])
        dof = self._prior.dof + self._count - len(rows) - 1 + width - len(columns)
        triangle = bartlett(dof, len(columns), chains, rng)
        whitened = solve_triangular(
            root[:, : len(seen), : len(seen)], design[:, rows[:, None], seen].mT
        ).mT
        noise = whitened @ rng.standard_normal((chains, len(seen), len(columns)))
        noise += rng.standard_normal(noise.shape)
        noise = noise @ solve_triangular(triangle, root[:, len(seen) :, len(seen) :].mT)
        present = filled[:, rows]
        proposed = present.copy()
        proposed[..., columns] = whitened @ root[:, len(seen) :, : len(seen)].mT + noise

        def misfit(table: Array) -> Array:
            fitted = drawn.intercept[:, None] + table[..., :width] @ drawn.slopes
            residuals = (table[..., width:] - fitted)[:, self._rows.is_labelled[rows]]
            return np.asarray(np.sum((residuals @ drawn.y_root) ** 2, axis=(1, 2)) / 2)

        accepted = accepts(misfit(present) - misfit(proposed), rng)
        filled[:, rows] = np.where(accepted[:, None, None], proposed, present)

    def _design(self, filled: Array) -> Array:
        return np.dstack([np.ones(filled.shape[:2]), filled[..., : self._rows.width]])

    def _stiff_blocks(self, design: Array) -> list[tuple[Array, Array]]:
        """Return rows of high leverage, with columns of `x` that they all lack, the worst first."""
        missing, gram = self._missing[:, : self._rows.width], self._gram + design.T @ design
        leverages = np.sum(solve_triangular(np.linalg.cholesky(gram), design.T) ** 2, axis=0)
        # The rows that lack a column, and those that lack all that a row of high leverage does.
        lacked = [*np.eye(missing.shape[1], dtype=bool), *missing[np.argsort(-leverages)[:_TRIED]]]
        members = {tuple(np.flatnonzero(missing[:, x].all(axis=1))) for x in lacked if x.any()}
        found = []
        for rows in map(np.array, sorted(members)):
            # The other rows must be enough to fit the constant and the noise.
            if not 0 < len(rows) < self._count - 1 or leverages[rows].sum() < _HIGH_LEVERAGE:
                continue
            columns = np.flatnonzero(missing[rows].all(axis=0))
            seen = np.delete(np.arange(len(gram)), columns + 1)
            root = np.linalg.cholesky(gram[seen[:, None], seen])
            leverage = np.linalg.norm(solve_triangular(root, design[rows[:, None], seen].T), 2) ** 2
            found += [(leverage, rows, columns)] * bool(leverage > _HIGH_LEVERAGE)
        found.sort(key=lambda block: -block[0])
        return [block[1:] for block in found[: 4 * _COLLAPSED_MOVES]]
