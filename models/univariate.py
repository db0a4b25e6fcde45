"""Builders for the location and spread of one measured quantity."""

import numpy as np
import pymc as pm

from conjmc.models import defaults
from conjmc.models.inputs import Values, as_positive, as_scalar, observed_column
from conjmc.models.layout import gamma_precision, new_model, observe, y_container


def normal_mean(
    y: Values, sigma: float, *, mu0: float | None = None, sigma0: float | None = None
) -> pm.Model:
    """Build ``mu ~ N(mu0, sigma0**2)``, ``y ~ N(mu, sigma**2)``.

    Parameters
    ----------
    y : array_like, shape (N,)
        Observations. Missing entries are left out.
    sigma : float
        The known standard deviation of an observation.
    mu0, sigma0 : float, optional
        Prior mean and standard deviation; by default the mean of `y`, and `sigma`.

    Returns
    -------
    pymc.Model
        Its posterior is Normal, with precision ``1 / sigma0**2 + N / sigma**2``.
    """
    values = observed_column(y)
    noise = as_positive("sigma", sigma)
    prior_mean = defaults.centre(values, "mu0") if mu0 is None else as_scalar("mu0", mu0)
    prior_sd = noise if sigma0 is None else as_positive("sigma0", sigma0)
    with new_model(len(values)) as model:
        mu = pm.Normal("mu", mu=prior_mean, sigma=prior_sd)
        observe(pm.Normal, y_container(values), mu=mu, sigma=noise)
    return model


def normal_precision(
    y: Values, mu: float, *, a: float = defaults.UNIT_SHAPE, b: float | None = None
) -> pm.Model:
    """Build ``precision ~ Gamma(a, b)``, ``y ~ N(mu, 1 / precision)``.

    Parameters
    ----------
    y : array_like, shape (N,)
        Observations. Missing entries are left out.
    mu : float
        The known mean.
    a, b : float, optional
        Prior shape and rate; by default ``b = a * mean((y - mu)**2)``.

    Returns
    -------
    pymc.Model
        Its posterior is ``Gamma(a + N / 2, b + sum((y - mu)**2) / 2)``.
    """
    values = observed_column(y)
    mean = as_scalar("mu", mu)
    with new_model(len(values)) as model:
        precision = gamma_precision(a, b, lambda: defaults.mean_square(values - mean, "b"))
        observe(pm.Normal, y_container(values), mu=mean, tau=precision)
    return model


def normal_gamma(
    y: Values,
    *,
    mu0: float | None = None,
    beta: float = 1.0,
    a: float = defaults.UNIT_SHAPE,
    b: float | None = None,
) -> pm.Model:
    """Build ``y ~ N(mu, 1 / precision)`` under a Normal-Gamma prior.

    ``precision ~ Gamma(a, b)`` and ``mu ~ N(mu0, 1 / (beta * precision))``.

    Parameters
    ----------
    y : array_like, shape (N,)
        Observations. Missing entries are left out.
    mu0 : float, optional
        Prior mean; by default the mean of `y`.
    beta : float
        The number of observations that `mu0` is worth.
    a, b : float, optional
        Prior shape and rate; by default ``b = a * var(y)``.

    Returns
    -------
    pymc.Model
        Its posterior is Normal-Gamma, with ``beta + N`` and ``a + N / 2``.
    """
    values = observed_column(y)
    prior_mean = defaults.centre(values, "mu0") if mu0 is None else as_scalar("mu0", mu0)
    with new_model(len(values)) as model:
        precision = gamma_precision(a, b, lambda: defaults.variance(values, "b"))
        mu = pm.Normal("mu", mu=prior_mean, tau=as_positive("beta", beta) * precision)
        observe(pm.Normal, y_container(values), mu=mu, tau=precision)
    return model


def student_t(
    y: Values,
    *,
    nu: float = 4.0,
    mu0: float | None = None,
    sigma0: float | None = None,
    scale: float | None = None,
) -> pm.Model:
    """Build ``y ~ StudentT(nu, mu, sigma)``, which is robust to outliers.

    ``mu ~ N(mu0, sigma0**2)`` and ``sigma ~ LogNormal(log(scale), 1)``.

    Parameters
    ----------
    y : array_like, shape (N,)
        Observations. Missing entries are left out.
    nu : float
        The known degrees of freedom.
    mu0, sigma0 : float, optional
        Prior mean and standard deviation of ``mu``; by default the median of `y`, and `scale`.
    scale : float, optional
        Prior median of ``sigma``; by default 1.4826 median absolute deviations of `y`.

    Returns
    -------
    pymc.Model
        Its posterior has no closed form.
    """
    values = observed_column(y)
    spread = as_positive(
        "scale", defaults.robust_scale(values, "scale") if scale is None else scale
    )
    prior_sd = spread if sigma0 is None else as_positive("sigma0", sigma0)
    if mu0 is None:
        defaults.require_rows(values, "mu0")
    prior_mean = as_scalar("mu0", np.median(values) if mu0 is None else mu0)
    with new_model(len(values)) as model:
        mu = pm.Normal("mu", mu=prior_mean, sigma=prior_sd)
        # A prior with density at zero would leave the posterior improper on heavily tied data.
        sigma = pm.LogNormal("sigma", mu=np.log(spread), sigma=np.float64(1))
        observe(pm.StudentT, y_container(values), nu=as_positive("nu", nu), mu=mu, sigma=sigma)
    return model
