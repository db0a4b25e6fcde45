"""Checks of a fitted estimator and of a choice of its components, for the plots of estimators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy


def is_mixed(estimator: Any) -> bool:
    """Whether it is a `MixedPCA`, as a `CategoricalPCA` is.

    Raises unless it is a fitted estimator of conjmc's.
    """
    # scikit-learn is slow to import, and the other plots do without it.
    from sklearn.utils.validation import check_is_fitted

    from conjmc.models.estimators.mixed.estimator import MixedPCA
    from conjmc.models.estimators.transformer import ModelTransformer

    if not isinstance(estimator, ModelTransformer):
        raise TypeError(
            f"expected an estimator from `conjmc.models`, not {type(estimator).__name__}; "
            "of a Pipeline, pass the step"
        )
    check_is_fitted(estimator)
    return isinstance(estimator, MixedPCA)


def is_in_logits(estimator: Any) -> bool:
    """Whether it is a `CategoricalPCA`, whose loadings and variances all have that one unit."""
    from conjmc.models.estimators.mixed.categorical import CategoricalPCA

    return is_mixed(estimator) and isinstance(estimator, CategoricalPCA)


def chosen_components(estimator: Any, components: int | Sequence[int]) -> list[int]:
    chosen, count = np.ravel(components).tolist(), estimator.n_components_
    if not chosen or not all(isinstance(k, int) and 0 <= k < count for k in chosen):
        raise ValueError(f"`components` must be among 0 to {count - 1}, not {components!r}")
    return list(chosen)


def normal_reach(ci_prob: float) -> float:
    """How many standard deviations a Normal's central interval reaches on each side."""
    return float(scipy.special.ndtri((1 + ci_prob) / 2))


def level_name(column: Any, level: Any) -> str:
    return str(column) if isinstance(level, str) and not level else f"{column}: {level}"
