"""Builders for Gaussian mixtures and latent classes."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

from conjmc.data.containers import unwrap
from conjmc.data.floats import as_floats
from conjmc.data.labels import text_of
from conjmc.models.builders import defaults
from conjmc.models.builders.clusters import within_covariance
from conjmc.models.builders.layout import (
    dirichlet,
    new_model,
    observe,
    prior_mean,
    wishart_degrees,
    wishart_precision,
    y_container,
)
from conjmc.models.builders.mixed import observed_columns, varying_columns
from conjmc.models.inputs.arrays import (
    Values,
    as_count,
    as_positive,
    given,
)
from conjmc.models.inputs.columns import read_cells
from conjmc.models.inputs.labels import as_positive_definite, labelled_table
from conjmc.models.inputs.levels import as_frame
from conjmc.numerics.arrays import Array

# The rows' worth of scatter that a typical cluster gains from its distance to `mu0`.
_DISTANCE_WORTH = 0.1


def gaussian_mixture(
    y: Values,
    n_components: int,
    *,
    alpha: Values = 1.0,
    mu0: Values | None = None,
    beta: float | None = None,
    nu: float | None = None,
    scale: Values | None = None,
) -> pm.Model:
    """Build ``y ~ sum(w[k] * N(mu[k], inv(precision[k])))``, with ``w ~ Dirichlet(alpha)``.

    Each component has ``precision ~ Wishart(scale, nu)`` and ``mu ~ N(mu0, inv(beta *
    precision))``. For one column that Wishart is ``Gamma(nu / 2, 1 / (2 * scale))``.

    Parameters
    ----------
    y : array_like, shape (N,) or (N, D)
        Observations. Missing cells are left out exactly. Rows with no other cell are dropped, and
        then ``obs`` labels the rest by their positions in `y`.
    n_components : int
        Two or more.
    alpha : float or array_like of shape (n_components,)
        Prior counts of the weights. Well below 1, surplus components are left empty.
    mu0 : array_like of shape (D,), optional
        Prior mean; by default the column means of `y`.
    beta : float, optional
        The number of rows that `mu0` is worth. By default it is 0.01, or so much less that the
        means may lie as far from `mu0` as the rows do.
    nu : float, optional
        Prior degrees of freedom, above D - 1; by default D + 1.
    scale : array_like of shape (D, D), optional
        By default ``inv(C)``, where C has each column's least variance in a rough clustering of
        `y`, and the pooled correlations. Given `nu`, it is ``inv(C) / nu``.

    Returns
    -------
    pymc.Model
        Its draws have the components in a random order: pass them to `conjmc.relabel`. Gaps hold
        0 in ``y_data``, and are masked by ``y_seen``.
    """
    components = _components(n_components)
    table, features = _as_table(y, mu0=mu0, scale=scale)
    is_kept = ~np.isnan(table).all(axis=1)
    table, size = table[is_kept], len(features)
    centre = prior_mean(mu0, table, features)
    degrees = wishart_degrees(size + 1 if nu is None else nu, size)
    if scale is None:
        inverse = np.linalg.inv(within_covariance(table, n_components, "scale"))
        scale = (inverse + inverse.T) / 2 / (1 if nu is None else degrees)
    matrix = as_positive_definite("scale", scale, features)
    worth = as_positive("beta", _worth(table - centre, matrix) if beta is None else beta)

    coords = {"feature": features, "other_feature": features} if size > 1 else {}
    with _new_model(is_kept, component=components, **coords) as model:
        w = dirichlet("w", alpha, components, "component")
        if size == 1:
            precision = pm.Gamma("precision", degrees / 2, 0.5 / matrix[0, 0], dims="component")
            mu = pm.Normal("mu", centre[0], tau=worth * precision, dims="component")
            parts = pm.Normal.dist(mu, tau=precision)
            observe(pm.Mixture, y_container(table[:, 0]), w=w, comp_dists=parts)
            return model
        precision = wishart_precision(degrees, matrix, "component")
        # Given `tau`, or a bare inverse, a model's logp in PyMC is wrong for a batch of vectors.
        cov = pt.linalg.inv(precision) / worth
        mu = pm.MvNormal("mu", centre, cov, dims=("component", "feature"))
        if (gaps := np.isnan(table)).any():
            seen = pm.Data("y_seen", 1.0 * ~gaps, dims=("obs", "feature"))
            parts = [_without_gaps(mu[k], precision[k], seen, size) for k in components]
        else:
            parts = pm.MvNormal.dist(mu, tau=precision)
        observe(pm.Mixture, y_container(np.where(gaps, 0, table), "feature"), w=w, comp_dists=parts)
    return model


def latent_classes(
    y: Values, n_components: int, *, alpha: Values = 1.0, level_alpha: float = 1.0
) -> pm.Model:
    """Build latent classes: ``z ~ Categorical(w)``, column r ``~ Categorical(p_r[z])``.

    Parameters
    ----------
    y : DataFrame or array_like, shape (N, D)
        Strings, categoricals, booleans or integer codes, with two or more levels in each column.
        Missing cells are left out exactly. Rows with no other cell are dropped, and then ``obs``
        labels the rest by their positions in `y`.
    n_components : int
        The number of classes: two or more.
    alpha : float or array_like of shape (n_components,)
        Prior counts of the classes' shares, ``w ~ Dirichlet(alpha)``.
    level_alpha : float
        The prior count of each level in each class.

    Returns
    -------
    pymc.Model
        Each column is an observed variable, ``y_<column>``, with probabilities ``p_<column>`` over
        the dims ``component`` and ``level_<column>``. The draws have the classes in a random
        order: pass them to `conjmc.relabel`. On many rows, leave ``z`` out of `var_names`.
    """
    components, frame = _components(n_components), as_frame("y", y)
    columns, count = varying_columns(frame, "categorical"), as_positive("level_alpha", level_alpha)
    codes = read_cells(columns, frame)
    is_kept = ~np.isnan(codes).all(axis=1)
    with _new_model(is_kept, component=components) as model:
        z = pm.Categorical("z", dirichlet("w", alpha, components, "component"), dims="obs")
        for column, (data, labels) in zip(
            columns, observed_columns(columns, codes[is_kept], z), strict=True
        ):
            name, levels = str(data.name)[2:].removesuffix("_data"), column.levels
            model.add_coord(f"level_{name}", _storable(levels))
            dims = "component", f"level_{name}"
            p = pm.Dirichlet(f"p_{name}", np.full((n_components, len(levels)), count), dims=dims)
            observe(pm.Categorical, data, p=p[labels])
    return model


def _new_model(is_kept: Array, **coords: pd.Index) -> pm.Model:
    """Counted anew, the rows after a dropped one would each get their neighbour's membership."""
    if is_kept.all():
        return new_model(len(is_kept), **coords)
    return new_model(int(is_kept.sum()), obs=pd.Index(np.flatnonzero(is_kept)), **coords)


