"""`PLSDA`, the scikit-learn classifier."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from conjmc.cluster import is_lazy
from conjmc.data.codes import GAP
from conjmc.data.labels import Coord
from conjmc.models.builders.blocks import Structure
from conjmc.models.estimators import fitting, lazy
from conjmc.models.estimators.algebra import association, rotation
from conjmc.models.estimators.algebra.factor_draws import FactorDraws
from conjmc.models.estimators.algebra.row_stats import RowStats
from conjmc.models.estimators.discriminant import sampler, softmax
from conjmc.models.estimators.discriminant.components import Covariance
from conjmc.models.estimators.discriminant.regression import Axes, Regression, pymc_model
from conjmc.models.estimators.full.components import Components
from conjmc.models.estimators.full.sampler import Settings
from conjmc.models.estimators.latent import LatentEstimator
from conjmc.models.estimators.sampling import add_data
from conjmc.models.estimators.selection.choice import RequestedSizes, choose
from conjmc.models.estimators.training_data import TrainingData
from conjmc.models.estimators.view_reader import Count, row_weights
from conjmc.models.inputs.arrays import as_flag
from conjmc.models.inputs.classes import read_classes, read_labels
from conjmc.numerics.arrays import Array
from conjmc.numerics.parallel import one_blas_thread
from conjmc.results.tree import Labels

_LEAST_ROWS = 3


class PLSDA(ClassifierMixin, LatentEstimator):  # type: ignore[misc]
    """Bayesian discriminant analysis: a softmax regression, with components as in `PLS`.

    `X` is Normal with a full covariance, and the class is a softmax regression on `X`, under a
    ridge prior whose scale has the most evidence. The first components are the principal axes of
    the logits, of which there is one fewer than the classes. Any others are the strongest of what
    those leave in `X`, and say nothing more of the class.

    Parameters
    ----------
    n_components, n_private : int or "auto"
        The numbers of scores, and of further components of `X`. They say what is reported, and do
        not change the predictions, which use every direction that bears on the class, even if
        `transform` gives fewer. So there is nothing to tune. "auto" gives all those, and at least
        two.
    standardize : bool
        Measure each column in its own standard deviations. Results are in the data's units anyway.
    calibrate : bool
        Sharpen the probabilities if cross-validation finds them too cautious, as it does when
        the classes lie far apart. Without it they are the posterior predictive's.
    draws, tune, chains : int
        As in `conjmc.sample`. By default there are 500 draws, thinned if they are large.
    predictive_draws : int
        How many draws the probabilities average over.
    random_state : int, RandomState or Generator, optional

    Attributes
    ----------
    classes_ : ndarray, shape (C,)
        The labels that occur in `y`, sorted.
    coef_, intercept_ : ndarray, shapes (C, D) and (C,), or (1, D) and (1,) for two classes
        Posterior means of the logits' slopes and offsets; of the second class's log odds, for two.
    sharpening_ : float
        The power to which the probabilities are raised before they are normalised; at least 1.
        For a row with gaps, that is done for each value that they may hold.
    components_, loadings_, mean_, noise_variance_, explained_variance_ratio_
        As in `PPCA`. The last class's logit rises along the components that bear on the class.
    explained_variance_by_view_ : DataFrame
        Each component's share of `X`, and of the classes' indicators in the rows of the fit.
    vip_ : ndarray, shape (D,)
        The length of a feature's covariance with the indicators, through the components. Its mean
        square is 1.
    n_components_, n_private_, n_identified_ : int
        The last is the number of components that bear on the class.
    model_ : pymc.Model
        The regression of the class on `x`, which holds `X` with each gap at its conditional mean.
        Its slopes `w` are on the principal scores of `x`, and `y` holds places among `classes_`.
    idata_ : DataTree
        Draws of its parameters.
    """

    __module__ = "conjmc.models"  # the path that pickles name
    noise, relevance, rotation = "full", False, None  # no choices here

    def __init__(
        self,
        n_components: Count = "auto",
        n_private: Count = "auto",
        *,
        standardize: bool = True,
        calibrate: bool = True,
        draws: int | None = None,
        tune: int | None = None,
        chains: int = 4,
        predictive_draws: int = 1000,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.n_private = n_private
        self.standardize = standardize
        self.calibrate = calibrate
        self.draws = draws
        self.tune = tune
        self.chains = chains
        self.predictive_draws = predictive_draws
        self.random_state = random_state

    @one_blas_thread()
    def predict_proba(self, X: Any) -> Any:
        """Return the probability of each of `classes_`, given each row's observed cells."""
        if inputs := self._lazy_inputs(X):
            return lazy.by_blocks(self._light().predict_proba, inputs)
        table, given = self._table(X, None), self._predictives[0]
        return self._regression.probabilities(table, given, self.predictive_draws, self.sharpening_)

    def predict(self, X: Any) -> Any:
        """Return each row's most probable class."""
        places = self.predict_proba(X).argmax(axis=1)
        if is_lazy(places):
            return places.map_blocks(self.classes_.take, dtype=self.classes_.dtype)
        return self.classes_[places]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the rows with a class that `predict` gets right."""
        if y is None:
            raise ValueError("`score` needs `y`.")
        _require_in_memory("score", X, y)
        predicted = self.predict_proba(X).argmax(axis=1)
        codes, labels = read_labels(y, X, len(predicted))
        if not labels:
            raise ValueError("`y` has no observed value to score.")
        weights = row_weights(sample_weight, X, len(codes))
        places, seen = Coord(pd.Index(self.classes_)).locate(labels), codes != GAP
        return float(np.average(places[codes[seen]] == predicted[seen], weights=weights[seen]))

    def get_covariance(self) -> Array:
        """Return the posterior mean of the covariance of the columns of `X`."""
        check_is_fitted(self)
        return self._predictives[0].covariance(slice(None), slice(None)) / (1 + 1 / self._n_rows)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        as_flag("calibrate", self.calibrate)

    def _private_counts(self) -> Sequence[Count]:
        return (self.n_private,)

    def _fit(self, X: Any, y: Any, rng: np.random.Generator) -> None:
        _require_in_memory("fit", X, y)
        [view] = self._read(X, None, reset=True)
        if y is None:
            raise ValueError("PLSDA requires y to be passed, but the target y is None.")
        codes, self.classes_ = read_classes(y, X, len(view.table))
        data = TrainingData([view], self.standardize)
        self._labels, self._stacking, self._full = [view.columns], data.stacking, None
        self.noise_, request, stacking = self.noise, self._request(data), data.stacking
        if data.n_rows < _LEAST_ROWS:
            raise ValueError(f"A fit needs {_LEAST_ROWS} rows, but n_samples = {data.n_rows}.")
        rows = data.standardised()
        covariance = Covariance.of(rows, completions := rows.completions(rng), rng)
        self._n_rows = covariance.scatter.count
        self._structure = self._sizes(request, data, rows.stats(completions))

        given = covariance.predictive.rescaled(stacking.varying, stacking.mean, stacking.unit)
        kept = (codes != GAP) & ~np.isnan(view.table).all(axis=1)
        if absent := np.delete(self.classes_, codes[kept]).tolist():
            raise ValueError(f"`X` is all missing in every row of the class {absent[0]!r}.")
        table, codes = given.filled(view.table[kept]), codes[kept]
        self._regress(table, codes, rng)
        found = self._components(covariance, rng)
        self._take(found)
        self._keep(found.columns)
        self._summarise(found.columns, ())
        self._relate_to_classes(table, codes, found.columns)

    def _sizes(self, request: RequestedSizes, data: TrainingData, stats: RowStats) -> Structure:
        [width], [n_private] = data.widths, request.n_private
        most = min(width, data.n_rows - 2 - (n_private or 0))
        n_shared = request.n_shared or max(min(max(len(self.classes_) - 1, 2), most), 1)
        if n_private is None:
            unscaled = data.stacking.unit[data.stacking.varying] ** -2
            request = replace(request, n_shared=n_shared)
            choice = choose(stats, [slice(None)], request, True, unscaled, may_be_full=True)
            [n_private] = choice.structure.n_private
        structure = Structure(n_shared, (n_private,))
        # The class is a second column, to go with a lone one.
        structure.check_fits(data.n_rows, 2 if width == n_shared == 1 else width)
        self.n_private_ = n_private
        return structure

    def _settings(self, size: int) -> Settings:
        return fitting.settings_of({k: getattr(self, k) for k in ("draws", "tune", "chains")}, size)

    def _regress(self, table: Array, codes: Array, rng: np.random.Generator) -> None:
        """Fit the classes of a complete table."""
        axes = Axes.of(table, self._stacking.unit)
        indicators = np.eye(len(self.classes_)).take(codes, axis=1)
        posterior, mode = softmax.of_most_evidence(axes.scores(table), axes.variances, indicators)
        settings = self._settings(mode.size)
        run = sampler.draw(posterior, mode, settings, self.classes_.tolist(), rng)
        self.sharpening_ = sampler.sharpening(run, rng) if self.calibrate else 1.0

        spare = settings.draws * settings.chains // self.predictive_draws
        kept = np.s_[:, :: max(min(settings.stride, spare), 1)]
        slopes = np.ascontiguousarray(run.slopes[kept])
        self._regression = Regression(axes, slopes.reshape(-1, *slopes.shape[2:]))
        self.model_ = pymc_model(table, codes, axes, posterior.sd, self._labels[0], self.classes_)
        groups = {
            "posterior": {"w": slopes[..., :-1].mT, "intercept": slopes[..., -1]},
            "sample_stats": {name: values[kept] for name, values in run.stats.items()},
        }
        labels = Labels.of(self.model_)
        self.idata_ = xr.DataTree.from_dict(
            {name: labels.dataset(arrays, ["chain", "draw"]) for name, arrays in groups.items()}
        )
        add_data(self.idata_, self.model_)

        mean = self._reported(self._regression.slopes.mean(axis=0))
        self.coef_ = self._regression.on_columns(mean)
        self.intercept_ = mean[:, -1] - self.coef_ @ axes.centre

    def _reported(self, slopes: Array) -> Array:
        """As scikit-learn has them, two classes have one row of slopes."""
        return np.diff(slopes, axis=-2) if len(self.classes_) == 2 else slopes

    def _components(self, covariance: Covariance, rng: np.random.Generator) -> Components:
        stacking, structure = self._stacking, self._structure
        settings = self._settings(len(stacking.mean) * (structure.n_total + 2))
        weights = self._regression.directions(structure.n_shared, settings.kept * settings.chains)
        self.n_identified_ = weights.shape[2]
        weights = (weights * stacking.unit[:, None])[:, stacking.varying]
        columns = covariance.components(weights, structure.n_total, rng)
        rotation.fix_signs(columns.loadings[..., self.n_identified_ :])
        return fitting.in_data_units(Components(columns, covariance.predictive), stacking)

    def _relate_to_classes(self, table: Array, codes: Array, columns: FactorDraws) -> None:
        scores = self._scores[0].mean(table)[:, : self.n_identified_]
        scores, triangle = np.linalg.qr(scores - scores.mean(axis=0))
        indicators = np.eye(len(self.classes_))[codes]
        self._class_loadings = indicators.T @ scores * np.sign(np.diag(triangle))
        shares = np.sum(self._class_loadings**2, axis=0) / (len(codes) * indicators.var(0).sum())
        unrelated = self._structure.n_total - len(shares)
        self.explained_variance_by_view_["y"] = np.pad(shares, (0, unrelated))
        self.vip_ = self._importance(columns.loadings.mean(axis=0, keepdims=True))[0]

    def _importance(self, loadings: Array) -> Array:
        identified = loadings[..., : self.n_identified_] / self._stacking.unit[:, None]
        return association.importance(identified, self._class_loadings)

    def _quantities(self, columns: FactorDraws) -> dict[str, Callable[[], Array]]:
        regression = self._regression
        return super()._quantities(columns) | {
            "coef_": lambda: regression.on_columns(self._reported(regression.slopes)),
            "vip_": lambda: self._importance(columns.loadings),
        }


def _require_in_memory(method: str, X: Any, y: Any) -> None:
    if is_lazy(X) or is_lazy(y):
        raise ValueError(
            f"`PLSDA.{method}` needs its input in memory, not in Dask. Call its `compute()`, on a "
            "sample of the rows if they are too many."
        )
