"""Quantities that no rotation, reflection or reordering of the components changes."""

from dataclasses import dataclass

import numpy as np

from conjmc.numerics.arrays import Array, evenly_spaced
from conjmc.routes.factor.kernels.model import FactorModel


@dataclass(frozen=True)
class Selection:
    """Evenly spaced picks from a model.

    Each of the `columns` has one `far` from it, and `noise` has their places in tau. `unrotated`
    are the columns and components of some offsets, and of loadings that cannot be rescaled freely.
    `scales` has sets of the priors' precisions, each with the ranks that are picked from it.
    """

    model: FactorModel
    columns: Array
    far: Array
    noise: Array
    unrotated: tuple[Array, ...]
    scales: list[tuple[Array, Array]]

    @classmethod
    def of(cls, model: FactorModel, most: int) -> "Selection":
        width, latent, prior = len(model.free), model.latent, model.loading_prior.index
        columns = evenly_spaced(width, most)
        _, distinct = np.unique(model.noise.index[columns], return_index=True)
        sets = [
            _spaced(np.setdiff1d(index, 0), 16 * most)
            for index in (model.score_prior.index, prior[:, :latent], prior[:, latent:])
        ]
        normal = [model.noise.index, model.score_prior.index, prior.ravel()]
        rest = np.setdiff1d(np.arange(1, model.unknowns), np.concatenate(normal))
        sets += list(_spaced(rest, most)[:, None])
        picks = (np.nonzero(x) for x in (model.free & unrotated(model), model.normal & ~model.free))
        return cls(
            model,
            columns,
            (columns + width // 2) % width,
            model.noise.index[columns[distinct]],
            tuple(
                np.append(*(_spaced(x, most) for x in pair)) for pair in zip(*picks, strict=True)
            ),
            [(scales, evenly_spaced(len(scales), most)) for scales in sets],
        )

    def implied(self, loadings: Array, tau: Array) -> dict[str, Array]:
        """Each column's common variance, its covariance with the far one, and its noise."""
        sd = self.model.score_prior.at(tau)[:, None] ** -0.5
        near, far = (loadings[:, at, : self.model.latent] * sd for at in (self.columns, self.far))
        return {
            "common_variance": np.vecdot(near, near),
            "covariance": np.vecdot(near, far),
            "log_noise_precision": np.log(tau[:, self.noise]),
        }

    def others(self, loadings: Array, tau: Array) -> list[Array]:
        """What can stick while those mix. The precisions are sorted, to lose their order."""
        ranked = (np.log(np.sort(tau[:, scales])[:, ranks]) for scales, ranks in self.scales)
        return [loadings[:, self.unrotated[0], self.unrotated[1]], *ranked]


def profiles(model: FactorModel, loadings: Array, tau: Array, columns: Array | slice) -> Array:
    """What could differ between two modes in these columns, as (draws, columns, quantities).

    They are the variance from each block of components, the covariance with an arbitrary sum of all
    columns, the noise, and the loadings that no rotation changes.
    """
    latent, noise = model.latent, model.noise
    scaled = loadings[..., :latent] * model.score_prior.at(tau)[:, None] ** -0.5
    chosen = scaled[:, columns]
    return np.concatenate(
        [
            chosen**2 @ model.in_block,
            chosen @ (model.probe_weights @ scaled)[..., None],
            np.log(tau[:, noise.index[columns], None]),
            loadings[:, columns][..., unrotated(model)],
        ],
        axis=-1,
    )


def unrotated(model: FactorModel) -> Array:
    """Which components, known ones included, have loadings that no rotation changes."""
    return np.append(~model.scalable, np.ones(model.free.shape[1] - model.latent, dtype=bool))


def _spaced(values: Array, most: int) -> Array:
    return np.asarray(values[evenly_spaced(len(values), most)])
