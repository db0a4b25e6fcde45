"""The coefficients that columns share, in a table with columns that are not Normal."""

import numpy as np

from conjmc.likelihoods.table import TableLikelihood, bounded
from conjmc.mcmc.kernels.blockwise import BlockwiseHMC, fresh_momenta
from conjmc.numerics import dense
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.normal_columns import NormalColumns
from conjmc.routes.factor.kernels.shifts import Shifts

_STEPS = 2
_RIDGE = 1e-12  # for covariates that repeat each other, under vague priors


class SharedStep:
    """A Hamiltonian step that changes the fit, and then a draw of all the shifts that do not."""

    def __init__(self, model: FactorModel, normal: NormalColumns) -> None:
        self._model, self._normal, self._shifts = model, normal, Shifts(model)

    def __call__(
        self,
        likelihood: TableLikelihood,
        point: tuple[Array, Array, Array],
        information: Array,
        rng: np.random.Generator,
    ) -> None:
        """Updates a `point` of design (chains, M, n), loadings and tau in place."""
        (design, loadings, tau), model = point, self._model
        fit, prior = self._normal.with_items(likelihood, design, tau), model.loading_prior.at(tau)
        directions = self._directions(design, self._normal.information(tau, information), prior)

        def density(move: Array | None, _: bool) -> tuple[Array, Array]:
            moved = loadings if move is None else loadings + np.matvec(directions, move[:, None])
            (logp, gradient), pull = fit(moved), prior * (moved - model.centre)
            logp = logp.sum(1) - np.sum(pull * (moved - model.centre), axis=(1, 2)) / 2
            return logp[:, None], bounded(np.vecmat(gradient - pull, directions).sum(1))

        hmc = BlockwiseHMC(density, lambda x: x.sum(1, keepdims=True), lambda x: x, _STEPS)
        momenta = fresh_momenta((len(tau), directions.shape[-1]), 1, rng)
        loadings += np.matvec(directions, hmc.step(momenta, rng)[0][:, None])
        self._shifts.translate(design.mT, loadings, tau, rng)

    def _directions(self, design: Array, information: Array, prior: Array) -> Array:
        """Changes (chains, D, M, coefficients) of the loadings, of about unit variance.

        Each column's own loadings make up for what they can. Else its offset would pin the slope on
        a covariate that is far from zero, such as a year.
        """
        (shared, free), identity = (self._model.shared, self._model.free), np.eye(design.shape[1])
        gram = design @ design.mT / design.shape[2]
        bends = information[..., None, None] * gram[:, None] + prior[..., None] * identity
        bends *= 1 + _RIDGE * identity
        alone = shared[..., None] * identity[:, shared.any(0)]
        own = np.where(free[..., None] & free[:, None], bends, identity)
        joint = alone - np.linalg.solve(own, free[..., None] * (bends @ alone))
        root = dense.inverse_cholesky(np.sum(joint.mT @ bends @ joint, axis=1))
        return np.asarray(joint @ root.mT[:, None])
