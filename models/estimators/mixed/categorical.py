"""Categorical PCA: the estimator for a mixed table, with every column taken for labels."""

from typing import Any, Literal

import numpy as np

from conjmc.models.builders.mixed_priors import LOADING_SCALE, NOISE_FLOOR, OFFSET_SCALE
from conjmc.models.estimators.mixed.estimator import MixedPCA
from conjmc.numerics.arrays import Array


class CategoricalPCA(MixedPCA):
    """Bayesian PCA of a table of strings, categoricals, booleans or integer codes, with gaps.

    It is ``MixedPCA(kinds="categorical")``, and has its parameters and members, but its axes are
    those of the logits' variance. `loadings_` and `offsets_` have a row for every level, in logits,
    and `idata_` is in single precision.

    Attributes
    ----------
    explained_variance_ : ndarray, shape (K,)
        The variance that each component gives to the logits, with the levels weighted by their
        frequency, summed over the columns. Components are in order of this, and point towards the
        commoner levels, on balance.
    """

    __module__ = "conjmc.models"  # the path that pickles name

    kinds, views, noise_floor = "categorical", None, NOISE_FLOOR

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

    def _column_weights(self) -> Array:
        return np.ones(len(self._table.modelled))

    def _summarise(self) -> None:
        super()._summarise()
        self.explained_variance_ = self._responses().variances()[0].sum(axis=1).mean(axis=0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "categories_" in state and "kinds_" not in state:  # from before there were kinds
            names = list(state["categories_"])
            state = {name: x for name, x in state.items() if name not in ("_parameters", "_shown")}
            state |= {"kinds_": dict.fromkeys(names, "categorical"), "views_": {"x": names}}
            state["_effects"] = {}
        super().__setstate__(state)
