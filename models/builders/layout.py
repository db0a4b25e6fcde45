"""The dims, data containers and variables that the builders' models share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from conjmc.models.builders import defaults
from conjmc.models.inputs.arrays import Values, as_positive, as_scalar, require, require_positive
from conjmc.models.inputs.labels import as_vector
from conjmc.numerics.arrays import Array


def new_model(n_rows: int, **coords: pd.Index) -> pm.Model:
    """Return a model of its own, even inside another's context, with a resizable `obs` dim."""
    model = pm.Model(coords={dim: list(labels) for dim, labels in coords.items()}, model=None)
    # With row labels, pm.set_data would demand new ones at every change of length.
    if "obs" not in coords:
        model.add_coord("obs", length=n_rows)
    return model


def y_container(y: Array, column_dim: str | None = None) -> TensorVariable:
    """Hold the observations in `y_data`.

    Counts too stay float64: PyMC would pass an integer array through int32, whereas it casts a
    float container straight to int64.
    """
    return pm.Data("y_data", y, dims=("obs", column_dim)[: y.ndim])


def observe(family: Any, y_data: TensorVariable, **parameters: Any) -> None:
    """Add `y`, with the dims of its container and, unless `shape` is given, its shape."""
    dims = pm.modelcontext(None).named_vars_to_dims[y_data.name]
    parameters.setdefault("shape", tuple(y_data.shape))
    family(y_data.name.removesuffix("_data"), observed=y_data, dims=dims, **parameters)


def x_container(inputs: Array) -> TensorVariable:
    """Hold the covariates in `x`."""
    return pm.Data("x", inputs, dims=("obs", "feature")[: inputs.ndim])


def observe_outcomes(
    outcomes: Array, x_data: TensorVariable, mean: TensorVariable, precision: Any
) -> None:
    """Add a Normal `y`. Its length follows `x`, so that predicting needs no made-up outcomes."""
    observe(pm.Normal, y_container(outcomes), mu=mean, tau=precision, shape=(x_data.shape[0],))


def gamma_precision(
    a: float | None,
    b: float | None,
    variance: Callable[[], Array],
    covering_rate: Callable[[], Array],
) -> TensorVariable:
    """Add `precision` ~ Gamma(a, b). Given only `a`, its mean is one over `variance()`."""
    if a is None and b is None:
        shape, rate = as_positive("a", defaults.WEAK_SHAPE), covering_rate()
    else:
        shape = as_positive("a", defaults.UNIT_SHAPE if a is None else a)
        rate = shape * variance() if b is None else np.asarray(b)
    return pm.Gamma("precision", alpha=shape, beta=as_positive("b", rate))


def prior_mean(mu0: Values | None, table: Array, features: pd.Index) -> Array:
    """Return `mu0` for each column of the table, or else their means."""
    return defaults.centre(table, "mu0") if mu0 is None else as_vector("mu0", mu0, features)


def wishart_degrees(nu: float, size: int) -> Array:
    """Return `nu`, if a Wishart on `size` columns can have it."""
    degrees = as_scalar("nu", nu)
    return require("nu", degrees, degrees > size - 1, f"above {size - 1} for {size} column(s)")


def wishart_precision(degrees: Array, scale: Array, *batch_dims: str) -> TensorVariable:
    """Add `precision` ~ Wishart(scale, degrees)."""
    nu = pt.constant(np.float64(degrees))  # PyMC truncates a plain number
    return pm.Wishart("precision", nu=nu, V=scale, dims=(*batch_dims, "feature", "other_feature"))


def dirichlet(name: str, alpha: Values, labels: pd.Index, dim: str) -> TensorVariable:
    """Add a Dirichlet over the `labels` of `dim`."""
    return pm.Dirichlet(
        name, require_positive("alpha", as_vector("alpha", alpha, labels)), dims=dim
    )
