"""Builders for the location and scale of one measured quantity."""

import numpy as np
import pymc as pm

from conjmc.models.builders import defaults, format_1
from conjmc.models.builders.layout import gamma_precision, new_model, observe, y_container
from conjmc.models.inputs.arrays import Values, as_positive, as_scalar, observed_column
from conjmc.numerics.arrays import Array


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
        Prior mean and standard deviation; by default the mean of `y`, and ten times `sigma`.
        Given `mu0`, `sigma0` defaults to `sigma`.

    Returns
    -------
    pymc.Model
        Its posterior is Normal, with precision ``1 / sigma0**2 + N / sigma**2``.
    """
    values = observed_column(y)
    noise = as_positive("sigma", sigma)
    prior_mean = defaults.centre(values, "mu0") if mu0 is None else as_scalar("mu0", mu0)
    prior_sd = as_positive(
        "sigma0", noise / defaults.worth(mu0) ** 0.5 if sigma0 is None else sigma0
    )
    with new_model(len(values)) as model:
        mu = pm.Normal("mu", mu=prior_mean, sigma=prior_sd)
        observe(pm.Normal, y_container(values), mu=mu, sigma=noise)
    given = {"sigma": noise, "mu0": mu0, "sigma0": sigma0}
    return format_1.remember(model, format_1.by_halves, normal_mean, **given)


def normal_precision(
    y: Values, mu: float, *, a: float | None = None, b: float | None = None
) -> pm.Model:
    """Build ``precision ~ Gamma(a, b)``, ``y ~ N(mu, 1 / precision)``.

    Parameters
    ----------
    y : array_like, shape (N,)
        Observations. Missing entries are left out.
    mu : float
        The known mean.
    a, b : float, optional
        Prior shape and rate; by default worth a tenth of an observation. Given only one,
        ``a = 1/2`` or ``b = a * mean((y - mu)**2)``.

    Returns
    -------
    pymc.Model
        Its posterior is ``Gamma(a + N / 2, b + sum((y - mu)**2) / 2)``.
    """
    values = observed_column(y)
    mean = as_scalar("mu", mu)

    def variance() -> Array:
        return defaults.mean_square(values - mean, "b")

    with new_model(len(values)) as model:
        precision = gamma_precision(
            a, b, variance, lambda: defaults.covering_rate(variance(), len(values), 0)
        )
        observe(pm.Normal, y_container(values), mu=mean, tau=precision)
    return format_1.remember(model, format_1.by_halves, normal_precision, mu=mean, a=a, b=b)


def normal_gamma(
    y: Values,
    *,
    mu0: float | None = None,
    beta: float | None = None,
    a: float | None = None,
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
    beta : float, optional
        The number of observations that `mu0` is worth: by default 1 if it is given, else 0.01.
    a, b : float, optional
        Prior shape and rate; by default such that the 95% interval of ``mu`` is the classical t
        interval. Given only one, ``a = 1/2`` or ``b = a * var(y)``.

    Returns
    -------
    pymc.Model
        Its posterior is Normal-Gamma, with ``beta + N`` and ``a + N / 2``.
    """
    values = observed_column(y)
    prior_mean = defaults.centre(values, "mu0") if mu0 is None else as_scalar("mu0", mu0)
    worth, n_rows = as_positive("beta", defaults.worth(mu0) if beta is None else beta), len(values)

    def variance() -> Array:
        return defaults.variance(values, "b")

    def covering_rate() -> Array:
        return defaults.covering_rate(variance() * n_rows / (n_rows - 1), n_rows, 1)

    with new_model(n_rows) as model:
        precision = gamma_precision(a, b, variance, covering_rate)
        mu = pm.Normal("mu", mu=prior_mean, tau=worth * precision)
        observe(pm.Normal, y_container(values), mu=mu, tau=precision)
    return format_1.remember(model, format_1.by_halves, normal_gamma, mu0=mu0, beta=beta, a=a, b=b)


def student_t(
    y: Values,
    *,
    nu: float = 4.0,
    mu0: float | None = None,
    sigma0: float | None = None,
    scale: float | None = None,
) -> pm.Model:
    """Build ``y ~ StudentT(nu, mu, sigma)``, which is robust to outliers.

    ``mu ~ N(mu0, sigma0**2)`` and ``sigma ~ LogNormal(log(scale), width)``.

    Parameters
    ----------
    y : array_like, shape (N,)
        Observations. Missing entries are left out.
    nu : float
        The known degrees of freedom.
    mu0, sigma0 : float, optional
        Prior mean and standard deviation of ``mu``; by default the median of `y`, and 100 times
        its range. Given `mu0`, `sigma0` defaults to `scale`.
    scale : float, optional
        Prior median of ``sigma``, with a width of 1. By default it is a robust standard
        deviation of `y`, with a width of 3; or, if most of `y` is tied, the plain one.

    Returns
    -------
    pymc.Model
        Its posterior has no closed form.
    """
    values = observed_column(y)
    sd = as_positive("scale", defaults.robust_scale(values, "scale") if scale is None else scale)
    # If most rows are tied, only its prior keeps `sigma` from zero, so that must be narrow.
    width = 3 if scale is None and defaults.median_deviation(values) else 1
    if width > 1:
        # The median deviation of three rows is their smaller gap, which can be tiny by chance.
        quartiles = np.quantile(values, [0.25, 0.75])
        sd = np.maximum(sd, np.ptp(quartiles) / 1.349)  # their gap in a standard Normal
    if mu0 is None:
        defaults.require_rows(values, "mu0")
    default_sd = 100 * np.maximum(sd, np.ptp(values)) if mu0 is None else sd
    prior_sd = as_positive("sigma0", default_sd if sigma0 is None else sigma0)
    prior_mean = as_scalar("mu0", np.median(values) if mu0 is None else mu0)
    with new_model(len(values)) as model:
        mu = pm.Normal("mu", mu=prior_mean, sigma=prior_sd)
        # A prior with density at zero would leave the posterior improper on heavily tied data.
        sigma = pm.LogNormal("sigma", mu=np.log(sd), sigma=np.float64(width))
        observe(pm.StudentT, y_container(values), nu=as_positive("nu", nu), mu=mu, sigma=sigma)
    given = {"nu": nu, "mu0": mu0, "sigma0": sigma0, "scale": scale}
    return format_1.remember(model, format_1.by_halves, student_t, **given)
