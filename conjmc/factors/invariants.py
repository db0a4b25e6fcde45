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
