"""The base of the Gaussian estimators: fitting their model, and reading its draws."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from sklearn.utils.validation import check_is_fitted

from conjmc.data.containers import axis_labels
from conjmc.data.labels import Coord
from conjmc.models.builders.blocks import COLUMN_DIMS, VIEWS
from conjmc.models.estimators import fitting, lazy
from conjmc.models.estimators.algebra import association, rotation
from conjmc.models.estimators.algebra.factor_draws import FactorDraws
from conjmc.models.estimators.algebra.gaussian import Gaussian
from conjmc.models.estimators.algebra.prediction import LinearPrediction
from conjmc.models.estimators.full.components import Components
from conjmc.models.estimators.full.pymc_model import FullModel
from conjmc.models.estimators.intervals import credible_interval, normal_interval
from conjmc.models.estimators.sampling import add_data
from conjmc.models.estimators.selection.choice import RequestedSizes
from conjmc.models.estimators.specification import NoiseKind, Specification, specify
from conjmc.models.estimators.training_data import TrainingData
from conjmc.models.estimators.view_reader import Count, ViewReader
from conjmc.models.inputs.arrays import as_count, as_flag
from conjmc.models.inputs.views import read_table
from conjmc.numerics.arrays import Array
from conjmc.numerics.parallel import one_blas_thread

_WRITTEN_OUT = ("model_", "idata_")


class LatentEstimator(ViewReader):
    """A latent model as a scikit-learn estimator. `PPCA` describes the parameters."""

    _finds_rank = False  # whether a full model's slopes have only the rank that the data shows

    def __init__(
        self,
        n_components: Count = "auto",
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
        self.n_components = n_components
        self.noise = noise
        self.standardize = standardize
        self.relevance = relevance
        self.rotation = rotation
        self.draws = draws
        self.tune = tune
        self.chains = chains
        self.predictive_draws = predictive_draws
        self.random_state = random_state

    def _fit(self, X: Any, y: Any, rng: np.random.Generator) -> None:
        for name in (*_WRITTEN_OUT, "_draws"):
            self.__dict__.pop(name, None)
        if inputs := self._lazy_inputs(X, y):
            views = self._read_dummy_rows(inputs, reset=True)
            data = TrainingData(views, self.standardize, lazy.summarise(inputs, views))
        else:
            data = TrainingData(self._read(X, y, reset=True), self.standardize)
        self._labels, self._stacking = [view.columns for view in data.views], data.stacking
        request = self._request(data)
        # With no private components, the size that the user gives is all that restrains the fit.
        is_textbook = self.noise == "auto" and request.is_sized and not hasattr(self, "n_private")
        noise = "per_view" if is_textbook else self.noise
        finds_rank = self._finds_rank or request.n_shared is not None
        chosen = specify(data, request, noise, finds_rank, rng)
        self.noise_, self._structure = chosen.noise, chosen.structure
        self._full: FullModel | None = None

        sampler = {"draws": self.draws, "tune": self.tune, "chains": self.chains}
        if chosen.noise == "full":
            found, self._full = fitting.fit_full(data, chosen, sampler, rng)
        else:
            self.model_, self.idata_ = fitting.fit_factors(
                data, chosen, self.relevance, sampler, rng
            )
            found = self._factor_components()
        self._take(found)
        self._align(found.columns)
        self._summarise(found.columns, self._score_directions(found.columns.loadings))
        self._allow_for_choice(data, chosen)

    @cached_property
    def model_(self) -> pm.Model:
        """The fitted PyMC model."""
        check_is_fitted(self)
        assert self._full is not None
        return self._full.model()

    @cached_property
    def idata_(self) -> xr.DataTree:
        """Draws of the parameters of `model_`."""
        model = self.model_
        assert self._full is not None
        with one_blas_thread():
            idata = self._full.draws(model)
        if self._full.total_size is None:
            add_data(idata, model)
        return idata

    def transform(self, X: Any, y: Any = None, *, return_std: bool = False) -> Any:
        """Return the rows' mean shared scores, given their observed cells.

        Parameters
        ----------
        X : array_like, shape (N, D)
        y : array_like, optional
            Condition on the second view as well.
        return_std : bool
            Also return the standard deviations, which include the parameters' uncertainty.

        Returns
        -------
        scores[, std] : ndarray, shape (N, K)
        """
        if inputs := self._lazy_inputs(X, y):
            return lazy.by_blocks(partial(self._light().transform, return_std=return_std), inputs)
        table = self._table(X, y)
        scores = self._scores[self._which(table)]
        return (scores.mean(table), scores.std(table)) if return_std else scores.mean(table)

    def inverse_transform(self, X: Any) -> Any:
        """Return the mean of the first view at the given shared scores, of shape (N, K)."""
        check_is_fitted(self)
        if inputs := self._lazy_inputs(X):
            return lazy.by_blocks(self._light().inverse_transform, inputs)
        scores, labels = read_table("X", X, ensure_2d=True), axis_labels(X, 1)
        if np.isnan(scores).any():
            raise ValueError("`X` has a missing score (NaN).")
        for names in (self.get_feature_names_out(), self.loadings_.columns):
            if (coord := Coord(names)).has_all(labels):  # as `transform` or `loadings_` has them
                scores = coord.arrange("X", scores, 1, labels)
        if scores.shape[1] != self.n_components_:
            raise ValueError(f"Expected {self.n_components_} scores a row, not {scores.shape[1]}.")
        return np.asarray(scores @ self.components_ + self.mean_)

    def impute(self, X: Any, y: Any = None, *, return_std: bool = False) -> Any:
        """Return `X`, in its own container, with each gap filled by its predictive mean.

        Parameters
        ----------
        X : array_like, shape (N, D)
        y : array_like, optional
            The second view. The views then inform each other, and the result is a pair.
        return_std : bool
            Also return the standard deviations, in the same form; they are 0 for observed cells.
        """
        table, given = self._to_impute(X, y)
        result = self._like_input(X, y, given.filled(table))
        if not return_std:
            return result
        return result, self._like_input(X, y, np.sqrt(given.gap_variances(np.isnan(table))))

    def impute_interval(self, X: Any, y: Any = None, *, probability: float = 0.9) -> Any:
        """Return lower and upper bounds for each cell, both in the form that `impute` returns."""
        table, given = self._to_impute(X, y)
        std = np.sqrt(given.gap_variances(np.isnan(table)))
        bounds = normal_interval(given.filled(table), std, probability)
        return tuple(self._like_input(X, y, bound) for bound in bounds)

    def score_samples(self, X: Any, y: Any = None) -> Any:
        """Return the log predictive density of each row's observed cells, in the data's units."""
        if inputs := self._lazy_inputs(X, y):
            return lazy.by_blocks(self._light().score_samples, inputs)
        table = self._table(X, y)
        return self._predictives[self._which(table)].log_density(table)

    def get_covariance(self) -> Array:
        """Return the posterior mean of the covariance of the columns of `X`."""
        check_is_fitted(self)
        if self._full is None:
            return self._all_draws()[: self.n_features_in_].covariance()
        rows = self._full.posterior.rows  # a new row also has the error of the mean
        count = rows.whole.count + rows.unlabelled.count + len(rows.gappy)
        return self._predictives[0].covariance(slice(None), slice(None)) / (1 + 1 / count)

    def interval(self, name: str, probability: float = 0.9) -> tuple[Array, Array]:
        """Return the equal-tailed credible interval of a fitted attribute.

        Parameters
        ----------
        name : str
            Such as ``"components_"``, ``"coef_"``, ``"vip_"`` or ``"canonical_correlations_"``.

        Returns
        -------
        lower, upper : ndarray
            Each is shaped like the attribute.
        """
        check_is_fitted(self)
        return credible_interval(self._quantities(self._all_draws()), name, probability)

    def _check_parameters(self) -> None:
        if self.rotation not in (None, "varimax"):
            raise ValueError(f"`rotation` must be None or 'varimax', not {self.rotation!r}.")
        if self.noise not in (kinds := get_args(NoiseKind.__value__)):
            raise ValueError(f"`noise` must be one of {kinds}, not {self.noise!r}.")
        as_count("predictive_draws", self.predictive_draws, least=1)
        for name, least in (("draws", 1), ("chains", 1), ("tune", 0)):
            if getattr(self, name) is not None:
                as_count(name, getattr(self, name), least)
        for name in ("standardize", "relevance"):
            as_flag(name, getattr(self, name))

    def _request(self, data: TrainingData) -> RequestedSizes:
        n_shared = _count("n_components", self.n_components, least=1)
        n_private = [_count("n_private", count, least=0) for count in self._private_counts()]
        return RequestedSizes(n_shared, n_private, sum(data.widths))

    def _factor_components(self) -> Components:
        """Return what the draws of a factor model imply."""
        columns = self._all_draws()
        if len(self._stacking.views) == 1:
            return Components(columns, columns.predictive())
        x, y = (columns[view] for view in self._stacking.views)
        correlations = association.canonical_correlations(x, y, self._structure.n_shared)
        return Components(columns, columns.predictive(), x.slopes(y), correlations)

    def _take(self, found: Components) -> None:
        """Keep what no rotation of the loadings changes."""
        self._slopes, self._correlations = found.slopes, found.correlations
        # Of each view alone, and then of both if there are two.
        spans, joint = self._stacking.views, found.predictive
        self._predictives = [*map(joint.marginal, spans), joint] if len(spans) > 1 else [joint]

    def _allow_for_choice(self, data: TrainingData, chosen: Specification) -> None:
        """Keep the uncertainty about a model that was chosen by tests of the data."""

    def _score_directions(self, loadings: Array) -> Sequence[Array]:
        """Return the directions of each view's scores, unless they are the components' own."""
        return ()

    def _score_maps(self, loadings: Array, directions: Sequence[Array]) -> list[LinearPrediction]:
        """Return the shared scores given each of `_predictives`, turned to any `directions`."""
        shared, maps = loadings[:, : self._structure.n_shared], []
        zeros, spans = np.zeros(shared.shape[1]), [*self._stacking.views, slice(None)]
        for i, (given, span) in enumerate(zip(self._predictives, spans, strict=False)):
            turned = shared[span] @ directions[i].T if i < len(directions) else shared[span]
            scores = LinearPrediction.of(given, zeros, turned, zeros + 1)
            # The mean stays uncertain, though the loadings' Monte Carlo error can hide that.
            maps.append(replace(scores, variance=np.maximum(scores.variance, 1 / given.dof)))
        return maps

    def _groups(self, columns: FactorDraws) -> list[slice]:
        """Return the runs of components within which a rotation changes nothing."""
        structure = self._structure
        return [slice(0, structure.n_shared), *map(structure.private, range(len(self._labels)))]

    def _order_shared(self, loadings: Array) -> None:
        """Turn the shared components from their principal axes to better ones, if there are any."""

    def _quantities(self, columns: FactorDraws) -> dict[str, Callable[[], Array]]:
        """Return how to compute the draws of each attribute that has an interval."""
        x, shared = columns[: self.n_features_in_], slice(0, self._structure.n_shared)
        return {
            "components_": lambda: x.loadings[..., shared].mT,
            "mean_": lambda: x.offset,
            "noise_variance_": lambda: x.noise_sd**2,
            "explained_variance_ratio_": lambda: self._explained(columns, slice(None))[:, shared],
        }

    def _summarise(self, columns: FactorDraws, directions: Sequence[Array]) -> None:
        """Work out, from aligned draws, all that is reported and all that new rows need."""
        self._scores = self._score_maps(columns.loadings.mean(axis=0), directions)
        self.n_components_ = self._n_features_out = self._structure.n_shared
        for name, compute in self._quantities(columns).items():
            if name not in ("coef_", "vip_"):  # their estimates are not the means of their draws
                setattr(self, name, compute().mean(axis=0))

        labels = {
            block.components.start + k: f"{block.dim}_{k}"
            for block in self._structure.blocks()
            for k in range(block.components.stop - block.components.start)
        }
        shares = [self._explained(columns, view).mean(axis=0) for view in self._stacking.views]
        self.explained_variance_by_view_ = pd.DataFrame(
            dict(zip(VIEWS, shares, strict=False)), index=[labels[k] for k in sorted(labels)]
        )
        names = pd.Index([labels[k] for k in range(self.n_components_)])
        self.loadings_ = pd.DataFrame(
            self.components_.T, self._labels[0].rename(COLUMN_DIMS[0]), names
        )

    def _explained(self, columns: FactorDraws, which: slice) -> Array:
        """Return each component's share of the variance of some columns, draw by draw."""
        part, weights = columns[which], self._stacking.unit[which] ** -2
        variances = np.einsum("sdk,sdk,d->sk", part.loadings, part.loadings, weights)
        return np.asarray(variances / (variances.sum(axis=1) + part.noise_sd**2 @ weights)[:, None])

    def _light(self) -> Self:
        """Return a copy for workers, without the data and the draws that new rows do not need."""
        check_is_fitted(self)
        light, heavy = object.__new__(type(self)), (*_WRITTEN_OUT, "_full", "_draws")
        light.__dict__ = {k: v for k, v in vars(self).items() if k not in heavy}
        return light

    def _align(self, columns: FactorDraws) -> None:
        """Rotate the draws in place, with the columns on a common scale, and store them."""
        loadings, noise_sd, unit = columns.loadings, columns.noise_sd, self._stacking.unit
        loadings /= unit[:, None]
        noise_sd /= unit
        groups = [loadings[..., run] for run in self._groups(columns) if run.stop > run.start]
        for group in groups:
            rotation.align(group)
        if self.rotation == "varimax":
            rotation.varimax(groups[0])
        else:
            self._order_shared(loadings)
        rotation.fix_signs(loadings)
        loadings *= unit[:, None]
        noise_sd *= unit
        if self._full is None:
            self._stacking.write(self.idata_, self._structure.modelled, loadings)
        else:
            self._keep(columns)

    def _keep(self, columns: FactorDraws) -> None:
        """Store draws that `idata_` lacks. Only intervals need them, and float32 will do."""
        loadings = columns.loadings / self._stacking.unit[:, None]
        self._draws = replace(columns, loadings=loadings.astype(np.float32))

    def _all_draws(self) -> FactorDraws:
        if "_draws" not in vars(self):
            return self._stacking.read(self.idata_, self._structure.modelled)
        return replace(self._draws, loadings=self._draws.loadings * self._stacking.unit[:, None])

    def _which(self, table: Array) -> int:
        """Return the place of `X`, or of both views, among `_predictives` and `_scores`."""
        return 0 if table.shape[1] == self.n_features_in_ else -1

    def _to_impute(self, X: Any, y: Any) -> tuple[Array, Gaussian]:
        if self._lazy_inputs(X, y):
            raise ValueError(
                "Imputing needs its input in memory, not in Dask. Apply it block by block, "
                "as in `X.map_partitions(estimator.impute)`."
            )
        table = self._table(X, y)
        return table, self._predictives[self._which(table)]

    def __dir__(self) -> list[str]:
        # scikit-learn reads all that is listed, to list it and to show it; that would make these.
        unmade = set(_WRITTEN_OUT) - set(vars(self))
        return [name for name in object.__dir__(self) if name not in unmade and hasattr(self, name)]

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        remade = _WRITTEN_OUT if state.get("_full") else ()
        return {name: value for name, value in state.items() if name not in remade}


def _count(name: str, value: Count, least: int) -> int | None:
    return None if isinstance(value, str) and value == "auto" else as_count(name, value, least)
