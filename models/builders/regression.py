"""Builders for outcomes that are linear in their weights."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from conjmc.models.builders import defaults, format_1
from conjmc.models.builders.basis import Basis, design_matrix, legendre, polynomial, term_units
from conjmc.models.builders.layout import gamma_precision, new_model, observe_outcomes, x_container
from conjmc.models.builders.least_squares import LeastSquares, WeightPrior
from conjmc.models.inputs.arrays import Values, as_column, as_flag, as_positive, as_scalar
from conjmc.models.inputs.labels import (
    as_positive_definite,
    as_vector,
    column_labels,
    implied_width,
    paired_rows,
    rows_first,
)
from conjmc.numerics.arrays import Array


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
        of that name, with a weak Gamma prior that is scaled on the data. A free `alpha` has no
        units of `x`: it is the precision of the weights of Legendre polynomials over the range
        of `x`, or of a `basis` whose powers of `x` are scaled to a mean square of one.
    basis : callable, optional
        Maps `x` to the (N, M) design matrix, row by row, in PyTensor or in NumPy.

    Returns
    -------
    pymc.Model
        Given `alpha` and `beta`, its posterior is Normal, with precision
        ``alpha * I + beta * basis(x).T @ basis(x)``. ``w`` always weighs the basis as given.
        Where `alpha` is free and the powers are too collinear to compute with, ``w`` is a
        Deterministic of the free ``w_legendre``.
    """
    inputs, outcomes = _regression_rows(x, y)
    is_polynomial = basis is None
    if basis is None:
        inputs, basis = as_column("x", inputs), polynomial(degree)
    given = {
        name: value if value is None else as_positive(name, value)
        for name, value in (("alpha", alpha), ("beta", beta))
    }
    with new_model(len(outcomes)) as model:
        if inputs.ndim == 2:
            model.add_coord("feature", list(_features(x, y, inputs)))
        x_data = x_container(inputs)
        design, values = design_matrix(basis, x_data)
        model.add_coord("term", range(values.shape[1]))
        if alpha is not None:
            curve = pt.dot(design, pm.Normal("w", mu=0, tau=given["alpha"], dims="term"))
        elif is_polynomial:
            curve, values = _polynomial_curve(x_data, design, values.shape[1], outcomes)
        else:
            defaults.require_rows(outcomes, "alpha")
            units = term_units(basis, x_data, values)
            tau = _weight_precision(values / units, outcomes) * units**2
            curve = pt.dot(design, pm.Normal("w", mu=0, tau=tau, dims="term"))

        noise_precision = given["beta"]
        if beta is None:
            noise = LeastSquares(values, outcomes, "beta", centred=False).noise_variance("beta")
            noise_precision = _gamma("beta", defaults.WEAK_SHAPE, noise)
        observe_outcomes(outcomes, x_data, curve, noise_precision)
    return format_1.remember(model, format_1.curve_fit, curve_fit, basis=basis, **given)


