"""Moves that shift an item's levels or cutpoints, and leave its likelihood as it is."""

import numpy as np

from conjmc.mcmc.kernels.metropolis import accepts
from conjmc.numerics import dense
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.items import ItemColumns
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.precisions import PrecisionPrior


class Levels:
    """`shiftable` (items, M) is where all of a softmax's levels can take the same addition."""

    def __init__(
        self, model: FactorModel, prior: PrecisionPrior, items: ItemColumns, shiftable: Array
    ) -> None:
        self._model, self._prior, self._items, self._shiftable = model, prior, items, shiftable
        likelihood, located, latent = items.likelihood, items.auxiliary.located, model.latent
        self._by_item = np.eye(likelihood.count)[likelihood.item_of].T
        self._located = np.flatnonzero(located >= 0)
        self._rated = items.columns[located[self._located]]
        # The other columns take up a shift of the scores in their offsets.
        self._offsets = model.free[:, latent:] & np.all(model.table.fixed == 1, axis=0)
        self._offsets &= self._offsets.cumsum(1) == 1
        self._offsets[self._rated] = False
        can_follow = self._offsets.any(1)
        can_follow[self._rated] = True
        self._movable = np.all(can_follow[:, None] | ~model.used[:, :latent], axis=0)

    def row_curvature(self, loadings: Array, information: Array) -> Array:
        """The items' mean curvature (chains, K, K) in a row's scores, from that in each column."""
        likelihood, slopes = self._items.likelihood, loadings[..., : self._model.latent]
        weights = information[:, None] / likelihood.rows
        if likelihood.shifts.any():
            totals = self._by_item @ weights + 1e-300
            means = self._by_item @ (weights * slopes) * (likelihood.shifts[:, None] / totals)
            levels = self._by_item.sum(1, keepdims=True)
            slopes = slopes - means[:, likelihood.item_of]
            weights = weights * (levels / (levels - likelihood.shifts[:, None]))[likelihood.item_of]
        return np.asarray(slopes.mT @ (weights * slopes))

    def shift(self, design: Array, loadings: Array, tau: Array, rng: np.random.Generator) -> None:
        """Updates all three in place. The design is (chains, M, n)."""
        model, columns = self._model, self._items.columns
        if self._shiftable.any():
            prior = model.loading_prior.at(tau)[:, columns]
            precision = np.where(self._shiftable, self._by_item @ prior, np.inf)
            pull = self._by_item @ (prior * (model.centre - loadings)[:, columns])
            amounts = pull / precision + rng.standard_normal(pull.shape) / np.sqrt(precision)
            loadings[:, columns] += amounts[:, self._items.likelihood.item_of]
        if len(self._located) and self._movable.any():
            self._translate(design, loadings, tau, rng)

    def _translate(
        self, design: Array, loadings: Array, tau: Array, rng: np.random.Generator
    ) -> None:
        """Add a vector to every row's scores, as `Expansion` does where all columns have offsets.

        It is proposed from the normal priors, and accepted by that of the cutpoints.
        """
        model, latent, moved = self._model, self._model.latent, np.flatnonzero(self._movable)
        slopes, of_scores = loadings[..., moved], model.score_prior.at(tau)[:, moved]
        of_offsets = model.loading_prior.at(tau)[..., latent:] * self._offsets
        precision = slopes.mT @ (of_offsets.sum(-1, keepdims=True) * slopes)
        precision += model.table.rows * of_scores[..., None] * np.eye(len(moved))
        pull = np.vecmat(np.vecdot(of_offsets, (loadings - model.centre)[..., latent:]), slopes)
        pull -= of_scores * design[:, moved].sum(-1)
        amounts = dense.normal_draws(precision, pull, rng.standard_normal(pull.shape))[..., None]
        changes, places = (slopes @ amounts)[..., 0], self._items.auxiliary.places[self._located]
        logs = np.log(tau[:, places])
        tried = np.stack([logs, logs + changes[:, self._rated]])
        before, after = self._prior.only(places, tau).log_prior(tried).sum(-1)
        is_taken = accepts(after - before, rng)[:, None]
        design[:, moved] += amounts * is_taken[..., None]
        loadings[..., latent:] -= (changes * is_taken)[..., None] * self._offsets
        tau[:, places] = np.where(is_taken, np.exp(tried[1]), tau[:, places])
