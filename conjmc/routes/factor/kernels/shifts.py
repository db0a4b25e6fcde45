"""The draw of the coefficients that columns share, such as an overall offset.

Given all else, the data pins such a coefficient far more tightly than the posterior does, since
each column's offset, each row's effect or the scores could take its place. So it is drawn together
with a shift of each of those. The fit is linear in them all, and so they are jointly normal.
"""

import numpy as np
import scipy

from conjmc.numerics import dense
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.conditionals import Moments
from conjmc.routes.factor.kernels.model import FactorModel

_RANK_TOLERANCE = 1e-6


class Shifts:
    """Direction p changes the fit as adding a vector to the loadings on `components[p]` would.

    The first ones do just that. The others add a multiple of a known score to a latent one.
    """

    def __init__(self, model: FactorModel) -> None:
        self._model, latent, shared = model, model.latent, np.flatnonzero(model.shared.any(0))
        vectors, components = list(model.shared.T[shared]), shared.tolist()
        for known in range(latent, model.free.shape[1]):
            masked = model.shared[:, shared] * model.free[:, [known]]
            vectors += list(masked.T[_independent(masked)])
            components += [known] * (len(vectors) - len(components))
        self._vectors = np.array(vectors)
        self._known = shared[_independent(model.table.fixed[:, shared - latent])]
        self._of_loadings = np.array(components)
        self._components = np.append(components, self._known.repeat(latent))
        self._places = np.eye(model.free.shape[1])[self._components]

    def __call__(
        self, design: Array, loadings: Array, tau: Array, moments: Moments, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Updates `design` and `loadings` in place, for normal data.

        Returns the loadings that give the new fit with the old design, and the gain in log density.
        """
        precision, pull = self._prior_terms(design, loadings, tau)
        vectors, components = self._all_vectors(loadings), self._components
        weighted = vectors * self._model.noise.at(tau)[:, None]
        misses = moments.cross - moments.fitted(loadings)
        pull += np.vecdot(weighted, misses[..., components].mT)
        for component in np.unique(components):
            own, grams = components == component, moments.grams[:, :, component][..., components]
            precision[:, own] += weighted[:, own] @ (grams[:, moments.which] * vectors.mT)
        amounts = dense.normal_draws(precision, pull, rng.standard_normal(pull.shape))
        equivalent = loadings + (vectors * amounts[..., None]).mT @ self._places
        self._apply(amounts, design, loadings)
        return equivalent, np.vecdot(amounts, pull - np.matvec(precision, amounts) / 2)

    def translate(
        self, design: Array, loadings: Array, tau: Array, rng: np.random.Generator
    ) -> None:
        """The same for any likelihood, along only those directions that leave the fit as it is."""
        model, components = self._model, self._components - self._model.latent
        is_steady = np.tile(~model.varying[:, : model.latent].any(0), len(self._known))
        steady = np.flatnonzero(np.append(np.ones(len(self._vectors), dtype=bool), is_steady))
        [vectors], fixed = self._all_vectors(model.centre[None]), model.table.fixed
        gram = (vectors @ vectors.T) * (fixed.T @ fixed)[np.ix_(components, components)]
        gram = gram[np.ix_(steady, steady)]
        units = gram.diagonal() ** -0.5
        null = scipy.linalg.null_space(gram * np.outer(units, units), _RANK_TOLERANCE**2)
        basis = np.eye(len(components))[:, steady] * units @ null
        precision, pull = self._prior_terms(design, loadings, tau)
        noise = rng.standard_normal((len(tau), basis.shape[1]))
        amounts = dense.normal_draws(basis.T @ precision @ basis, pull @ basis, noise)
        self._apply(amounts @ basis.T, design, loadings)

    def _all_vectors(self, loadings: Array) -> Array:
        """As (chains, directions, D)."""
        first = np.broadcast_to(self._vectors, (len(loadings), *self._vectors.shape))
        slopes = loadings[..., : self._model.latent].mT
        return np.concatenate([first, *[slopes] * len(self._known)], axis=1)

    def _prior_terms(self, design: Array, loadings: Array, tau: Array) -> tuple[Array, Array]:
        """The precision of the amounts, and the gradient of their log density at 0."""
        model, own, count = self._model, self._of_loadings, len(self._vectors)
        precision = np.zeros((len(tau), len(self._components), len(self._components)))
        factor, index = (x[:, own].T for x in vars(model.loading_prior).values())
        weighted = self._vectors * factor * tau[:, index]
        precision[:, :count, :count] = weighted @ self._vectors.T * (own[:, None] == own)
        of_loadings = np.vecdot(weighted, (model.centre[:, own] - loadings[..., own]).mT)
        gram, score_tau = design[..., self._known].mT @ design, model.score_prior.at(tau)
        of_scores = -gram[..., : model.latent] * score_tau[:, None]
        diagonal = score_tau[..., None] * np.eye(model.latent)
        precision[:, count:, count:] = np.kron(gram[:1, :, self._known], diagonal)
        return precision, np.hstack([of_loadings, of_scores.reshape(len(tau), -1)])

    def _apply(self, amounts: Array, design: Array, loadings: Array) -> None:
        count, latent = len(self._vectors), self._model.latent
        loadings += (self._vectors * amounts[:, :count, None]).mT @ self._places[:count]
        shifts = amounts[:, count:].reshape(len(design), -1, latent)
        design[..., :latent] += design[..., self._known] @ shifts


def _independent(matrix: Array) -> Array:
    """The places of some columns that span the others."""
    lengths = np.linalg.norm(matrix, axis=0)
    triangle, order = scipy.linalg.qr(
        matrix / np.where(lengths > 0, lengths, 1), mode="economic", pivoting=True
    )[1:]
    rank = np.count_nonzero(np.abs(triangle.diagonal()) > _RANK_TOLERANCE)
    return np.asarray(np.sort(order[:rank]))
