"""The scores of a table with columns that are not Normal, given the parameters."""

import numpy as np

from conjmc.likelihoods.table import TableLikelihood
from conjmc.mcmc.kernels.base import Info
from conjmc.mcmc.kernels.blockwise import BlockwiseHMC, Momenta
from conjmc.numerics import dense
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.conditionals import ScoreTerms

_MANY_MATRICES = 100


def step_scores(
    likelihood: TableLikelihood,
    point: tuple[Array, Array, Array],
    gaussian: tuple[ScoreTerms, Array],
    curvature: Array,
    momenta: Momenta,
    path: tuple[int, float],
    rng: np.random.Generator,
) -> tuple[Momenta, Info]:
    """Update the scores of a `point` in place, each row by itself.

    The point is the design (chains, M, n), and the items' loadings and auxiliary parameters.
    `gaussian` has the terms of the prior and of any Normal columns, and each row's pattern of gaps
    in those. With the items' typical `curvature` (chains, K, K), they make the mass matrix.
    `path` has the number of steps and the persistence. Returns the new momenta, and statistics.
    """
    (design, loadings, auxiliary), (terms, pattern), dtype = point, gaussian, likelihood.dtype
    latent, slopes = curvature.shape[1], likelihood.slopes(loadings)
    factor = dense.or_nan(np.linalg.cholesky, terms.whole + curvature[:, None])
    is_few = factor[..., 0, 0].size < _MANY_MATRICES
    root = np.linalg.inv(factor) if is_few else dense.solve_triangular(factor, np.eye(latent))
    scores, precision = design[:, :latent], root @ terms.whole @ root.mT
    pull = _times(
        _by_row(root, pattern), terms.shift.mT - _times(_by_row(terms.whole, pattern), scores)
    )
    pull, start = pull.astype(dtype), design.astype(dtype, order="C")
    root, back, precision = (_by_row(x.astype(dtype), pattern) for x in (root, root.mT, precision))
    moved = start.copy()

    def density(move: Array | None, with_logp: bool) -> tuple[Array, Array]:
        if move is not None:
            np.add(start[:, :latent], _times(back, move), out=moved[:, :latent])
        logp, gradient = likelihood.by_row(slopes, moved, auxiliary, latent, with_logp)
        gradient = _times(root, gradient) + pull
        if move is not None:
            gradient -= (bend := _times(precision, move))
            if with_logp:
                logp += _total(move * (pull - bend / 2))
        return logp, gradient

    hmc = BlockwiseHMC(density, _total, lambda values: values[:, None], *path)
    move, momenta, info = hmc.step(momenta, rng)
    scores += _times(back, move)
    return momenta, info


def _total(values: Array) -> Array:
    return np.asarray(values.sum(1))


def _by_row(matrices: Array, pattern: Array) -> Array:
    """Those of the patterns as one (chains, K, K), or else as (chains, K, K, n)."""
    if matrices.shape[1] == 1:
        return matrices[:, 0]
    return np.moveaxis(matrices, 1, -1).take(pattern, axis=-1)


def _times(matrices: Array, vectors: Array) -> Array:
    if matrices.ndim == 3:
        return np.asarray(matrices @ vectors)
    return np.asarray(np.einsum("cjkn,ckn->cjn", matrices, vectors))
