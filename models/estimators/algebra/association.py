"""How two views go together, in terms that no rotation of the loadings changes."""

import numpy as np

from conjmc.models.estimators.algebra.factor_draws import FactorDraws
from conjmc.numerics.arrays import Array

# A view may say nothing about some shared direction; its canonical direction is then arbitrary.
_LEAST_RELIABILITY = 1e-12


def canonical_correlations(x: FactorDraws, y: FactorDraws, n_shared: int) -> Array:
    """Return the canonical correlations of each draw of a factor model, largest first."""
    x_root, y_root = (_square_root(_reliability(view, n_shared)) for view in (x, y))
    return np.linalg.svd(x_root @ y_root, compute_uv=False)


def canonical_directions(x_reliability: Array, y_reliability: Array) -> tuple[Array, Array]:
    """Return unit rows that turn each view's mean shared scores into its canonical variates.

    A view's reliability is the covariance of those mean scores.
    """
    x_root, y_root = _square_root(x_reliability), _square_root(y_reliability)
    left, _, right = np.linalg.svd(x_root @ y_root)
    x_rows, y_rows = np.linalg.solve(x_root, left).T, np.linalg.solve(y_root, right.T).T
    signs = np.where(np.diag(x_rows + y_rows) < 0, -1, 1)[:, None]
    x_norms, y_norms = (np.linalg.norm(rows, axis=1, keepdims=True) for rows in (x_rows, y_rows))
    return signs * x_rows / x_norms, signs * y_rows / y_norms


def importance(x_loadings: Array, y_loadings: Array) -> Array:
    """Return each draw's VIP: a feature's covariance with the targets, with mean square 1."""
    squares = np.sum((x_loadings @ np.linalg.qr(y_loadings, mode="r").mT) ** 2, axis=-1)
    return np.asarray(np.sqrt(squares / squares.mean(axis=1, keepdims=True)))


def _reliability(view: FactorDraws, n_shared: int) -> Array:
    """Return the covariance of the mean shared scores given this view alone, for each draw."""
    root = view.score_root()[..., :n_shared]
    return np.asarray(np.eye(n_shared) - root.mT @ root)


def _square_root(matrices: Array) -> Array:
    values, vectors = np.linalg.eigh(matrices)
    roots = np.sqrt(np.maximum(values, _LEAST_RELIABILITY))
    return np.asarray(vectors * roots[..., None, :] @ vectors.mT)