def _storable(levels: pd.Index) -> list[Hashable]:
    """A file holds no coord of intervals, say, or of several types, such as 1 and "a"."""
    if levels.inferred_type in {"string", "integer", "floating", "boolean"}:
        return list(levels)
    return list(map(repr if levels.inferred_type.startswith("mixed") else text_of, levels))


def _components(count: int) -> pd.RangeIndex:
    return pd.RangeIndex(as_count("n_components", count, least=2))


def _as_table(y: Values, **hyperparameters: Values | None) -> tuple[Array, pd.Index]:
    held = unwrap(given(y), "y")
    if (cells := as_floats("y", held)).ndim == 1:
        return cells[:, None], pd.RangeIndex(1)
    return labelled_table(held, **hyperparameters)


def _worth(deviations: Array, scale: Array) -> float:
    """Gaps count as lying at the centre, and correlations as absent, since those would clash."""
    squares = np.sum(np.nan_to_num(deviations) ** 2 / np.diag(np.linalg.inv(scale)))
    return float(
        min(defaults.WEAK_WORTH, _DISTANCE_WORTH * len(deviations) / squares if squares else 1)
    )


def _without_gaps(
    mu: pt.TensorVariable, precision: pt.TensorVariable, seen: pt.TensorVariable, size: int
) -> pt.TensorVariable:
    """A gap is independent of the other cells, with a density of 1 at the 0 that it holds."""
    both = seen[:, :, None] * seen[:, None, :]
    cov = pt.switch(both, pt.linalg.inv(precision), np.eye(size) / (2 * np.pi))
    return pm.MvNormal.dist(mu * seen, cov)
