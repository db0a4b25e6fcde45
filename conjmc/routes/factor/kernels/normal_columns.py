"""The Normal columns of a table that has others too."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conjmc.likelihoods.table import TableLikelihood
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.conditionals import Conditionals, ScoreTerms
from conjmc.routes.factor.kernels.grouping import first_seen
from conjmc.routes.factor.kernels.items import ItemColumns
from conjmc.routes.factor.kernels.model import FactorModel, Precisions
from conjmc.routes.factor.kernels.overrelaxation import OVERRELAXATION, fresh_sd
from conjmc.routes.factor.kernels.table import Table


class NormalColumns:
    """All but the `items`; there may be none. Loadings are the whole table's, and are updated in
    place. The design is (chains, M, n). `pattern` has each row's gaps in these columns."""

    def __init__(self, model: FactorModel, items: ItemColumns) -> None:
        self._items, self.columns = items, np.setdiff1d(np.arange(len(model.free)), items.columns)
        self._model, self.pattern = model, np.zeros(len(model.table.values), dtype=int)
        self._given, self._counts = None, np.zeros(0)
        if len(self.columns):
            own = _restricted(model, self.columns)
            self._given, self.pattern = Conditionals(own, own.table), own.table.pattern
            self._counts = own.table.sizes @ own.table.counts

    def score_terms(self, loadings: Array, tau: Array) -> ScoreTerms:
        """With the scores' prior."""
        if self._given:
            return self._given.score_terms(loadings[:, self.columns], tau)
        prior = self._model.score_prior.at(tau)
        return ScoreTerms(np.zeros((len(tau), 1, *prior.shape[1:] * 2)), prior, 0 * prior[:, None])

    def draw(self, design: Array, loadings: Array, tau: Array, rng: np.random.Generator) -> Array:
        """Draw their loadings, and return `squares`."""
        cells = np.zeros(loadings.shape[:2])
        if given := self._given:
            last, moments = loadings[:, self.columns], given.moments(design.mT)
            noise = rng.normal(0, fresh_sd(OVERRELAXATION), last.shape)
            own = given.loadings_from(moments, tau, noise, last)
            loadings[:, self.columns] = own = own + OVERRELAXATION * (own - last)
            cells[:, self.columns] = given.residual_squares(design.mT, own, moments)
        return cells

    def fit(self, design: Array, loadings: Array, tau: Array) -> None:
        """Set their loadings to the conditional mean."""
        if self._given:
            last = loadings[:, self.columns]
            loadings[:, self.columns] = self._given.loadings(design.mT, tau, 0 * last, last)

    def squares(self, design: Array, loadings: Array) -> Array:
        """Each column's sum of squared residuals, or 0 if it is not Normal."""
        cells = np.zeros(loadings.shape[:2])
        if given := self._given:
            own, moments = loadings[:, self.columns], given.moments(design.mT)
            cells[:, self.columns] = given.residual_squares(design.mT, own, moments)
        return cells

    def information(self, tau: Array, of_items: Array) -> Array:
        """The data's, roughly, in every column's predictor, from that in the other columns."""
        model, by_column = self._model, np.empty((len(tau), len(self._model.free)))
        by_column[:, self._items.columns] = of_items
        by_column[:, self.columns] = model.noise.at(tau)[:, self.columns] * self._counts
        return by_column

    def with_items(
        self, likelihood: TableLikelihood, design: Array, tau: Array
    ) -> Callable[[Array], tuple[Array, Array]]:
        """From loadings to the log likelihood of each item and then of each column that is Normal,
        up to a constant, and to the gradient of the whole."""
        given, columns, others = self._given, self.columns, self._items.columns
        moments, noise = given and given.moments(design.mT), self._model.noise.at(tau)[:, columns]
        rows, logs = design.astype(likelihood.dtype, order="C"), self._items.auxiliary.of(tau)

        def density(loadings: Array) -> tuple[Array, Array]:
            gradient, own = np.empty(loadings.shape), loadings[:, columns]
            logp, gradient[:, others], _ = likelihood.by_item(loadings[:, others], rows, logs, True)
            if given and moments:
                logp = np.hstack(
                    [logp, noise * given.residual_squares(design.mT, own, moments) / -2]
                )
                gradient[:, columns] = noise[..., None] * (moments.cross - moments.fitted(own))
            return logp, gradient

        return density

    def log_likelihood(self, design: Array, loadings: Array, tau: Array) -> Array:
        if not self._given:
            return np.zeros(len(tau))
        noise, cells = self._model.noise.at(tau), self.squares(design, loadings)
        of_noise = np.log(noise[:, self.columns]) @ self._counts
        return np.asarray(of_noise - np.vecdot(noise, cells)) / 2


def _restricted(model: FactorModel, columns: Array) -> FactorModel:
    def cut(precisions: Precisions) -> Precisions:
        return Precisions(precisions.factor[columns], precisions.index[columns])

    table = model.table
    first, which = first_seen(counts := table.counts[:, columns])
    values, scatter = table.values[:, columns], table.scatter[columns]
    return replace(
        model,
        table=Table(values, table.fixed, which[table.pattern], counts[first], scatter),
        free=model.free[columns],
        centre=model.centre[columns],
        loading_prior=cut(model.loading_prior),
        noise=cut(model.noise),
        shared=np.broadcast_to(model.shared, model.free.shape)[columns],
    )
