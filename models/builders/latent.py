"""Builders for the Gaussian latent linear models."""

from typing import Unpack

import pymc as pm

from conjmc.models.builders.blocks import Structure
from conjmc.models.builders.factor_model import FactorNoise, Options, factor_model
from conjmc.models.inputs.arrays import Values, as_count
from conjmc.models.inputs.views import read_views


def ppca(
    x: Values, n_components: int, *, noise: FactorNoise = "shared", **options: Unpack[Options]
) -> pm.Model:
    """Build probabilistic PCA: ``z ~ N(0, I)``, ``x ~ N(w @ z + mu, sigma**2 * I)``.

    Parameters
    ----------
    x : array_like, shape (N, D)
        Missing cells are left out of the likelihood, and rows with no other cell out of the model.
    n_components : int
        The length of ``z``.
    noise : {"shared", "per_view", "diagonal"}
        One ``sigma`` in all, one for each view, or one for each column (factor analysis).
    relevance : bool, optional
        Give each component's loadings a half-normal scale, so that needless ones shrink away.
        By default, if `loading_scale` is left out and ``N < 2 * K * D**2`` for K components: on so
        few rows a fixed scale inflates the variances.
    standardize : bool, default False
        Build the model of the standardised columns, but in the data's units: a column's noise is
        then ``sigma`` times its `scale`.
    marginal : bool, default False
        Integrate ``z`` out. This form suits ``pm.sample``; the other suits ``conjmc.sample``.
    mu0, scale : array_like of shape () or (D,), optional
        The prior is ``mu ~ N(mu0, scale**2)``; by default, each column's mean and standard
        deviation. `scale` is pooled over a view, unless `standardize` or diagonal noise lets its
        columns differ in units. For two views, a tuple gives one entry to each. With both left
        out, the prior of ``mu`` is ``10 * sqrt(D)`` times as wide.
    loading_scale, noise_scale : float, default 1
        The prior scales of the loadings (Normal) and of ``sigma`` (half-normal, above a millionth
        of its scale), as multiples of `scale`.
    total_size : int, optional
        With `marginal`, weight the rows so that they count as this many, as in PyMC.

    Returns
    -------
    pymc.Model
        Its loadings are identified only up to rotation: do not average their raw draws.
    """
    return factor_model(read_views(x), _structure(n_components, 0), noise, **options)


def supervised_pca(
    x: Values,
    y: Values,
    n_components: int,
    *,
    noise: FactorNoise = "per_view",
    **options: Unpack[Options],
) -> pm.Model:
    """Build ``x ~ N(w_x @ z + mu_x, sigma_x**2 * I)``, ``y ~ N(w_y @ z + mu_y, sigma_y**2 * I)``.

    Parameters
    ----------
    x, y : array_like, shapes (N, D) and (N,) or (N, T)
        Either may have missing cells. Rows are matched by label if both have labels.
    n_components, noise, **options
        As in `ppca`.
    """
    return factor_model(read_views(x, y), _structure(n_components, 0, 0), noise, **options)


def pls(
    x: Values,
    y: Values,
    n_components: int,
    n_private: int,
    *,
    noise: FactorNoise = "shared",
    **options: Unpack[Options],
) -> pm.Model:
    """Build partial least squares: `supervised_pca`, with ``b_x @ z_x`` added to the mean of `x`.

    Parameters
    ----------
    x, y, n_components, noise, **options
        As in `supervised_pca`.
    n_private : int
        The length of ``z_x``, which does not reach `y`.
    """
    return factor_model(read_views(x, y), _structure(n_components, n_private, 0), noise, **options)


def cca(
    x: Values,
    y: Values,
    n_components: int,
    n_private: int | tuple[int, int],
    *,
    noise: FactorNoise = "shared",
    **options: Unpack[Options],
) -> pm.Model:
    """Build canonical correlation analysis: `pls`, with ``b_y @ z_y`` added to the mean of `y`.

    Parameters
    ----------
    x, y, n_components, noise, **options
        As in `supervised_pca`.
    n_private : int or pair of int
        The lengths of ``z_x`` and ``z_y``.
    """
    views, structure = read_views(x, y), _structure(n_components, *for_both_views(n_private))
    for view in views:
        if structure.n_shared > len(view.columns):
            raise ValueError(
                f"Too many components: n_components = {n_components}, but `{view.name}` has only "
                f"{len(view.columns)} column(s) to correlate."
            )
    return factor_model(views, structure, noise, **options)


def for_both_views[T](n_private: T | tuple[T, T]) -> tuple[T, T]:
    """Return the number of private components of `x`, and of `y`."""
    if not isinstance(n_private, tuple | list):
        return n_private, n_private
    if len(n_private) != 2:
        raise ValueError(f"`n_private` must be one number or a pair, not {n_private!r}.")
    return n_private[0], n_private[1]


def _structure(n_components: int, *n_private: int) -> Structure:
    private = tuple(as_count("n_private", count, least=0) for count in n_private)
    return Structure(as_count("n_components", n_components, least=1), private)
