"""Integrates out a set of jointly Gaussian variables."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.gaussian.cholesky import Cholesky, factorize
from conjmc.gaussian.rows import Residuals, Rows
from conjmc.numerics import dense, sparse
from conjmc.numerics.arrays import Array, Sparse, spans

_WEAK = 1e-4  # a squared pivot this far below its diagonal entry has lost too many digits
_RIDGE = 1e-10
_SINGULAR = 100 * np.finfo(float).eps
_ROUNDS = 12


class MixedScales(Exception):
    """The terms that bear on one unknown do not all scale with the same precision."""


class Singular(Exception):
    """Some combination of `columns` is not determined."""

    def __init__(self, columns: Array) -> None:
        self.columns = columns


@dataclass(frozen=True)
class Block:
    """The posterior of the unknowns x[columns], a (P, D) matrix, given their precisions.

    It is `mean + basis @ factor.colour(noise)`, where row p of the noise has the precision
    that starts at `slot[p]`: a Wishart matrix if `wishart`, else a scalar, with D = 1.
    `magnitude` is the size of what cancels in each row of `residuals`.
    """

    columns: Array
    mean: Array
    precision: Sparse
    basis: Sparse
    factor: Cholesky
    slot: Array
    wishart: bool
    residuals: Residuals
    magnitude: Array

    @property
    def log_volume(self) -> float:
        """The log of the integral over x of the kernel, at unit precision and without residuals."""
        rows, width = self.columns.shape
        return float(width * (rows * np.log(2 * np.pi) / 2 - np.log(self.factor.pivots).sum()))

    def draw(self, noise: Array, precision: Array) -> Array:
        """Draws (P, D, S) from standard `noise` of that shape and `precision` (P or 1, S, D, D)."""
        draws = self.factor.colour(noise.reshape(len(noise), -1))
        if self.basis.nnz > len(noise):
            draws = self.basis @ draws
        draws = draws.reshape(noise.shape)
        if self.wishart:
            root = dense.inverse_cholesky(precision).mT
            draws = np.matvec(root, draws.mT).mT
        elif self.slot.any():
            draws /= np.sqrt(precision[:, None, :, 0, 0])
        draws += self.mean[..., None]
        return np.asarray(draws)

    def covariance(self, rows: Sparse, width: int = 1) -> Array:
        """At unit precision, the covariance of each run of `width` elements of `rows @ x`."""
        depth = len(self.factor.core_inverse) + len(self.factor.levels) + 1
        per_run = width * (depth if width == 1 else len(self.mean))
        step = width * max(limits.CHUNK_DENSE // per_run, 1)
        parts = [np.empty((0, width, width))]
        for span in spans(rows.shape[0], step):
            white = self.factor.whiten((rows[span] @ self.basis).T.tocsr())
            if width == 1:
                parts.append(white.multiply(white).sum(0)[:, None, None])
            else:
                runs = white.T.toarray().reshape(-1, width, len(self.mean))
                parts.append(runs @ runs.mT)
        return np.concatenate(parts)


def solve(terms: Sequence[Rows], columns: Array) -> Block:
    """Solve for x[columns], the only unknowns that `terms` involve."""
    wishart, width = terms[0].noise.wishart, 1
    if wishart:
        width = terms[0].target.shape[1]
    if any(t.noise.wishart != wishart or (wishart and t.target.shape[1] != width) for t in terms):
        raise MixedScales
    matrix = sparse.widen(sparse.stack([term.matrix for term in terms]), columns.max() + 1)
    target = np.concatenate([term.target.reshape(-1, width) for term in terms])
    slot = np.concatenate([term.noise.slot.reshape(-1, width) for term in terms])
    if all(term.noise.is_diagonal for term in terms):
        weights = [np.repeat(t.noise.weight, t.target.shape[1] // width) for t in terms]
        whitening = sparse.diagonal(np.concatenate(weights))
    else:
        whitening = scipy.sparse.block_diag([t.noise.whitening_matrix() for t in terms], "csr")
    table = _coordinates(matrix, columns, width) if wishart else columns[:, None]
    matrix = fold(matrix, table)

    white = sparse.product(whitening, matrix)
    column_slot = _column_slots(white, slot[:, 0])
    precision = sparse.gram(white)
    try:
        basis, factor, white = _well_conditioned(white, precision)
    except Singular as singular:
        raise Singular(table[singular.columns].ravel()) from None
    rebased = matrix if basis.nnz == len(table) else sparse.product(matrix, basis)

    # The first pass finds the mean, and the others the digits that an offset cost it.
    mean, residual = np.zeros(table.shape), target
    for _ in range(3):
        step = factor.colour(factor.whiten(white.T @ (whitening @ residual)))
        mean, residual = mean + step, residual - rebased @ step
    mean = basis @ mean
    magnitude = abs(whitening) @ (abs(matrix) @ np.abs(mean) + np.abs(target))
    residual = whitening @ residual
    # A perfect fit must leave nothing, or an improper posterior would look proper.
    residual[np.abs(residual) < 2 * np.finfo(float).eps * magnitude] = 0
    residuals = Residuals(residual, slot, wishart)
    return Block(table, mean, precision, basis, factor, column_slot, wishart, residuals, magnitude)


def fold(matrix: Sparse, table: Array) -> Sparse:
    """The A for which `matrix @ x` is `A @ x[table]`, ravelled."""
    width = table.shape[1]
    if width == 1:
        whole = np.array_equal(table[:, 0], np.arange(matrix.shape[1]))
        return matrix if whole else matrix[:, table[:, 0]]
    parts = [matrix[d::width][:, table[:, d]] for d in range(width)]
    kept = sum(part.count_nonzero() for part in parts)
    if kept != matrix.count_nonzero() or any((part != parts[0]).nnz for part in parts[1:]):
        raise MixedScales
    return parts[0]


def _coordinates(matrix: Sparse, columns: Array, width: int) -> Array:
    """Arrange the unknowns as vectors, each coordinate of which reaches that of the data."""
    used = [np.unique(matrix[d::width].nonzero()[1]) for d in range(width)]
    joined = np.concatenate(used)
    if len(unused := np.setdiff1d(columns, joined)):
        raise Singular(unused)
    if len(joined) != len(columns) or len({len(part) for part in used}) > 1:
        raise MixedScales
    return np.stack(used, axis=1)


def _column_slots(matrix: Sparse, row_slot: Array) -> Array:
    slot = np.full(matrix.shape[1], row_slot[0] if len(row_slot) else 0)
    if np.any(row_slot != row_slot[:1]):
        rows, columns = matrix.nonzero()
        slot[columns] = row_slot[rows]
        if np.any(slot[columns] != row_slot[rows]):
            raise MixedScales
    return slot


def _well_conditioned(matrix: Sparse, gram: Sparse) -> tuple[Sparse, Cholesky, Sparse]:
    """A unit triangular basis in which the normal equations keep their digits.

    A column that nearly repeats earlier ones, as a timestamp does an intercept, is replaced by
    its difference from them, taken on the rows. That gives QR's accuracy and keeps the sparsity.
    """
    basis = sparse.diagonal(np.ones(matrix.shape[1]))
    norms = np.sqrt(gram.diagonal())
    for _ in range(_ROUNDS):
        diagonal = gram.diagonal()
        vanished = np.flatnonzero(~(np.sqrt(diagonal) > _SINGULAR * (abs(basis).T @ norms)))
        if len(vanished):
            share = abs(basis)[:, vanished[:1]].toarray()[:, 0] * np.where(norms > 0, norms, 1)
            raise Singular(np.flatnonzero(share > 1e-3 * share.max()))
        try:
            factor = factorize(gram)
            if np.all(factor.pivots**2 > _WEAK * diagonal[factor.order]):
                return basis, factor, matrix
        except np.linalg.LinAlgError:
            pass
        factor = factorize(gram + sparse.diagonal(_RIDGE * diagonal))
        weak = factor.pivots**2 <= 2 * _WEAK * diagonal[factor.order]
        place = np.argsort(factor.order)
        differences = factor.colour(sparse.diagonal(factor.pivots * weak))[:, place]
        step = differences + sparse.diagonal(1.0 - weak[place])
        basis, matrix = sparse.product(basis, step), sparse.product(matrix, step)
        gram = sparse.gram(matrix)
    raise np.linalg.LinAlgError("Matrix stays ill-conditioned")
