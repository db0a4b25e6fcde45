"""Quantities that no rotation, reflection or reordering of the components changes."""

import numpy as np

from conjmc.arrays import Array
from conjmc.factors.model import FactorModel


def invariants(model: FactorModel, loadings: Array, u: Array, most: int) -> dict[str, Array]:
    """For some evenly spaced columns: each one's common variance, its covariance with one far
    from it, and its noise. Each is (draws, columns)."""
    width = len(model.free)
    columns = np.linspace(0, width - 1, min(most, width)).astype(int)
    spread = model.score_prior.at(u)[:, None] ** -0.5
    own, far = (
        loadings[:, at, : model.latent] * spread for at in (columns, (columns + width // 2) % width)
    )
    _, distinct = np.unique(model.noise.index[columns], return_index=True)
    return {
        "common_variance": np.vecdot(own, own),
        "covariance": np.vecdot(own, far),
        "log_noise_precision": np.log(u[:, model.noise.index[columns[distinct]]]),
    }


def other_invariants(model: FactorModel, loadings: Array, u: Array, most: int) -> Array:
    """What can stick while the implied covariances mix, as (draws, quantities): offsets, loadings
    that cannot be rescaled freely, and the priors' precisions, sorted to lose their order."""
    latent, prior = model.latent, model.loading_prior.index
    unturned = np.append(~model.scalable, np.ones(prior.shape[1] - latent, dtype=bool))
    columns, components = (_spaced(x, most) for x in np.nonzero(model.free & unturned))
    found = [loadings[:, columns, components]]
    for index in (model.score_prior.index, prior[:, :latent], prior[:, latent:]):
        own = _spaced(np.setdiff1d(index, 0), 16 * most)
        found.append(np.log(_spaced(np.sort(u[:, own]).T, most).T))
    return np.hstack(found)


def _spaced(values: Array, most: int) -> Array:
    return np.asarray(values[np.linspace(0, len(values) - 1, min(most, len(values))).astype(int)])
