"""Textbook models, each built as a plain ``pm.Model``, and estimators that fit them."""

import importlib
from typing import TYPE_CHECKING

from conjmc.models import pickles
from conjmc.models.builders.counts import (
    beta_bernoulli,
    beta_binomial,
    dirichlet_categorical,
    dirichlet_multinomial,
)
from conjmc.models.builders.latent import cca, pls, ppca, supervised_pca
from conjmc.models.builders.mixed import categorical_pca, mixed_pca
from conjmc.models.builders.mixtures import gaussian_mixture, latent_classes
from conjmc.models.builders.multivariate import mvnormal_mean, mvnormal_precision, normal_wishart
from conjmc.models.builders.regression import curve_fit, linear_regression
from conjmc.models.builders.univariate import normal_gamma, normal_mean, normal_precision, student_t

if TYPE_CHECKING:
    from conjmc.models.estimators.discriminant.estimator import PLSDA
    from conjmc.models.estimators.linear import CCA, PLS, PPCA, SupervisedPCA
    from conjmc.models.estimators.mixed.categorical import CategoricalPCA
    from conjmc.models.estimators.mixed.estimator import MixedPCA

__all__ = [
    "CCA",
    "PLS",
    "PLSDA",
    "PPCA",
    "CategoricalPCA",
    "MixedPCA",
    "SupervisedPCA",
    "beta_bernoulli",
    "beta_binomial",
    "categorical_pca",
    "cca",
    "curve_fit",
    "dirichlet_categorical",
    "dirichlet_multinomial",
    "gaussian_mixture",
    "latent_classes",
    "linear_regression",
    "mixed_pca",
    "mvnormal_mean",
    "mvnormal_precision",
    "normal_gamma",
    "normal_mean",
    "normal_precision",
    "normal_wishart",
    "pls",
    "ppca",
    "student_t",
    "supervised_pca",
]

_MODULES = {
    "CategoricalPCA": "mixed.categorical",
    "MixedPCA": "mixed.estimator",
    "PLSDA": "discriminant.estimator",
}

pickles.register_earlier_modules()


def __getattr__(name: str) -> object:
    if name in __all__:  # an estimator: scikit-learn is slow to import, so it waits until now
        module = _MODULES.get(name, "linear")
        return getattr(importlib.import_module(f"conjmc.models.estimators.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
