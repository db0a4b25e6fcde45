"""Builders for outcomes that are linear in their weights."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from conjmc.models import defaults
from conjmc.models.basis import Basis, design_matrix, polynomial
from conjmc.models.inputs import Array, Values, as_column, as_flag, as_positive, as_scalar
from conjmc.models.labels import (
    Labels,
    as_positive_definite,
    as_vector,
    column_labels,
    implied_width,
    paired_rows,
    rows_first,
)
from conjmc.models.layout import gamma_precision, new_model, observe, y_container


def curve_fit(
    x: Values,
    y: Values,
    degree: int | None = None,
    *,
    alpha: float | None = None,
    beta: float | None = None,
    basis: Basis | None = None,
) -> pm.Model:
    """Build ``w ~ N(0, I / alpha)``, ``y ~ N(basis(x) @ w, 1 / beta)``.

    Parameters
    ----------
    x : array_like, shape (N,)
        Inputs, held in the ``pm.Data`` named ``x``. With a `basis`, shape (N, P) works too.
    y : array_like, shape (N,)
        Outcomes. Rows with a missing outcome are left out.
    degree : int, optional
        The basis is ``1, x, ..., x**degree``, unless `basis` is given.
    alpha, beta : float, optional
        Precisions of the weights and of the noise. One that is left out becomes a free variable
        of that name, with a Gamma prior of shape 1/2 that is scaled on the data.
    basis : callable, optional
        Maps `x` to the (N, M) design matrix, row by row, in PyTensor or in NumPy.

    Returns
    -------
    pymc.Model
        Given `alpha` and `beta`, its posterior is Normal, with precision
        ``alpha * I + beta * basis(x).T @ basis(x)``.
    """
    inputs, outcomes = _regression_rows(x, y)
    if basis is None:
        inputs, basis = as_column("x", inputs), polynomial(degree)
    with new_model(len(outcomes)) as model:
        if inputs.ndim == 2:
            model.add_coord("feature", list(_features(x, y, inputs)))
        x_data = _x_container(inputs)
        design, design_values = design_matrix(basis, x_data)
        model.add_coord("term", range(design_values.shape[1]))

        if alpha is None:
            # Weights of this variance give curves as large as the outcomes.
            row_norms = np.linalg.norm(design_values, axis=1)
            outcome_size = defaults.mean_square(outcomes, "alpha")
            design_size = defaults.mean_square(row_norms, "alpha", "basis(x)")
            weight_precision = _weak_precision("alpha", outcome_size / design_size)
        else:
            weight_precision = as_positive("alpha", alpha)
        if beta is None:
            noise = defaults.noise_variance(design_values, outcomes, "beta", centred=False)
            noise_precision = _weak_precision("beta", noise)
        else:
            noise_precision = as_positive("beta", beta)

        w = pm.Normal("w", mu=0, tau=weight_precision, dims="term")
        _observe_outcomes(outcomes, x_data, pt.dot(design, w), noise_precision)
    return model


def linear_regression(
    x: Values,
    y: Values,
    fit_intercept: bool = True,
    *,
    w0: Values | None = None,
    w_precision: Values | None = None,
    intercept0: float | None = None,
    intercept_precision: float = 1.0,
    a: float = defaults.UNIT_SHAPE,
    b: float | None = None,
) -> pm.Model:
    """Build ``y ~ N(intercept + x @ w, 1 / precision)`` under a Normal-Gamma prior.

    ``precision ~ Gamma(a, b)``, ``w ~ N(w0, inv(precision * w_precision))`` and
    ``intercept ~ N(intercept0, 1 / (precision * intercept_precision))``.

    Parameters
    ----------
    x : array_like, shape (N,) or (N, P)
        Covariates, held in that shape in the ``pm.Data`` named ``x``.
    y : array_like, shape (N,)
        Outcomes. Rows with a missing outcome are left out.
    fit_intercept : bool
        Whether the model has an ``intercept``, the mean outcome at ``x = 0``.
    w0 : array_like of shape (P,), optional
        Prior mean of ``w``; by default the least-squares weights.
    w_precision : array_like of shape (), (P,) or (P, P), optional
        Prior precision of ``w`` relative to the noise's. By default the covariance of `x` (about
        zero without an intercept), or its diagonal if the columns are collinear.
    intercept0 : float, optional
        Prior mean of ``intercept``. By default ``mean(y) - mean(x) @ w``, which puts the prior
        on the line's height amid the data, wherever the origin is.
    intercept_precision : float
        The number of observations that `intercept0` is worth.
    a, b : float, optional
        Prior shape and rate; by default `b` is `a` times the least-squares residual variance.

    Returns
    -------
    pymc.Model
        Its posterior is Normal-Gamma.
    """
    fit_intercept = as_flag("fit_intercept", fit_intercept)
    if intercept0 is not None and not fit_intercept:
        raise ValueError("`intercept0` needs `fit_intercept=True`.")
    inputs, outcomes = _regression_rows(x, y)
    if inputs.shape == (0,) and (width := implied_width(w0=w0, w_precision=w_precision)) > 1:
        inputs = np.empty((0, width))
    columns = _as_matrix(inputs)
    features = _features(x, y, inputs, w0, w_precision)
    if w0 is None:
        w0 = defaults.least_squares_weights(columns, outcomes, "w0", centred=fit_intercept)
    if w_precision is None:
        w_precision = defaults.row_information(columns, "w_precision", centred=fit_intercept)

    with new_model(len(outcomes), feature=features) as model:
        x_data = _x_container(inputs)
        precision = gamma_precision(
            a, b, lambda: defaults.noise_variance(columns, outcomes, "b", centred=fit_intercept)
        )
        w = pm.MvNormal(
            "w",
            mu=as_vector("w0", w0, features),
            tau=as_positive_definite("w_precision", w_precision, features) * precision,
            dims="feature",
        )
        mean = pt.dot(_as_matrix(x_data), w)
        if fit_intercept:
            if intercept0 is None:
                x_centre = defaults.centre(columns, "intercept0")
                prior_mean = defaults.centre(outcomes, "intercept0") - pt.dot(x_centre, w)
            else:
                prior_mean = as_scalar("intercept0", intercept0)
            worth = as_positive("intercept_precision", intercept_precision)
            mean = pm.Normal("intercept", mu=prior_mean, tau=worth * precision) + mean
        _observe_outcomes(outcomes, x_data, mean, precision)
    return model


def _regression_rows(x: Values, y: Values) -> tuple[Array, Array]:
    inputs, outcomes = paired_rows("x", x, y)
    if inputs.ndim not in {1, 2} or inputs.shape[1:] == (0,):
        raise ValueError(f"`x` must be a vector or a table, but has shape {inputs.shape}.")
    return inputs, outcomes


def _as_matrix(x: pt.TensorVariable) -> pt.TensorVariable:
    return x[:, None] if x.ndim == 1 else x


def _features(x: Values, y: Values, inputs: Array, *hyperparameters: Values | None) -> Labels:
    if inputs.ndim == 1 and isinstance(x, pd.Series | xr.DataArray) and x.name is not None:
        return pd.Index([x.name])
    return column_labels("x", rows_first(x, y), _as_matrix(inputs).shape[1], *hyperparameters)


def _x_container(inputs: Array) -> pt.TensorVariable:
    return pm.Data("x", inputs, dims=("obs", "feature")[: inputs.ndim])


def _weak_precision(name: str, variance: Array) -> pt.TensorVariable:
    shape = np.float64(defaults.UNIT_SHAPE)
    return pm.Gamma(name, alpha=shape, beta=shape * variance)


def _observe_outcomes(
    outcomes: Array,
    x_data: pt.TensorVariable,
    mean: pt.TensorVariable,
    precision: pt.TensorVariable,
) -> None:
    # The length follows `x`, so that predicting needs no placeholder outcomes.
    observe(pm.Normal, y_container(outcomes), mu=mean, tau=precision, shape=(x_data.shape[0],))
