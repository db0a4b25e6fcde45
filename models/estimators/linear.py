"""scikit-learn estimators for the Gaussian latent models, with uncertainty and missing cells."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import scipy
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score

from conjmc.models.builders.latent import for_both_views
from conjmc.models.estimators import lazy
from conjmc.models.estimators.algebra import association, rotation
from conjmc.models.estimators.algebra.factor_draws import FactorDraws
from conjmc.models.estimators.algebra.prediction import LinearPrediction
from conjmc.models.estimators.fitting import direct_effects
from conjmc.models.estimators.full.components import with_free_axes
from conjmc.models.estimators.intervals import normal_interval
from conjmc.models.estimators.latent import LatentEstimator
from conjmc.models.estimators.selection.choice import RequestedSizes
from conjmc.models.estimators.specification import NoiseKind, Specification
from conjmc.models.estimators.training_data import TrainingData
from conjmc.models.estimators.view_reader import Count, row_weights
from conjmc.numerics.arrays import Array
from conjmc.numerics.dense import nearest_rotation


class PPCA(LatentEstimator):
    """Bayesian probabilistic PCA, or factor analysis with ``noise="diagonal"``.

    Parameters
    ----------
    n_components : int or "auto"
        "auto" takes the number that has the most evidence, up to 40.
    noise : {"auto", "full", "shared", "per_view", "diagonal"}
        A full covariance in each view, or one level in all, for each view or for each column.
        "auto" takes one of the last two where that factor model fits, and otherwise "full". For
        `PPCA` and `SupervisedPCA` with a given `n_components`, it is "per_view".
    standardize : bool
        Measure each column in its own standard deviations. Results are in the data's units anyway.
    relevance : bool
        In a factor model, let each component's loadings have a scale of their own. Without it,
        data with far more columns than rows gets inflated loadings.
    rotation : {None, "varimax"}
        By default the components are principal axes.
    draws, tune, chains : int
        As in `conjmc.sample`. By default there are 500 draws, thinned to 10 MB or to 100 in all.
    predictive_draws : int
        How many draws of the slopes give the standard deviation of a prediction.
    random_state : int, RandomState or Generator, optional

    Attributes
    ----------
    components_ : ndarray, shape (K, D)
        Mean aligned loadings, in the data's units, in order of variance. The cubes of each row,
        standardised and weighted towards early columns, have a positive sum.
    loadings_ : DataFrame, shape (D, K)
        The same, with labels.
    mean_, noise_variance_ : ndarray, shape (D,)
    explained_variance_ratio_ : ndarray, shape (K,)
        Each component's share of the total variance, after any standardising.
    explained_variance_by_view_ : DataFrame
        The share of each view's variance, for shared and private components.
    n_components_ : int
    noise_ : str
        The kind of noise that was fitted.
    model_ : pymc.Model
        The model of the columns that are not constant: the builder's, unless the noise is full.
        After a fit to Dask data, it has a few weighted rows with the same likelihood as the data.
    idata_ : DataTree
        Draws of its parameters, without the scores, and without any Dask data. Loadings are
        aligned. With full noise, both are made when they are first read.
    """

    __module__ = "conjmc.models"  # the path that pickles name

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def _quantities(self, columns: FactorDraws) -> dict[str, Callable[[], Array]]:
        quantities = super()._quantities(columns)
        if self.noise_ == "full":
            quantities["components_"] = lambda: with_free_axes(columns, self._stacking.unit).mT
        return quantities


class _Regressor(MultiOutputMixin, RegressorMixin, LatentEstimator):  # type: ignore[misc]
    """Two views, of which the second is predicted from the first."""

    _direct_effects: Array | float = 0.0

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the predictive mean of `y` given each row's observed cells.

        Parameters
        ----------
        X : array_like, shape (N, D)
        return_std : bool
            Also return the standard deviation of a new observation, with the uncertainty of the
            scores and of the parameters.
        """
        if inputs := self._lazy_inputs(X):
            return lazy.by_blocks(partial(self._light().predict, return_std=return_std), inputs)
        table = self._table(X, None)
        mean = self._targets.mean(table).reshape(-1, *self._y_shape)
        if not return_std:
            return mean
        assert self._slopes is not None
        std = self._slopes.std(self._targets, table, self.predictive_draws)
        return mean, std.reshape(mean.shape)

    def predict_interval(self, X: Any, probability: float = 0.9) -> tuple[Array, Array]:
        """Return lower and upper bounds for a new observation of `y`."""
        mean, std = self.predict(X, return_std=True)
        return normal_interval(mean, std, probability)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² of the predictions, over the observed cells, averaged over the targets."""
        if y is None:
            raise ValueError("`score` needs `y`.")
        if inputs := self._lazy_inputs(X, y, sample_weight=sample_weight):
            light = self._light()
            light._read_dummy_rows(inputs, reset=False)
            return lazy.r_squared(light.predict, inputs, light._order(1, y))
        actual = self._tables(X, y)[1]
        predicted, seen = self.predict(X).reshape(actual.shape), ~np.isnan(actual)
        if not seen.any():
            raise ValueError("`y` has no observed value to score.")
        weights = row_weights(sample_weight, X, len(actual))
        scores = [
            r2_score(actual[rows, j], predicted[rows, j], sample_weight=weights[rows])
            for j, rows in enumerate(seen.T)
            if rows.any()
        ]
        return float(np.mean(scores))

    def _allow_for_choice(self, data: TrainingData, chosen: Specification) -> None:
        self._direct_effects = direct_effects(data, chosen, self._targets.weights)

    def _coefficients(self) -> Array:
        assert self._slopes is not None
        draws = self._slopes.product()
        errors = scipy.special.ndtri((np.arange(len(draws)) + 0.5) / len(draws))
        draws += np.random.default_rng(0).permutation(errors)[:, None, None] * self._direct_effects
        return draws.reshape(len(draws), *self._y_shape, -1)

    def _quantities(self, columns: FactorDraws) -> dict[str, Callable[[], Array]]:
        y = columns[self._stacking.views[1]]
        return super()._quantities(columns) | {
            "y_components_": lambda: y.loadings[..., : self._structure.n_shared].mT,
            "y_noise_variance_": lambda: y.noise_sd**2,
            "coef_": self._coefficients,
        }

    def _summarise(self, columns: FactorDraws, directions: Sequence[Array]) -> None:
        super()._summarise(columns, directions)
        (x, y), joint = self._stacking.views, self._predictives[-1]
        variances = np.diag(joint.covariance(y, y))
        self._targets = LinearPrediction.of(
            self._predictives[0], joint.mean[y], joint.covariance(x, y), variances
        )
        self.coef_ = self._targets.weights.T.reshape(*self._y_shape, -1)
        self.intercept_ = self._targets.intercept.reshape(self._y_shape)[()]


class SupervisedPCA(_Regressor):
    """Regression through components that explain both `X` and `y`.

    Parameters and attributes are those of `PPCA`, and the following.

    Attributes
    ----------
    coef_, intercept_ : ndarray, shapes (D,) and (), or (T, D) and (T,) if `y` is a table
        A complete row's prediction is ``row @ coef_.T + intercept_``.
    y_components_ : ndarray, shape (K, T)
    y_noise_variance_ : ndarray, shape (T,)
    """

    __module__ = "conjmc.models"

    def _private_counts(self) -> Sequence[Count]:
        return 0, 0


class _WithPrivate(_Regressor):
    """Two views, with components that only one of them has."""

    def __init__(
        self,
        n_components: Count = "auto",
        n_private: Any = "auto",
        *,
        noise: NoiseKind = "auto",
        standardize: bool = True,
        relevance: bool = True,
        rotation: Literal["varimax"] | None = None,
        draws: int | None = None,
        tune: int | None = None,
        chains: int = 4,
        predictive_draws: int = 200,
        random_state: Any = None,
    ) -> None:
        # scikit-learn reads the parameters from the signature, so they cannot be inherited.
        super().__init__(
            n_components,
            noise=noise,
            standardize=standardize,
            relevance=relevance,
            rotation=rotation,
            draws=draws,
            tune=tune,
            chains=chains,
            predictive_draws=predictive_draws,
            random_state=random_state,
        )
        self.n_private = n_private


class PLS(_WithPrivate):
    """Bayesian partial least squares: `SupervisedPCA`, with components that only `X` has.

    The data tell at most one shared component for each target from the private ones. Those come
    first; any further "shared" components are the strongest of the rest, with no loading on `y`.
    Parameters and attributes are those of `SupervisedPCA`, and the following.

    Parameters
    ----------
    n_components, n_private : int or "auto"
        The numbers of shared and of private components. "auto" gives at least two shared ones, so
        that the scores make a map.

    Attributes
    ----------
    vip_ : ndarray, shape (D,)
        Variable importance in the projection on the identified components: the length of a
        feature's covariance with the targets, after any standardising. Its mean square is 1.
    n_private_, n_identified_ : int
    """

    __module__ = "conjmc.models"

    def _private_counts(self) -> Sequence[Count]:
        return self.n_private, 0

    def _request(self, data: TrainingData) -> RequestedSizes:
        request = super()._request(data)
        # Two shared components make a map of the scores.
        return replace(request, least_shared=2, may_rotate=not request.is_sized)

    def _groups(self, columns: FactorDraws) -> list[slice]:
        targets, n_shared = np.r_[self._stacking.modelled(1)], self._structure.modelled.n_shared
        self.n_identified_ = min(n_shared, len(targets))
        if self.n_identified_ < n_shared:
            rotation.isolate_targets(columns.loadings[..., :n_shared], targets)
        return [slice(0, self.n_identified_), slice(self.n_identified_, self._structure.n_total)]

    def _quantities(self, columns: FactorDraws) -> dict[str, Callable[[], Array]]:
        return super()._quantities(columns) | {"vip_": lambda: self._importance(columns.loadings)}

    def _importance(self, loadings: Array) -> Array:
        identified = loadings[..., : self.n_identified_] / self._stacking.unit[:, None]
        return association.importance(*(identified[:, view] for view in self._stacking.views))

    def _summarise(self, columns: FactorDraws, directions: Sequence[Array]) -> None:
        super()._summarise(columns, directions)
        # The mean of the draws' own would credit an idle feature with its uncertainty.
        self.vip_ = self._importance(columns.loadings.mean(axis=0, keepdims=True))[0]
        self.n_private_ = self._structure.n_private[0]


class CCA(_WithPrivate):
    """Bayesian canonical correlation analysis: both views have private components.

    The shared components are in order of canonical correlation, which is the order of the
    variance that each view explains in the other's variate.
    Parameters and attributes are those of `SupervisedPCA`, and the following.

    Parameters
    ----------
    n_components : int or "auto"
        The number of shared components.
    n_private : int, "auto" or a pair of these
        The number that each view has to itself.

    Attributes
    ----------
    canonical_correlations_ : ndarray, shape (K,)
        Posterior means, largest first.
    n_private_ : pair of int
    """

    __module__ = "conjmc.models"
    _finds_rank = True

    def transform(self, X: Any, y: Any = None, *, return_std: bool = False) -> Any:
        """Return each view's shared scores, from that view alone.

        Unless `rotation` is set, they lie along that view's canonical directions.

        Returns
        -------
        x_scores[, y_scores][, x_std[, y_std]] : ndarray, shape (N, K)
            Those of `y` if it is given; standard deviations with `return_std`.
        """
        if inputs := self._lazy_inputs(X, y):
            return lazy.by_blocks(partial(self._light().transform, return_std=return_std), inputs)
        views = list(zip(self._scores, self._tables(X, y), strict=False))
        results = [scores.mean(table) for scores, table in views]
        results += [scores.std(table) for scores, table in views if return_std]
        return tuple(results) if len(results) > 1 else results[0]

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit, and return the scores of both views, as scikit-learn's `CCA` does."""
        return self.fit(X, y).transform(X, y)

    def _private_counts(self) -> Sequence[Count]:
        return for_both_views(self.n_private)

    def _request(self, data: TrainingData) -> RequestedSizes:
        request, widths = super()._request(data), data.widths
        if (request.n_shared or 0) > min(widths):
            raise ValueError(
                f"Too many components: n_components = {self.n_components}, but "
                f"`{'Xy'[int(np.argmin(widths))]}` has only {min(widths)} column(s) to correlate."
            )
        return replace(request, most_shared=min(widths))

    def _canonical_directions(self, loadings: Array) -> tuple[Array, Array]:
        """Return each view's canonical directions, from the mean loadings in the data's units."""
        shared = loadings[:, : self._structure.n_shared]
        views = zip(self._stacking.views, self._predictives, strict=False)
        x, y = (shared[span].T @ given.weights(shared[span]) for span, given in views)
        return association.canonical_directions(x, y)

    def _order_shared(self, loadings: Array) -> None:
        mean = loadings.mean(axis=0) * self._stacking.unit[:, None]
        between = np.add(*self._canonical_directions(mean))
        shared = loadings[..., : self._structure.n_shared]
        rotation.rotate(shared, nearest_rotation(between.T))

    def _score_directions(self, loadings: Array) -> Sequence[Array]:
        return () if self.rotation else self._canonical_directions(loadings.mean(axis=0))

    def _quantities(self, columns: FactorDraws) -> dict[str, Callable[[], Array]]:
        correlations = self._correlations
        assert correlations is not None
        return super()._quantities(columns) | {"canonical_correlations_": lambda: correlations}

    def _summarise(self, columns: FactorDraws, directions: Sequence[Array]) -> None:
        super()._summarise(columns, directions)
        self.n_private_ = self._structure.n_private
