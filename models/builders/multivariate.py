"""Builders for the mean and precision of a multivariate Gaussian."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from conjmc.models.builders import defaults, format_1
from conjmc.models.builders.layout import (
    new_model,
    observe,
    prior_mean,
    wishart_degrees,
    wishart_precision,
    y_container,
)
from conjmc.models.inputs.arrays import Values, as_positive, complete_rows
from conjmc.models.inputs.labels import as_positive_definite, as_vector, labelled_table
from conjmc.numerics.arrays import Array

_NOT_CONJUGATE = "a Wishart prior is conjugate only to complete rows"


def mvnormal_mean(
    y: Values, cov: Values, *, mu0: Values | None = None, cov0: Values | None = None
) -> pm.Model:
    """Build ``mu ~ N(mu0, cov0)``, ``y ~ N(mu, cov)``.

    Parameters
    ----------
    y : array_like, shape (N, D)
        Observations. Missing cells are left out exactly: ``y`` takes the complete rows, and
        ``y_partial_0``, ``y_partial_1``, ... take one pattern of observed cells each.
    cov : array_like, shape (D, D)
        The known covariance of a row.
    mu0 : array_like of shape (D,), optional
        Prior mean; by default the column means of `y`.
    cov0 : array_like of shape (D, D), optional
        Prior covariance; by default 100 times `cov`, or `cov` if `mu0` is given.

    Returns
    -------
    pymc.Model
        Its posterior is Normal, with precision ``inv(cov0) + N * inv(cov)`` on complete rows.
    """
    table, features = labelled_table(y, cov=cov, mu0=mu0, cov0=cov0)
    noise = as_positive_definite("cov", cov, features)
    centre, prior_cov = prior_mean(mu0, table, features), noise / defaults.worth(mu0)
    if cov0 is not None:
        prior_cov = as_positive_definite("cov0", cov0, features)
    present = ~np.isnan(table)
    complete = present.all(axis=1)
    with new_model(int(complete.sum()), feature=features) as model:
        mu = pm.MvNormal("mu", mu=centre, cov=prior_cov, dims="feature")
        observe(pm.MvNormal, y_container(table[complete], "feature"), mu=mu, cov=noise)

        # A row's observed cells follow the matching sub-vector and sub-matrix.
        for number, pattern in enumerate(np.unique(present[~complete & present.any(1)], axis=0)):
            columns = np.flatnonzero(pattern)
            cells = table[(present == pattern).all(axis=1)][:, columns]
            row_dim, column_dim = f"obs_partial_{number}", f"feature_partial_{number}"
            model.add_coord(column_dim, list(features[columns]))
            data = pm.Data(f"y_partial_{number}_data", cells, dims=(row_dim, column_dim))
            observe(pm.MvNormal, data, mu=mu[columns], cov=noise[np.ix_(columns, columns)])
    if cov0 is not None:
        return model
    return format_1.remember(model, format_1.mvnormal_mean, mvnormal_mean, mu0=centre, cov=noise)


def mvnormal_precision(
    y: Values, mu: Values, *, nu: float | None = None, scale: Values | None = None
) -> pm.Model:
    """Build ``precision ~ Wishart(scale, nu)``, ``y ~ N(mu, inv(precision))``.

    Parameters
    ----------
    y : array_like, shape (N, D)
        Observations. Wholly missing rows are left out; partly missing ones are an error.
    mu : array_like, shape (D,)
        The known mean.
    nu : float, optional
        Prior degrees of freedom, above D - 1; by default D.
    scale : array_like of shape (D, D), optional
        Prior scale; by default a multiple of ``inv(C)``, with C the mean outer product of
        ``y - mu``, that centres the posterior on its estimate. Given `nu`, it is ``inv(C) / nu``.

    Returns
    -------
    pymc.Model
        Its posterior is Wishart, with ``nu + N`` and ``inv(inv(scale) + N * C)``.
    """
    table, features = labelled_table(y, mu=mu, scale=scale)
    rows = complete_rows(table, _NOT_CONJUGATE)
    mean = as_vector("mu", mu, features)
    with new_model(len(rows), feature=features, other_feature=features) as model:
        precision = _precision(nu, scale, features, rows, mean)
        observe(pm.MvNormal, y_container(rows, "feature"), mu=mean, tau=precision)
    given = {"mu": mean, "nu": nu, "scale": scale}
    return format_1.remember(model, format_1.by_halves, mvnormal_precision, **given)


def normal_wishart(
    y: Values,
    *,
    mu0: Values | None = None,
    beta: float | None = None,
    nu: float | None = None,
    scale: Values | None = None,
) -> pm.Model:
    """Build ``y ~ N(mu, inv(precision))`` under a Normal-Wishart prior.

    ``precision ~ Wishart(scale, nu)`` and ``mu ~ N(mu0, inv(beta * precision))``.

    Parameters
    ----------
    y : array_like, shape (N, D)
        Observations. Wholly missing rows are left out; partly missing ones are an error.
    mu0 : array_like of shape (D,), optional
        Prior mean; by default the column means of `y`.
    beta : float, optional
        The number of observations that `mu0` is worth: by default 1 if it is given, else 0.01.
    nu : float, optional
        Prior degrees of freedom, above D - 1; by default D.
    scale : array_like of shape (D, D), optional
        Prior scale; by default a multiple of ``inv(C)``, with C the covariance of `y`, at which
        the means and new rows are covered. Given `nu`, it is ``inv(C) / nu``.

    Returns
    -------
    pymc.Model
        Its posterior is Normal-Wishart, with ``beta + N`` and ``nu + N``.
    """
    table, features = labelled_table(y, mu0=mu0, scale=scale)
    rows = complete_rows(table, _NOT_CONJUGATE)
    centre = prior_mean(mu0, rows, features)
    with new_model(len(rows), feature=features, other_feature=features) as model:
        precision = _precision(nu, scale, features, rows, None)
        worth = as_positive("beta", defaults.worth(mu0) if beta is None else beta)
        mu = pm.MvNormal("mu", mu=centre, tau=worth * precision, dims="feature")
        observe(pm.MvNormal, y_container(rows, "feature"), mu=mu, tau=precision)
    given = {"mu0": mu0, "beta": beta, "nu": nu, "scale": scale}
    return format_1.remember(model, format_1.by_halves, normal_wishart, **given)


def _precision(
    nu: float | None, scale: Values | None, features: pd.Index, rows: Array, mean: Array | None
) -> pt.TensorVariable:
    """Add `precision`; `mean` is that of the rows, if it is known."""
    size = len(features)
    degrees = wishart_degrees(size if nu is None else nu, size)
    if scale is None:
        centre = defaults.centre(rows, "scale") if mean is None else mean
        inverse = defaults.inverse_moments(rows - centre, "scale")
        if nu is None:
            scale = inverse / defaults.covering_wishart_rows(len(rows), size, int(mean is None))
        else:
            scale = inverse / degrees
    return wishart_precision(degrees, as_positive_definite("scale", scale, features))
