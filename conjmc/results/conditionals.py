"""A joint Gaussian as a chain: each set of unknowns, given the sets before it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.gaussian.block import Block, solve
from conjmc.gaussian.cholesky import Cholesky, factorize, require_small_core
from conjmc.gaussian.rows import Noise, Rows
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse


@dataclass(frozen=True)
class Conditional:
    """Some `rows` of a Gaussian block, given the earlier sets, at unit precision.

    They deviate from their mean by `slope @ (earlier deviations) + root @ (white noise)`.
    """

    rows: Array
    slope: Sparse
    root: Sparse
    precision: Sparse

    @functools.cached_property
    def covariance(self) -> Sparse:
        return sparse.product(self.root, self.root.T.tocsr())

    @property
    def inflation(self) -> float:
        """The largest variance inflation factor: what a covariance matrix loses to rounding."""
        return float(np.max(self.covariance.diagonal() * self.precision.diagonal()))

    def split(self) -> tuple[Array, Sparse]:
        """Variances v and a matrix A such that the covariance is `diag(v) + A @ A.T`."""
        # By diagonal dominance, the covariance exceeds twice these.
        scale = self.precision.diagonal() ** -0.5
        variances = scale / (abs(self.precision) @ scale) / 2
        return variances, _upper(factorize(self.covariance - sparse.diagonal(variances))).T.tocsr()


def chain(block: Block, sets: Sequence[Array]) -> list[Conditional]:
    """Factor a block, whose rows `sets` divide up. Large sets are best put last.

    The sets are projected out of a square root of the precision, which keeps the digits that a
    Schur complement would lose.
    """
    remaining, found = _precision_root(block)[:, np.concatenate(sets)], []
    for rows in reversed(sets):
        start = remaining.shape[1] - len(rows)
        remaining, columns = remaining[:, :start], remaining[:, start:]
        precision = sparse.gram(columns)
        require_small_core(int(np.bincount(components(precision)).max()))
        targets, noise = np.zeros((columns.shape[0], 1)), Noise.unit(columns.shape[0])
        alone = solve([Rows(columns, targets, noise)], np.arange(len(rows)))
        root = sparse.product(alone.basis, alone.factor.colour(sparse.diagonal(np.ones(len(rows)))))
        orthonormal = sparse.product(columns, root)
        overlap = sparse.product(orthonormal.T.tocsr(), remaining)
        remaining = remaining - sparse.product(orthonormal, overlap)
        found.append(Conditional(rows, -sparse.product(root, overlap), root, precision))
    return found[::-1]


def components(precision: Sparse) -> Array:
    """A number for each unknown. Those with different numbers are uncorrelated."""
    return np.asarray(scipy.sparse.csgraph.connected_components(precision != 0, directed=False)[1])


def _precision_root(block: Block) -> Sparse:
    """A square W for which `W.T @ W` is the block's precision."""
    identity = sparse.diagonal(np.ones(len(block.mean)))
    change = block.basis - identity
    moved = np.unique(change.nonzero()[1])
    if not len(moved):
        return _upper(block.factor)
    # Woodbury's identity, as the basis differs from the identity in few columns.
    corner = scipy.sparse.linalg.inv(block.basis[moved][:, moved].tocsc())
    corner = scipy.sparse.csr_array(corner.reshape(len(moved), len(moved)))
    return sparse.product(
        _upper(block.factor), identity - change[:, moved] @ corner @ identity[moved]
    )


def _upper(factor: Cholesky) -> Sparse:
    """The factor R, with its columns in the matrix's own order."""
    core = factor.core_inverse
    upper = scipy.sparse.csr_array(scipy.linalg.solve_triangular(core, np.eye(len(core))))
    for level in reversed(factor.levels):
        upper = scipy.sparse.block_array(
            [[sparse.diagonal(level.root), level.coupling], [None, upper]], format="csr"
        )
    return upper[:, np.argsort(factor.order)]