def linear_regression(
    x: Values,
    y: Values,
    fit_intercept: bool = True,
    *,
    w0: Values | None = None,
    w_precision: Values | None = None,
    intercept0: float | None = None,
    intercept_precision: float | None = None,
    a: float | None = None,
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
        Prior mean of ``w``; by default the least-squares weights. If those fit any `y`, as with
        more columns than rows, the default of `w0` and `w_precision` is a ridge about zero.
    w_precision : array_like of shape (), (P,) or (P, P), optional
        Prior precision of ``w`` relative to the noise's. By default at most a hundredth of the
        covariance of `x` (about zero without an intercept). Given `w0`, it is that covariance, or
        its diagonal if the columns are collinear.
    intercept0 : float, optional
        Prior mean of ``intercept``. By default ``mean(y) - mean(x) @ w``, which puts the prior
        on the line's value amid the data, wherever the origin is.
    intercept_precision : float, optional
        The number of observations that `intercept0` is worth: 1 if it is given, else 0.01.
    a, b : float, optional
        Prior shape and rate; by default such that the weights' 95% intervals are the classical t
        intervals. Given only one, ``a = 1/2``, or `b` is `a` times the residual variance.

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
    given = {"fit_intercept": fit_intercept, "w0": w0, "w_precision": w_precision, "a": a, "b": b}
    given |= {"intercept0": intercept0, "intercept_precision": intercept_precision}
    fit = LeastSquares(columns, outcomes, "w0" if w0 is None else "b", centred=fit_intercept)
    is_flat, rate = w0 is None and w_precision is None, None
    if is_flat:
        prior = fit.weight_prior()
        w0, w_precision, rate = prior.mean, prior.relative, prior.rate
    w0 = fit.weights if w0 is None else w0
    w_precision = fit.row_information("w_precision") if w_precision is None else w_precision
    w0 = as_vector("w0", w0, features)
    w_precision = as_positive_definite("w_precision", w_precision, features)

    def covering_rate() -> Array:
        if is_flat:
            return fit.covering_rate("b") if rate is None else rate
        n_fitted = int(fit_intercept and intercept0 is None)
        least = defaults.covering_rate(fit.noise_variance("b"), len(outcomes), n_fitted)
        return np.maximum(least, fit.rate_beside(WeightPrior(w0, w_precision), "b"))

    with new_model(len(outcomes), feature=features) as model:
        x_data = x_container(inputs)
        precision = gamma_precision(a, b, lambda: fit.noise_variance("b"), covering_rate)
        w = pm.MvNormal("w", mu=w0, tau=w_precision * precision, dims="feature")
        mean = pt.dot(_as_matrix(x_data), w)
        if fit_intercept:
            if intercept0 is None:
                x_centre = defaults.centre(columns, "intercept0")
                prior_mean = defaults.centre(outcomes, "intercept0") - pt.dot(x_centre, w)
            else:
                prior_mean = as_scalar("intercept0", intercept0)
            if intercept_precision is None:
                intercept_precision = defaults.worth(intercept0)
            worth = as_positive("intercept_precision", intercept_precision)
            mean = pm.Normal("intercept", mu=prior_mean, tau=worth * precision) + mean
        observe_outcomes(outcomes, x_data, mean, precision)
    return format_1.remember(model, format_1.linear_regression, linear_regression, **given)


def _regression_rows(x: Values, y: Values) -> tuple[Array, Array]:
    inputs, outcomes = paired_rows("x", x, y)
    if inputs.ndim not in {1, 2} or inputs.shape[1:] == (0,):
        raise ValueError(f"`x` must be a vector or a table, but has shape {inputs.shape}.")
    return inputs, outcomes


def _as_matrix(x: pt.TensorVariable) -> pt.TensorVariable:
    return x[:, None] if x.ndim == 1 else x


def _features(x: Values, y: Values, inputs: Array, *hyperparameters: Values | None) -> pd.Index:
    if inputs.ndim == 1 and isinstance(x, pd.Series | xr.DataArray) and x.name is not None:
        return pd.Index([x.name])
    return column_labels("x", rows_first(x, y), _as_matrix(inputs).shape[1], *hyperparameters)


def _polynomial_curve(
    x_data: pt.TensorVariable, powers: pt.TensorVariable, n_terms: int, outcomes: Array
) -> tuple[pt.TensorVariable, Array]:
    """Add `alpha` and the weights, under a prior on curves that no change of units moves.

    Returns the curve, and a well-conditioned design that spans the same curves.
    """
    defaults.require_rows(outcomes, "alpha")
    basis, to_powers = legendre(x_data.get_value(), n_terms)
    design, values = design_matrix(basis, x_data)
    alpha = _weight_precision(values, outcomes)
    condition = np.linalg.cond(to_powers / np.abs(to_powers).max(axis=1)[:, None])
    if condition < np.sqrt(defaults.MOST_CONDITION):
        w = pm.MvNormal("w", mu=np.zeros(n_terms), cov=to_powers @ to_powers.T / alpha, dims="term")
        return pt.dot(powers, w), values
    weights = pm.Normal("w_legendre", mu=0, tau=alpha, dims="term")
    pm.Deterministic("w", pt.dot(to_powers, weights), dims="term")
    return pt.dot(design, weights), values


def _weight_precision(design: Array, outcomes: Array) -> pt.TensorVariable:
    """Add `alpha`, about the value that gives curves as large as the outcomes."""
    design_size = defaults.mean_square(np.linalg.norm(design, axis=1), "alpha", "basis(x)")
    variance = defaults.mean_square(outcomes, "alpha") / design_size
    return _gamma("alpha", defaults.UNIT_SHAPE, variance)


def _gamma(name: str, shape: float, variance: Array) -> pt.TensorVariable:
    return pm.Gamma(name, alpha=np.float64(shape), beta=shape * variance)
