"""PCA of a mixed table as a scikit-learn estimator."""

from collections.abc import Callable, Hashable
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted, validate_data

from conjmc.models.builders.mixed import mixed_model
from conjmc.models.builders.mixed_priors import LOADING_SCALE, NOISE_FLOOR, OFFSET_SCALE, Priors
from conjmc.models.estimators.intervals import credible_interval
from conjmc.models.estimators.mixed import draws
from conjmc.models.estimators.mixed.direct_effects import apply_effects, fit_effects
from conjmc.models.estimators.mixed.rank import choose_rank
from conjmc.models.estimators.mixed.scores import Predictive
from conjmc.models.estimators.mixed.table import Table
from conjmc.models.estimators.sampling import sample_parameters
from conjmc.models.estimators.transformer import ModelTransformer
from conjmc.models.inputs import levels
from conjmc.models.inputs.arrays import as_positive
from conjmc.models.inputs.columns import (
    Kinds,
    Views,
    by_predictor,
    canonical_order,
    column_views,
    read_cells,
    read_columns,
    units,
)
from conjmc.models.inputs.labels import column_order
from conjmc.numerics.arrays import Array

_ONLY_VIEW = "x"  # as `PPCA` calls it


class MixedPCA(ModelTransformer):
    """Bayesian PCA of a table of numbers, ratings, labels and counts, with gaps.

    Parameters
    ----------
    n_components : int or "auto"
        "auto" adds components, from 1 to at most 10, while each raises the evidence by a margin.
    kinds : str or dict, optional
        ``"normal"``, ``"categorical"``, ``"ordinal"`` or ``"count"``, for every column or, as in
        ``{"visits": "count"}``, for some. By default floats and integers are normal, ordered
        Categoricals ordinal, and booleans, text and other Categoricals categorical.
    views : dict, optional
        Names for groups of columns, each with its own relevance for each component. The other
        columns are the view ``"other"``.
    loading_scale, offset_scale, noise_floor : float
        As in `mixed_pca`.
    handle_unknown : {"error", "ignore"}
        Refuse a level that `fit` did not see, or treat its cell as missing.
    tolerance : float
        The standard error allowed in a row's mean scores and imputed counts, from the integral
        over scores and draws, as a share of their standard deviations. A probability is allowed
        half of this number, and a row's log density twice it.
    draws, tune, chains, progressbar
        As in `conjmc.sample`.
    random_state : int, RandomState or Generator, optional

    Attributes
    ----------
    loadings_, loadings_std_ : DataFrame, shape (L, K)
        The mean and standard deviation of the aligned loadings, by column and level. Only a
        categorical column has a row for each level, centred; any other has one, at the level "".
        They are in a number's own units, in logits, or in the logarithm of a count. Components are
        in order of `explained_variance_ratio_`, and point towards high values and common labels.
    offsets_ : Series, shape (L,)
        An ordinal column's is 0: its cutpoints are in `idata_`.
    scale_ : Series, shape (L,)
        A loading over this is about its column's correlation with the component.
    components_ : ndarray, shape (K, L)
        The transpose of `loadings_`.
    explained_variance_ratio_ : ndarray, shape (K,)
        Each component's share of a column's variance, averaged over the columns that vary. That of
        a label, rating or count is the variance of a continuous response behind it.
    explained_variance_by_view_ : DataFrame, shape (K, V)
        The same, over the columns of each view.
    level_coordinates_ : DataFrame
        The mean scores of the rows that have each level of `categories_`, under the model.
    kinds_, categories_ : dict
        Each column's kind, and the levels of those that are categorical or ordinal.
    views_ : dict
        Each view's columns.
    n_components_ : int
        The number of components, as given or as "auto" chose it.
    model_ : pymc.Model
        The builder's model, of the columns that vary, in an order that depends on their content
        alone.
    idata_ : DataTree
        Aligned draws of its parameters, without the scores.
    """

    __module__ = "conjmc.models"  # the path that pickles name

    def __init__(
        self,
        n_components: int | Literal["auto"] = "auto",
        kinds: Kinds = None,
        views: Views = None,
        *,
        loading_scale: float = LOADING_SCALE,
        offset_scale: float = OFFSET_SCALE,
        noise_floor: float = NOISE_FLOOR,
        handle_unknown: Literal["error", "ignore"] = "error",
        tolerance: float = 0.07,
        draws: int = 500,
        tune: int | None = None,
        chains: int = 4,
        progressbar: bool = True,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.kinds = kinds
        self.views = views
        self.loading_scale = loading_scale
        self.offset_scale = offset_scale
        self.noise_floor = noise_floor
        self.handle_unknown = handle_unknown
        self.tolerance = tolerance
        self.draws = draws
        self.tune = tune
        self.chains = chains
        self.progressbar = progressbar
        self.random_state = random_state

    def _check_parameters(self) -> None:
        if self.handle_unknown not in (choices := ("error", "ignore")):
            raise ValueError(f"`handle_unknown` must be in {choices}, not {self.handle_unknown!r}.")
        if isinstance(self.n_components, str) and self.n_components != "auto":
            raise ValueError(
                f"`n_components` must be a whole number or 'auto', not {self.n_components!r}."
            )
        as_positive("tolerance", self.tolerance)

    def _fit(self, X: Any, y: Any, rng: np.random.Generator) -> None:
        priors = Priors(self.loading_scale, self.offset_scale, self.noise_floor)
        frame = levels.as_frame("X", X)
        validate_data(self, frame, skip_check_array=True)
        columns, view_of = read_columns(frame, self.kinds), column_views(self.views, frame.columns)
        if not any(column.varies for column in columns):
            raise ValueError(
                f"Every column of `X` has only one level or value (n_samples = {len(frame)}): "
                f"{list(frame.columns)}."
            )
        self.kinds_ = {column.name: column.kind for column in columns}
        self.categories_ = {x.name: x.levels for x in columns if isinstance(x, levels.Column)}
        self.views_: dict[Hashable, list[Hashable]] = {}
        for name, view in (view_of or dict.fromkeys(self.kinds_, _ONLY_VIEW)).items():
            self.views_.setdefault(view, []).append(name)
        self._columns = canonical_order(columns, read_cells(columns, frame))
        self._table = table = Table(self._columns, list(self.kinds_), self.categories_)

        cells = table.cells(frame)
        if isinstance(rank := self.n_components, str):
            rank = choose_rank(table.modelled, table.standardised(cells), priors)
        self.model_ = mixed_model(table.modelled, cells, rank, view_of, priors)
        settings = {"draws": self.draws, "tune": self.tune, "chains": self.chains}
        self.idata_ = sample_parameters(self.model_, rng, self.progressbar, **settings)
        self._read_draws()
        self._responses().align(self._column_weights(), self._view_codes())
        draws.write_draws(self.idata_, table.modelled, self._predictive.draws)
        self._read_draws()
        self._effects = fit_effects(self._predictive, table.standardised(cells))
        self._summarise()

    def transform(self, X: Any, *, return_std: bool = False) -> Any:
        """Return the rows' mean scores, given their observed cells.

        Parameters
        ----------
        X : DataFrame or array_like, shape (N, D)
            Labelled columns may come in any order.
        return_std : bool
            Also return the standard deviations, which include the parameters' uncertainty.

        Returns
        -------
        scores[, std] : ndarray, shape (N, K)
        """
        cells = self._cells(self._frame(X))
        mean, std = self._predictive.score_moments(cells, self.tolerance)
        return (mean, std) if return_std else mean

    def predict_proba(self, X: Any) -> pd.DataFrame:
        """Return the probability of every level, given each row's observed cells.

        Returns
        -------
        DataFrame
            Its columns are the levels of `categories_`, indexed by column and level. For a cell
            that is observed, they describe a second answer to the same question; hide the cell to
            predict it from the rest.
        """
        frame = self._frame(X)
        mean, _ = self._predictive.cell_moments(self._cells(frame), self.tolerance)
        table = self._table.by_level(mean, constant=1)
        return pd.DataFrame(table, frame.index, self.level_coordinates_.index)

    def impute(self, X: Any, *, return_std: bool = False) -> Any:
        """Return `X`, in its own container, with its gaps filled.

        A label is the likeliest one, and a rating or count the one nearest to its predictive mean.
        A number comes from a ridge regression on the rest of the row, shrunk halfway towards the
        model's guess. Dtypes are kept, but for integers that gain fractions.

        Parameters
        ----------
        X : DataFrame or array_like, shape (N, D)
        return_std : bool
            Also return a DataFrame of the model's predictive standard deviations, in steps for a
            rating. They are 0 for observed cells, and NaN for imputed labels.
        """
        frame = self._frame(X)
        cells, gaps = self._cells(frame), frame.isna().to_numpy()
        rows, std = gaps.any(axis=1), np.zeros(frame.shape)
        guesses = {}
        if rows.any():
            moments = self._predictive.cell_moments(cells[rows], self.tolerance, only_gaps=True)
            apply_effects(self._predictive, self._effects, cells[rows], moments[0])
            by_column = self._table.guesses(*moments)
            for j, (guess, deviation) in zip(self._positions(frame), by_column, strict=True):
                guesses[j], std[rows, j] = guess[gaps[rows, j]], deviation
        filled = levels.fill_gaps(X, guesses)
        if not return_std:
            return filled
        return filled, pd.DataFrame(np.where(gaps, std, 0), frame.index, frame.columns)

    def score_samples(self, X: Any) -> Array:
        """Return the log predictive density of each row's observed cells, in the data's units."""
        cells = self._cells(self._frame(X))
        log_units = ~np.isnan(cells) @ np.log(units(self._table.modelled)[1])
        return np.asarray(self._predictive.log_probability(cells, self.tolerance) - log_units)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def interval(self, name: str, probability: float = 0.9) -> tuple[Array, Array]:
        """Return the equal-tailed credible interval of a fitted attribute.

        Parameters
        ----------
        name : str
            ``"loadings_"``, ``"components_"``, ``"offsets_"``, ``"explained_variance_ratio_"`` or
            ``"explained_variance_by_view_"``.

        Returns
        -------
        lower, upper : ndarray
            Each is shaped like the attribute.
        """
        check_is_fitted(self)
        return credible_interval(self._quantities(), name, probability)

    def _frame(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        return levels.as_frame("X", X)

    def _positions(self, frame: pd.DataFrame) -> list[int]:
        """Return where `frame` has each of the columns that `fit` saw."""
        fitted = pd.Index(list(self.kinds_), tupleize_cols=False)
        order = column_order("X", frame.columns, fitted)
        if order is None and len(frame.columns) != len(fitted):
            raise ValueError(
                f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                f"{len(fitted)} features as input."
            )
        return list(range(len(fitted)) if order is None else order)

    def _cells(self, frame: pd.DataFrame) -> Array:
        ordered = frame.iloc[:, self._positions(frame)]
        return self._table.standardised(self._table.cells(ordered, self.handle_unknown == "ignore"))

    def _read_draws(self) -> None:
        columns = self._table.modelled
        self._predictive = Predictive(columns, draws.read_draws(self.idata_, columns))

    def _responses(self) -> draws.LatentResponses:
        columns = self._table.modelled
        shares = draws.level_shares(self.idata_, columns)
        return draws.LatentResponses(columns, self._predictive.draws, shares)

    def _column_weights(self) -> Array:
        """How much each column's loadings count in the choice of axes."""
        return np.asarray(self._responses().variances()[1].mean(axis=0) ** -0.5)

    def _view_codes(self) -> Array:
        """The position in `views_` of each modelled column's view."""
        codes = {name: i for i, names in enumerate(self.views_.values()) for name in names}
        return np.array([codes[column.name] for column in self._table.modelled])

    def _explained(self, views: Array, n_views: int) -> Array:
        """Each component's mean share of a column in each view: (draw, component, view)."""
        explained, totals = self._responses().variances()
        members = views[:, None] == np.arange(n_views)
        weights = members / np.maximum(members.sum(axis=0), 1)
        return np.asarray((explained / totals[..., None]).mT @ weights)

    def _quantities(self) -> dict[str, Callable[[], Array]]:
        """Return how to compute the draws of each attribute that has an interval."""
        table, given, views = self._table, self._predictive.draws, self._view_codes()
        centres, scales = by_predictor(table.modelled, units(table.modelled))

        def components() -> Array:
            return table.by_predictor(given.loadings.mT * scales, constant=0)

        return {
            "components_": components,
            "loadings_": lambda: components().mT,
            "offsets_": lambda: table.by_predictor(centres + scales * given.offsets, constant=None),
            "explained_variance_ratio_": lambda: self._explained(0 * views, 1)[..., 0],
            "explained_variance_by_view_": lambda: self._explained(views, len(self.views_)),
        }

    def _summarise(self) -> None:
        table, quantities = self._table, self._quantities()
        loadings, index = quantities["loadings_"](), table.predictor_index()
        self.n_components_ = self._n_features_out = loadings.shape[2]
        names = [f"component_{k}" for k in range(self.n_components_)]
        self.loadings_ = pd.DataFrame(loadings.mean(axis=0), index, names)
        self.loadings_std_ = pd.DataFrame(loadings.std(axis=0), index, names)
        self.components_ = self.loadings_.to_numpy().T
        self.offsets_ = pd.Series(quantities["offsets_"]().mean(axis=0), index, name="offset")
        scales = by_predictor(table.modelled, self._responses().scales() * units(table.modelled)[1])
        self.scale_ = pd.Series(table.by_predictor(scales, constant=1), index, name="scale")
        self.explained_variance_ratio_ = quantities["explained_variance_ratio_"]().mean(axis=0)
        by_view = quantities["explained_variance_by_view_"]().mean(axis=0)
        self.explained_variance_by_view_ = pd.DataFrame(by_view, names, list(self.views_))
        # A level lies where a row does of which nothing else is known.
        places = np.zeros((len(lone := table.lone_levels()), len(names)))
        if (known := ~np.isnan(lone).all(axis=1)).any():
            places[known] = self._predictive.score_moments(lone[known], self.tolerance)[0]
        self.level_coordinates_ = pd.DataFrame(places, levels.level_index(self.categories_), names)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        # The rest of the state holds the same numbers.
        return {name: x for name, x in state.items() if name not in ("_table", "_predictive")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__():
            self._table = Table(self._columns, list(self.kinds_), self.categories_)
            self._read_draws()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.string = True
        return tags
