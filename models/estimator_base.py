"""What the latent estimators share: fitting their builder's model, and reading the draws."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import pymc as pm
import scipy
from sklearn.utils.validation import check_is_fitted

from conjmc.data.containers import axis_labels
from conjmc.data.labels import Coord
from conjmc.models import conditioning, latent, lazy, rotation
from conjmc.models.blocks import COLUMN_DIMS, VIEWS, Structure
from conjmc.models.conditioning import Columns
from conjmc.models.dimension import choose_structure
from conjmc.models.factor_model import Noise
from conjmc.models.inputs import Array, as_count
from conjmc.models.sampling import add_data, sample_as_if, sample_parameters
from conjmc.models.summary import Summary
from conjmc.models.trace import Stacking
from conjmc.models.view_reader import Count, ViewReader
from conjmc.models.views import View, read_table
from conjmc.parallel import one_blas_thread
from conjmc.solvers.interrupts import all_or_nothing

_MANY_ROWS = 20_000
# Counting components needs no precision.
_TRIAL: dict[str, Any] = {"draws": 100, "chains": 2, "compute_convergence_checks": False}


class LatentEstimator(ViewReader):
    """A builder's model as a scikit-learn estimator. `PPCA` describes the parameters."""

    def __init__(
        self,
        n_components: Count = "auto",
        *,
        noise: Noise = "per_view",
        standardize: bool = True,
        relevance: bool = True,
        rotation: Literal["varimax"] | None = None,
        draws: int = 500,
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

    @all_or_nothing()
    @one_blas_thread()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Draw the parameters from their posterior, and align the loadings.

        Parameters
        ----------
        X : array_like, shape (N, D)
            NaN marks a missing cell. Dask data must be complete, and is reduced where it lies.
        y : array_like, shape (N,) or (N, T)
            The second view, which may have missing cells too. `PPCA` ignores it.
        """
        if self.rotation not in (None, "varimax"):
            raise ValueError(f"`rotation` must be None or 'varimax', not {self.rotation!r}.")
        n_kept = as_count("predictive_draws", self.predictive_draws, least=1)
        self.__dict__.pop("loadings_", None)  # a failed refit must not pass for a fit
        inputs = self._lazy_inputs(X, y)
        if inputs:
            views = self._read_specimens(inputs, reset=True)
            summary: Summary | None = lazy.summarise(inputs, views)
        else:
            views = self._read(X, y, reset=True)
            is_quicker = _is_long_and_complete(views)
            summary = Summary.of([view.table for view in views]) if is_quicker else None
        self._labels = [view.columns for view in views]
        self._stacking = _stack(views, summary, self.standardize)
        rng = self._generator()

        self._structure = self._choose_structure(views, summary, rng)
        build = partial(
            self._model, self._build, structure=self._structure, relevance=self.relevance
        )
        settings: dict[str, Any] = {"draws": self.draws, "tune": self.tune, "chains": self.chains}
        if summary is None:
            self.model_ = build(views)
            del views  # if they are copies, the sampler needs the room
            self.idata_ = sample_parameters(self.model_, rng, **settings)
        else:
            stand_ins = summary.stand_ins(views, self._structure.n_total)
            self.idata_ = sample_as_if(summary.count, build(stand_ins), rng, **settings)
            if inputs:
                self.model_ = build(stand_ins, marginal=True, total_size=summary.count)
            else:
                self.model_ = build(views)
                add_data(self.idata_, self.model_)

        columns = self._stacking.read(self.idata_, self._structure)
        self._orient(columns)
        self._stacking.write(self.idata_, self._structure, columns.loadings)
        self._kept = columns.thinned(n_kept)
        self._summarise(columns)
        return self

    def transform(self, X: Any, y: Any = None, *, return_std: bool = False) -> Any:
        """Return the rows' mean shared scores, given their observed cells.

        Parameters
        ----------
        X : array_like, shape (N, D)
        y : array_like, optional
            Condition on the second view as well.
        return_std : bool
            Also return the standard deviations, which include the parameters' uncertainty.
        """
        if inputs := self._lazy_inputs(X, y):
            return lazy.by_blocks(partial(self._light().transform, return_std=return_std), inputs)
        table = self._table(X, y)
        mean, std = self._scores(self._kept[: table.shape[1]], table, return_std)
        return (mean, std) if return_std else mean

    def inverse_transform(self, X: Any) -> Any:
        """Return the mean of the first view at the given shared scores, of shape (N, K)."""
        check_is_fitted(self)
        if inputs := self._lazy_inputs(X):
            return lazy.by_blocks(self._light().inverse_transform, inputs)
        scores, labels = (
            read_table("X", X, ensure_2d=True, ensure_all_finite=True),
            axis_labels(X, 1),
        )
        for names in (self.get_feature_names_out(), self.loadings_.columns):
            if (coord := Coord(names)).has_all(labels):  # as `transform` or `loadings_` has them
                scores = coord.arrange("X", scores, 1, labels)
        if scores.shape[1] != self.n_components_:
            raise ValueError(f"Expected {self.n_components_} scores a row, not {scores.shape[1]}.")
        return np.asarray(scores @ self.components_ + self.mean_)

    def impute(self, X: Any, y: Any = None, *, return_std: bool = False) -> Any:
        """Return `X`, in its own container, with each gap filled by its predictive mean.

        Given `y`, the views inform each other, and the result is a pair. With `return_std`, the
        standard deviations follow in the same form; they are 0 for observed cells.
        """
        filled, std = self._imputed(X, y)
        result = self._like_input(X, y, filled)
        return (result, self._like_input(X, y, std)) if return_std else result

    def impute_interval(self, X: Any, y: Any = None, *, probability: float = 0.9) -> Any:
        """Return lower and upper bounds for each cell, both in the form that `impute` returns."""
        bounds = normal_interval(*self._imputed(X, y), probability)
        return tuple(self._like_input(X, y, bound) for bound in bounds)

    def score_samples(self, X: Any, y: Any = None) -> Any:
        """Return the log predictive density of each row's observed cells, in the data's units."""
        if inputs := self._lazy_inputs(X, y):
            return lazy.by_blocks(self._light().score_samples, inputs)
        table = self._table(X, y)
        return conditioning.log_density(self._kept[: table.shape[1]], table)

    def get_covariance(self) -> Array:
        """Return the posterior mean of the covariance of the columns of `X`."""
        check_is_fitted(self)
        return self._all_draws()[: self.n_features_in_].covariance()

    def interval(self, name: str, probability: float = 0.9) -> tuple[Array, Array]:
        """Return the equal-tailed credible interval of a fitted attribute.

        Parameters
        ----------
        name : str
            Such as ``"components_"``, ``"coef_"``, ``"vip_"`` or ``"canonical_correlations_"``.
        probability : float

        Returns
        -------
        lower, upper : ndarray
            Each is shaped like the attribute.
        """
        check_is_fitted(self)
        quantities, tail = self._quantities(self._all_draws()), _tail(probability)
        attribute = str(name).removesuffix("_") + "_"
        if attribute not in quantities:
            raise ValueError(f"`name` must be one of {sorted(quantities)}, not {name!r}.")
        lower, upper = np.quantile(quantities[attribute](), [tail, 1 - tail], axis=0)
        return lower, upper

    def _build(self, *tables: pd.DataFrame, structure: Structure, **options: Any) -> pm.Model:
        """Call the estimator's builder."""
        return _all_shared(*tables, structure=structure, **options)

    def _most_shared(self, widths: Sequence[int]) -> int:
        return sum(widths)

    def _groups(self, columns: Columns) -> list[slice]:
        """Return the runs of components within which a rotation changes nothing."""
        structure = self._structure
        return [slice(0, structure.n_shared), *map(structure.private, range(len(self._labels)))]

    def _order_shared(self, columns: Columns) -> None:
        """Turn the shared components from their principal axes to better ones, if there are any."""

    def _quantities(self, columns: Columns) -> dict[str, Callable[[], Array]]:
        """Return how to compute the draws of each attribute that has an interval."""
        x, shared = columns[: self.n_features_in_], slice(0, self._structure.n_shared)
        return {
            "components_": lambda: x.loadings[..., shared].mT,
            "mean_": lambda: x.offset,
            "noise_variance_": lambda: x.noise_sd**2,
            "explained_variance_ratio_": lambda: self._explained(columns, slice(None))[:, shared],
        }

    def _summarise(self, columns: Columns, skip: Sequence[str] = ()) -> None:
        self.n_components_ = self._n_features_out = self._structure.n_shared
        for name, compute in self._quantities(columns).items():
            if name not in skip:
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

    def _explained(self, columns: Columns, which: slice) -> Array:
        """Return each component's share of the variance of some columns, draw by draw."""
        part, weights = columns[which], self._stacking.unit[which] ** -2
        variances = np.einsum("sdk,sdk,d->sk", part.loadings, part.loadings, weights)
        return np.asarray(variances / (variances.sum(axis=1) + part.noise_sd**2 @ weights)[:, None])

    def _light(self) -> Self:
        """Return a copy for workers, without the data and the draws that new rows do not need."""
        check_is_fitted(self)
        light = object.__new__(type(self))
        light.__dict__ = {k: v for k, v in vars(self).items() if k not in ("model_", "idata_")}
        return light

    def _model(
        self, build: Callable[..., pm.Model], views: Sequence[View], **options: Any
    ) -> pm.Model:
        stacking = self._stacking
        tables = [pd.DataFrame(view.table, columns=view.columns, copy=False) for view in views]
        varying = [stacking.spread[view] > 0 for view in stacking.views]
        tables = [t if v.all() else t.loc[:, v] for t, v in zip(tables, varying, strict=True)]
        # These are the builder's defaults; passing them saves it a pass over the data.
        for name, values in (("mu0", stacking.mean), ("scale", stacking.spread)):
            by_view = tuple(values[stacking.modelled(i)] for i in range(len(views)))
            options[name] = by_view if len(views) > 1 else by_view[0]
        return build(*tables, noise=self.noise, standardize=self.standardize, **options)

    def _choose_structure(
        self, views: Sequence[View], summary: Summary | None, rng: np.random.Generator
    ) -> Structure:
        n_shared = _count("n_components", self.n_components, least=1)
        n_private = [_count("n_private", count, least=0) for count in self._private_counts()]
        if n_shared is not None and None not in n_private:
            return Structure(n_shared, tuple(count or 0 for count in n_private))

        def fit(trial: Structure) -> Sequence[Columns]:
            rows = views if summary is None else summary.stand_ins(views, trial.n_total)
            model = self._model(_all_shared, rows, structure=trial, relevance=True)
            sample = sample_parameters if summary is None else partial(sample_as_if, n_rows)
            idata = sample(model, rng, tune=self.tune, **_TRIAL)
            return self._stacking.split(self._stacking.read(idata, trial))

        if summary is None:
            n_rows = min(int(np.sum(~np.isnan(view.table).all(axis=1))) for view in views)
        else:
            n_rows = summary.count
        widths = [np.count_nonzero(self._stacking.spread[view]) for view in self._stacking.views]
        sizes = [int(width) for width in widths]
        return choose_structure(n_shared, n_private, n_rows, sizes, self._most_shared(sizes), fit)

    def _orient(self, columns: Columns) -> None:
        """Rotate the draws in place, with the columns on a common scale."""
        loadings, noise_sd, unit = columns.loadings, columns.noise_sd, self._stacking.unit
        loadings /= unit[:, None]
        noise_sd /= unit
        groups = [loadings[..., run] for run in self._groups(columns) if run.stop > run.start]
        for group in groups:
            rotation.align(group)
        if self.rotation == "varimax":
            rotation.varimax(groups[0])
        else:
            self._order_shared(columns)
        rotation.fix_signs(loadings)
        loadings *= unit[:, None]
        noise_sd *= unit

    def _all_draws(self) -> Columns:
        return self._stacking.read(self.idata_, self._structure)

    def _scores(
        self, given: Columns, table: Array, with_std: bool, directions: Array | None = None
    ) -> tuple[Array, Array | None]:
        shared = np.eye(self.n_components_, self._structure.n_total)
        rows = shared if directions is None else directions @ shared
        wanted = Columns.of_scores(rows, len(given.offset))
        return conditioning.predict(given, table, wanted, with_std)

    def _imputed(self, X: Any, y: Any) -> tuple[Array, Array]:
        if self._lazy_inputs(X, y):
            raise ValueError(
                "Imputing needs its input in memory, not in Dask. Apply it block by block, "
                "as in `X.map_partitions(estimator.impute)`."
            )
        table = self._table(X, y)
        return conditioning.impute(self._kept[: table.shape[1]], table)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "loadings_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def normal_interval(mean: Array, std: Array, probability: float) -> tuple[Array, Array]:
    """Return the central interval of the Normal that has these moments."""
    reach = -scipy.special.ndtri(_tail(probability)) * std
    return mean - reach, mean + reach


def _all_shared(*tables: pd.DataFrame, structure: Structure, **options: Any) -> pm.Model:
    builder: Callable[..., pm.Model] = latent.ppca if len(tables) == 1 else latent.supervised_pca
    return builder(*tables, structure.n_shared, **options)


def _tail(probability: float) -> float:
    if not (isinstance(probability, float | np.floating) and 0 < probability < 1):
        raise ValueError(f"`probability` must be between 0 and 1, not {probability!r}.")
    return (1 - probability) / 2


def _count(name: str, value: Count, least: int) -> int | None:
    return None if isinstance(value, str) and value == "auto" else as_count(name, value, least)


def _is_long_and_complete(views: Sequence[View]) -> bool:
    """Tell whether a summary is much quicker to fit than the rows are."""
    n_rows, width = len(views[0].table), sum(len(view.columns) for view in views)
    return n_rows >= max(_MANY_ROWS, 10 * width) and not any(np.isnan(v.table.sum()) for v in views)


def _stack(views: Sequence[View], summary: Summary | None, standardize: bool) -> Stacking:
    if summary is None:
        n_rows = len(views[0].table)
        mean, spread = np.hstack([view.moments() for view in views])
    else:
        n_rows, mean, spread = summary.count, summary.mean, summary.spread
    stacking = Stacking(tuple(len(view.columns) for view in views), mean, spread, standardize)
    for view, columns in zip(views, stacking.views, strict=True):
        if not spread[columns].any():
            raise ValueError(f"Every column of `{view.name}` is constant (n_samples = {n_rows}).")
    return stacking
