"""Textbook models, each built as a plain ``pm.Model``."""

from conjmc.models.counts import (
    beta_bernoulli,
    beta_binomial,
    dirichlet_categorical,
    dirichlet_multinomial,
)
from conjmc.models.multivariate import mvnormal_mean, mvnormal_precision, normal_wishart
from conjmc.models.regression import curve_fit, linear_regression
from conjmc.models.univariate import normal_gamma, normal_mean, normal_precision, student_t

__all__ = [
    "beta_bernoulli",
    "beta_binomial",
    "curve_fit",
    "dirichlet_categorical",
    "dirichlet_multinomial",
    "linear_regression",
    "mvnormal_mean",
    "mvnormal_precision",
    "normal_gamma",
    "normal_mean",
    "normal_precision",
    "normal_wishart",
    "student_t",
]
