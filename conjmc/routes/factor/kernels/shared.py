"""The coefficients that columns share, in a table with columns that are not Normal."""

import numpy as np

from conjmc.likelihoods.table import TableLikelihood, bounded
from conjmc.mcmc.kernels.blockwise import BlockwiseHMC, fresh_momenta
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.normal_columns import NormalColumns
from conjmc.routes.factor.kernels.shifts import Shifts

_STEPS = 2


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
        fit, shared = self._normal.with_items(likelihood, design, tau), model.shared
        prior = model.loading_prior.at(tau) * (shared != 0)
        curvature = np.sum(
            (prior + self._normal.precisions(design, tau, information)) * shared**2, 1
        )
        directions = shared / np.sqrt(np.where(curvature > 0, curvature, 1))[:, None]

        def density(move: Array | None, _: bool) -> tuple[Array, Array]:
            moved = loadings if move is None else loadings + directions * move[:, None]
            (logp, gradient), pull = fit(moved), prior * (moved - model.centre)
            logp = logp.sum(1) - np.sum(pull * (moved - model.centre), axis=(1, 2)) / 2
            return logp[:, None], bounded(np.sum((gradient - pull) * directions, axis=1))

        hmc = BlockwiseHMC(density, lambda x: x.sum(1, keepdims=True), lambda x: x, _STEPS)
        loadings += directions * hmc.step(fresh_momenta(curvature.shape, 1, rng), rng)[0][:, None]
        self._shifts.translate(design.mT, loadings, tau, rng)
