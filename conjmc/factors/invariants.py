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
    columns, components = (_spaced(x, most) for x in np.nonzero(model.free & _unturned(model)))
    found = [loadings[:, columns, components]]
    for index in (model.score_prior.index, prior[:, :latent], prior[:, latent:]):
        own = _spaced(np.setdiff1d(index, 0), 16 * most)
        found.append(np.log(_spaced(np.sort(u[:, own]).T, most).T))
    return np.hstack(found)


def profiles(model: FactorModel, loadings: Array, u: Array, columns: Array | slice) -> Array:
    """What could differ between two modes in these columns, as (draws, columns, quantities).

    They are the variance from each block of components, the covariance with an arbitrary sum of all
    columns, the noise, and the loadings that no rotation changes.
    """
    latent, noise = model.latent, model.noise
    scaled = loadings[..., :latent] * model.score_prior.at(u)[:, None] ** -0.5
    own = scaled[:, columns]
    return np.concatenate(
        [
            own**2 @ model.in_block,
            own @ (model.mixture @ scaled)[..., None],
            np.log(u[:, noise.index[columns], None]),
            loadings[:, columns][..., _unturned(model)],
        ],
        axis=-1,
    )


def _unturned(model: FactorModel) -> Array:
    return np.append(~model.scalable, np.ones(model.free.shape[1] - model.latent, dtype=bool))


def _spaced(values: Array, most: int) -> Array:
    return np.asarray(values[np.linspace(0, len(values) - 1, min(most, len(values))).astype(int)])
