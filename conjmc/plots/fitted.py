"""Checks of a fitted estimator and of a choice of its components, for the plots of estimators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy


def is_categorical(estimator: Any) -> bool:
    """Whether it is a `CategoricalPCA`. Raises unless it is a fitted estimator of conjmc's."""
    # scikit-learn is slow to import, and the other plots do without it.
    from sklearn.utils.validation import check_is_fitted

    from conjmc.models.estimators.categorical.estimator import CategoricalPCA
    from conjmc.models.estimators.transformer import ModelTransformer

    if not isinstance(estimator, ModelTransformer):
        raise TypeError(
            f"expected an estimator from `conjmc.models`, not {type(estimator).__name__}; "
            "of a Pipeline, pass the step"
        )
    check_is_fitted(estimator)
    return isinstance(estimator, CategoricalPCA)


def chosen_components(estimator: Any, components: int | Sequence[int]) -> list[int]:
    chosen, count = np.ravel(components).tolist(), estimator.n_components_
    if not chosen or not all(isinstance(k, int) and 0 <= k < count for k in chosen):
        raise ValueError(f"`components` must be among 0 to {count - 1}, not {components!r}")
    return list(chosen)


def normal_reach(ci_prob: float) -> float:
    """How many standard deviations a Normal's central interval reaches on each side."""
    return float(scipy.special.ndtri((1 + ci_prob) / 2))


def level_name(column: Any, level: Any) -> str:
    return f"{column}: {level}"
