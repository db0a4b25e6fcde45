"""The dims, data containers and pieces that every builder's model shares."""

from collections.abc import Callable
from typing import Any

import pymc as pm
from pytensor.tensor import TensorVariable

from conjmc.models.inputs import Array, as_positive
from conjmc.models.labels import Labels


def new_model(n_rows: int, **coords: Labels) -> pm.Model:
    """Return a model of its own, even inside another's context, with a resizable `obs` dim."""
    model = pm.Model(coords={dim: list(labels) for dim, labels in coords.items()}, model=None)
    # With row labels, pm.set_data would demand new ones at every change of length.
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


def gamma_precision(a: float, b: float | None, variance: Callable[[], Array]) -> TensorVariable:
    """Add `precision` ~ Gamma(a, b); without `b`, its mean is one over `variance()`."""
    shape = as_positive("a", a)
    rate = as_positive("b", shape * variance() if b is None else b)
    return pm.Gamma("precision", alpha=shape, beta=rate)
