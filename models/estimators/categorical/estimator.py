"""Categorical PCA as a scikit-learn estimator."""

from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted, validate_data

from conjmc.data.codes import GAP
from conjmc.models.builders.categorical import LOADING_SCALE, OFFSET_SCALE, categorical_pca
from conjmc.models.estimators.algebra import rotation
from conjmc.models.estimators.categorical import softmax_scores
from conjmc.models.estimators.categorical.rank import choose_rank
from conjmc.models.estimators.categorical.softmax_scores import SoftmaxDraws
from conjmc.models.estimators.sampling import sample_parameters
from conjmc.models.estimators.transformer import ModelTransformer
from conjmc.models.inputs import levels
from conjmc.models.inputs.arrays import as_positive
from conjmc.models.inputs.labels import column_order
from conjmc.models.inputs.levels import Codes, Column
from conjmc.numerics.arrays import Array


class CategoricalPCA(ModelTransformer):
    """Bayesian PCA of a table of strings, categoricals, booleans or integer codes, with gaps.

    Parameters
    ----------
    n_components : int or "auto"
        "auto" adds components, from 1 to at most 10, while each raises the evidence by a margin.
    loading_scale, offset_scale : float
        As in `categorical_pca`.
    handle_unknown : {"error", "ignore"}
        Refuse a level that `fit` did not see, or treat its cell as missing.
    tolerance : float
        The standard error allowed in a row's mean scores, from the integral over scores and draws,
        as a share of their standard deviations. A probability is allowed half of this number, and
        a row's log probability twice it.
    draws, tune, chains, progressbar
        As in `conjmc.sample`.
    random_state : int, RandomState or Generator, optional

    Attributes
    ----------
    level_coordinates_ : DataFrame, shape (L, K)
        The mean scores of the rows that have each level, under the model. Indexed by column and
        level, as are the next three.
    loadings_, loadings_std_ : DataFrame, shape (L, K)
        The mean and standard deviation of the aligned loadings, centred within each column.
        Components are in order of variance, and point towards the commoner levels, on balance.
    offsets_ : Series, shape (L,)
    components_ : ndarray, shape (K, L)
        The transpose of `loadings_`.
    explained_variance_ : ndarray, shape (K,)
        The variance that each component gives to the logits, with the levels weighted by their
        frequency, summed over the columns.
    categories_ : dict
        Each column's levels.
    n_components_ : int
        The number of components, as given or as "auto" chose it.
    model_ : pymc.Model
        The builder's model, of the columns that have several levels, in an order that depends on
        their content alone.
    idata_ : DataTree
        Aligned draws of its parameters, in single precision, without the scores.
    """

    __module__ = "conjmc.models"  # the path that pickles name

    def __init__(
        self,
        n_components: int | Literal["auto"] = "auto",
        *,
        loading_scale: float = LOADING_SCALE,
        offset_scale: float = OFFSET_SCALE,
        handle_unknown: Literal["error", "ignore"] = "error",
        tolerance: float = 0.07,
        draws: int = 500,
        tune: int | None = None,
        chains: int = 4,
        progressbar: bool = True,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.loading_scale = loading_scale
        self.offset_scale = offset_scale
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
        as_positive("tolerance", self.tolerance)

    def _fit(self, X: Any, y: Any, rng: np.random.Generator) -> None:
        frame = levels.as_frame("X", X)
        validate_data(self, frame, skip_check_array=True)
        self._arrange(frame)
        codes = self._encode(frame)

        cells = zip(self._columns, codes.T, strict=True)
        varying = {column.name: column.decode(c) for column, c in cells if len(column.levels) > 1}
        if not varying:
            raise ValueError(
                f"Every column of `X` has only one level (n_samples = {len(frame)}): "
                f"{list(self.categories_)}."
            )
        self.model_ = categorical_pca(
            pd.DataFrame(varying),
            self._choose_rank(codes),
            loading_scale=self.loading_scale,
            offset_scale=self.offset_scale,
        )
        settings = {"draws": self.draws, "tune": self.tune, "chains": self.chains}
        self.idata_ = sample_parameters(self.model_, rng, self.progressbar, **settings)
        self._align(codes)
        self._narrow_data()
        self._read_parameters()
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
        codes = self._encode(self._frame(X))
        mean, std = softmax_scores.score_moments(self._parameters, codes, self.tolerance)
        return (mean, std) if return_std else mean

    def predict_proba(self, X: Any) -> pd.DataFrame:
        """Return the probability of every level, given each row's observed cells.

        Returns
        -------
        DataFrame, shape (N, L)
            Its columns are indexed by column and level. For a cell that is observed, they describe
            a second answer to the same question; hide the cell to predict it from the rest.
        """
        frame = self._frame(X)
        table = softmax_scores.level_probabilities(
            self._parameters, self._encode(frame), self.tolerance
        )
        return pd.DataFrame(table[:, self._shown], frame.index, self.loadings_.index)

    def impute(self, X: Any) -> Any:
        """Return `X`, in its own container and dtypes, with the likeliest level in each gap."""
        frame = self._frame(X)
        codes, gappy = self._encode(frame), frame.isna().to_numpy().any(axis=1)
        if gappy.any():
            table = softmax_scores.level_probabilities(
                self._parameters, codes[gappy], self.tolerance, only_gaps=True
            )
            codes[gappy] = np.transpose([table[:, r].argmax(axis=1) for r in self._parameters.runs])
        filled = zip(self._positions(frame), self._columns, codes.T, strict=True)
        return levels.fill_gaps(X, {j: column.decode(cells) for j, column, cells in filled})

    def score_samples(self, X: Any) -> Array:
        """Return the log predictive probability of each row's observed cells."""
        codes = self._encode(self._frame(X))
        return softmax_scores.log_probability(self._parameters, codes, self.tolerance)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    def _arrange(self, frame: pd.DataFrame) -> None:
        """Find the levels, and the canonical order in which all the work is done."""
        columns = levels.read_columns(frame)
        order = levels.canonical_order(columns, levels.encode_table(columns, frame))
        runs = levels.level_runs(columns)
        self.categories_ = {column.name: column.levels for column in columns}
        self._columns = [Column(columns[j].name, columns[j].levels[ranked]) for j, ranked in order]
        self._shown = np.argsort(np.concatenate([runs[j].start + ranked for j, ranked in order]))

    def _choose_rank(self, codes: Codes) -> int:
        if not isinstance(self.n_components, str):
            return self.n_components
        if self.n_components != "auto":
            raise ValueError(
                f"`n_components` must be a whole number or 'auto', not {self.n_components!r}."
            )
        sizes = self._sizes()
        return choose_rank(
            codes[:, sizes > 1],
            sizes[sizes > 1].tolist(),
            as_positive("loading_scale", self.loading_scale).item(),
            as_positive("offset_scale", self.offset_scale).item(),
        )

    def _frame(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        return levels.as_frame("X", X)

    def _positions(self, frame: pd.DataFrame) -> list[int]:
        """Return where `frame` has each of `_columns`."""
        fitted = pd.Index(list(self.categories_), tupleize_cols=False)
        order = column_order("X", frame.columns, fitted)
        if order is None and len(frame.columns) != len(fitted):
            raise ValueError(
                f"X has {frame.shape[1]} features, but {type(self).__name__} is expecting "
                f"{len(fitted)} features as input."
            )
        places = {name: j if order is None else order[j] for j, name in enumerate(fitted)}
        return [places[column.name] for column in self._columns]

    def _encode(self, frame: pd.DataFrame) -> Codes:
        ordered = frame.iloc[:, self._positions(frame)]
        return levels.encode_table(self._columns, ordered, self.handle_unknown == "ignore")

    def _align(self, codes: Codes) -> None:
        """Take from the draws the shifts and rotations that change no probability."""
        posterior: Any = self.idata_["posterior"]
        runs, sizes = levels.level_runs(self._columns), self._sizes()
        loadings, offsets = self._draws("w"), self._draws("mu")
        # The loadings of rare levels are mostly their prior, and must not steer the axes.
        weights = np.empty((sum(sizes), 1))
        for column, cells, run in zip(self._columns, codes.T, runs, strict=True):
            counts = levels.level_counts(column, cells) + 0.5
            loadings[:, run] -= np.average(loadings[:, run], 1, counts, keepdims=True)
            weights[run, 0] = np.sqrt(counts / counts.sum())
        loadings *= weights
        rotation.align(loadings)
        self.explained_variance_ = np.mean(np.sum(loadings**2, axis=1), axis=0)
        # A binary column's loadings mirror each other, so only the levels' ranks can give a sign.
        # Columns often tie too, so the earlier ones count for more.
        commonness = np.concatenate([np.linspace(1, -1, size) for size in sizes])
        balance = (commonness * np.linspace(2, 1, len(commonness))) @ loadings.mean(axis=0)
        loadings *= np.where(balance < 0, -1, 1) / weights

        for name, draws in (("w", loadings), ("mu", offsets)):
            for run in runs:
                draws[:, run] -= draws[:, run].mean(axis=1, keepdims=True)
            raw = posterior[name]
            # Seven digits are far more than the draws' own error, and halve the estimator's size.
            kept = draws[:, self._modelled()].reshape(raw.shape).astype(np.float32)
            posterior[name] = raw.copy(data=kept)

    def _narrow_data(self) -> None:
        """Keep the codes and row numbers in `idata_` in the smallest integers that hold them."""
        for group in ("observed_data", "constant_data"):
            node: Any = self.idata_[group]
            for name, values in list(node.data_vars.items()):
                node[name] = values.astype(np.min_scalar_type(-int(values.max()) - 1))

    def _modelled(self) -> Array:
        """Which levels are in `model_`: those of the columns that have several."""
        return np.repeat(self._sizes() > 1, self._sizes())

    def _sizes(self) -> Array:
        return np.array([len(column.levels) for column in self._columns])

    def _draws(self, name: str) -> Array:
        """Return a parameter's draws for every level, with the chains end to end."""
        posterior: Any = self.idata_["posterior"]
        raw, modelled = np.concatenate(posterior[name].values), self._modelled()
        draws = np.zeros((len(raw), len(modelled), *raw.shape[2:]))
        draws[:, modelled] = raw
        return draws

    def _read_parameters(self) -> None:
        runs = levels.level_runs(self._columns)
        self._parameters = SoftmaxDraws(self._draws("w"), self._draws("mu"), runs)

    def _summarise(self) -> None:
        draws = self._parameters
        self.n_components_ = self._n_features_out = draws.loadings.shape[2]
        index = levels.level_index(self.categories_)
        names = [f"component_{k}" for k in range(self.n_components_)]

        def labelled(table: Array) -> pd.DataFrame:
            return pd.DataFrame(table[self._shown], index, names)

        self.loadings_ = labelled(draws.loadings.mean(axis=0))
        self.loadings_std_ = labelled(draws.loadings.std(axis=0))
        self.components_ = self.loadings_.to_numpy().T
        self.offsets_ = pd.Series(draws.offsets.mean(axis=0)[self._shown], index, name="offset")
        # A level lies where a row does of which nothing else is known.
        lone_cells = np.full((len(index), len(draws.runs)), GAP)
        for position, run in enumerate(draws.runs):
            lone_cells[run, position] = range(run.stop - run.start)
        coordinates, _ = softmax_scores.score_moments(draws, lone_cells, self.tolerance)
        self.level_coordinates_ = labelled(coordinates)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_parameters", None)  # `idata_` holds the same numbers
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__():
            self._read_parameters()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.string = True
        return tags
