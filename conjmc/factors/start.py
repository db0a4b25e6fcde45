"""A starting point near the posterior, from the table's leading singular vectors."""

import numpy as np

from conjmc.arrays import Array
from conjmc.factors.model import FactorModel, Table
from conjmc.factors.precisions import PrecisionPrior

_REWEIGHTINGS = 3


def spectral_start(model: FactorModel, table: Table, prior: PrecisionPrior) -> tuple[Array, Array]:
    """Loadings (D, K + F) and precisions u. `table` may be compressed."""
    latent, rows = model.latent, model.table.rows
    seen = np.ones((1, 1)) if table.weights is None else table.weights > 0
    cells = np.maximum(model.table.sizes @ (model.table.counts > 0), 1)
    known = np.zeros((len(cells), table.fixed.shape[1]))
    if known.size:
        products = (table.fixed[:, :, None] * table.fixed[:, None, :]).reshape(len(table.fixed), -1)
        grams = (np.broadcast_to(seen, table.values.shape).T @ products).reshape(
            len(cells), *known.shape[1:] * 2
        )
        known = np.matvec(np.linalg.pinv(grams), table.values.T @ table.fixed)
        known = np.where(model.free[:, latent:], known, model.centre[:, latent:])
    residual = (table.values - table.fixed @ known.T) * seen
    variance = np.sum(residual**2, axis=0) / cells
    variance = np.where(variance > 0, variance, variance.max() or 1)

    own = _components(model, residual * np.sqrt(rows) / cells, variance)
    spread = np.sqrt(variance)[:, None]
    own = spread * _fit_zeros(own / spread, model.used[:, :latent])
    # Filling gaps inflates a column's variance, and its loadings with it. Taken at face value they
    # could leave it no noise, where a chain would stay.
    left = np.maximum(variance - np.sum(own**2, axis=1) * (cells / rows), 1e-6 * variance)
    own += 1e-3 * spread * np.random.default_rng(0).standard_normal(own.shape)
    own *= np.sqrt(model.score_prior.factor)
    own, lengths = _face_centres(model, own)
    loadings = np.where(model.free, np.hstack([own, known]), model.centre)

    observations = model.table.sizes @ model.table.counts
    squares = model.by_unknown(
        (left * observations)[None],
        rows * lengths**2 / model.score_prior.factor[None],
        (loadings - model.centre)[None] ** 2,
    )
    return loadings, _likeliest(prior, model.tallies, squares)


def _components(model: FactorModel, table: Array, variance: Array) -> Array:
    """Loadings from the principal components of the columns, each weighted by its precision.

    A column with a noise of its own could take a whole component and seem to have no noise, where
    a chain would stay. So its noise is judged by how well the other columns predict it.
    """
    group, factor, latent = model.noise.index, model.noise.factor, model.latent

    def pooled(values: Array) -> Array:
        return np.asarray(np.bincount(group, values)[group] / np.bincount(group)[group])

    if len(table) > table.shape[1]:
        table = np.linalg.qr(table, mode="r")
    noise = largest = pooled(variance * factor)
    for _ in range(_REWEIGHTINGS if np.ptp(group) else 1):
        weights = factor / np.maximum(noise, 1e-300)
        _, sizes, directions = np.linalg.svd(table * np.sqrt(weights), full_matrices=False)
        unexplained = pooled(noise * (sizes[latent:] ** 2 @ directions[latent:] ** 2))
        freedom = pooled((1 - np.sum(directions[:latent] ** 2, axis=0)) ** 2)
        noise = np.clip(
            (unexplained + 1e-24 * largest) / (freedom + 1e-24), 1e-8 * largest, largest
        )
    own = np.zeros((table.shape[1], latent))
    own[:, : len(sizes)] = directions[:latent].T * sizes[:latent]
    return np.asarray(own / np.sqrt(weights)[:, None])


def _fit_zeros(loadings: Array, used: Array) -> Array:
    """Rotate so that each component is smallest where it must be zero, narrowest first."""
    spare, rotation = np.eye(loadings.shape[1]), np.empty((loadings.shape[1],) * 2)
    for component in np.argsort(used.sum(0), kind="stable"):
        outside, everywhere = loadings[~used[:, component]] @ spare, loadings @ spare
        axes = np.linalg.eigh(outside.T @ outside - 1e-6 * everywhere.T @ everywhere)[1]
        rotation[:, component], spare = spare @ axes[:, 0], spare @ axes[:, 1:]
    return np.asarray(loadings @ rotation * used)


def _face_centres(model: FactorModel, loadings: Array) -> tuple[Array, Array]:
    """Turn the components towards their fixed loadings and prior means, away from lesser modes.

    Fixed loadings also set the length of scores whose scale is unknown; those come back too.
    """
    turned, lengths = loadings.copy(), np.ones(model.latent)
    centre, prior = model.centre[:, : model.latent], model.loading_prior.factor[:, : model.latent]
    pull = centre * np.where(model.pinned, 1e3 * (prior.max() or 1), prior)
    for own in model.by_columns(np.arange(model.latent)):
        if not model.scalable[own].all():
            left, _, right = np.linalg.svd(loadings[:, own].T @ pull[:, own])
            turned[:, own] = loadings[:, own] @ left @ right
    for k in np.flatnonzero(model.pinned.any(0) & (model.score_prior.index > 0)):
        found, fixed = (np.linalg.norm(x[model.pinned[:, k], k]) for x in (turned, centre))
        lengths[k] = found / fixed
    return turned / lengths, lengths


def _likeliest(prior: PrecisionPrior, tallies: Array, squares: Array) -> Array:
    """The best of a range of precisions about the data's own, since a prior may rule that out."""
    if len(tallies) == 1:
        return np.ones(1)
    guess = np.log((tallies[1:] + 1e-9) / (squares[0, 1:] + 1e-9 * (tallies[1:] == 0)))
    logs = np.concatenate(
        [guess + np.linspace(-20, 20, 81)[:, None], np.linspace(-40, 40, 161)[:, None] + 0 * guess]
    )
    heights = np.nan_to_num(prior.log_conditional(logs, tallies, squares), nan=-np.inf)
    return np.append(1.0, np.exp(logs[heights.argmax(0), np.arange(len(guess))]))


def small_start(model: FactorModel, prior: PrecisionPrior) -> tuple[Array, Array]:
    """Loadings near their centres, from which a Hamiltonian path finds its own way."""
    loadings = model.centre + model.free * np.random.default_rng(0).normal(0, 0.3, model.free.shape)
    return loadings, _likeliest(prior, 0 * model.tallies, np.zeros((1, model.unknowns)))
