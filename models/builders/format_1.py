"""The default priors that files of format 1 may hold, so that `conjmc.load` opens them.

They were centred on the estimate and worth one observation. A file holds its
prior only as numbers to compare, so the arithmetic here must stay as it is, to the last digit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace

from conjmc.models.builders import defaults
from conjmc.models.builders.basis import design_matrix
from conjmc.models.builders.layout import new_model, observe_outcomes, x_container
from conjmc.numerics.arrays import Array

type Builder = Callable[..., pm.Model]

_NARROW = (
    "It has the builder's earlier default prior, whose intervals are too narrow on few rows. "
    "It opens as it was saved, and keeps that prior through `update` and `save`. For today's "
    "default, build the model on all the data, and save its posterior."
)
_CODES = (
    "It has the categories 0 to {top}, as `dirichlet_categorical` made them of plain numbers. "
    "It opens as it was saved. To build that model, pass an `alpha` of length {count}; for the "
    "numbers as labels, build the model on all the data, and save its posterior."
)


@dataclass(frozen=True)
class _Earlier:
    """A builder's call: its arguments, and the containers' first arrays, which are not copied."""

    migrate: Callable[..., pm.Model | None]
    builder: Builder
    data: dict[str, Array]
    arguments: dict[str, Any]

    def __call__(self, model: pm.Model) -> tuple[pm.Model, str] | None:
        """Return the model that the same call used to give, and what to tell the user."""
        data = {name.removesuffix("_data"): values for name, values in self.data.items()}
        earlier = self.migrate(self.builder, model.coords, **data, **self.arguments)
        if earlier is None:
            return None
        # What the user has added since, such as a quantity to report, carries over.
        shared = {model[k]: earlier[k] for k in earlier.named_vars if k in model.named_vars}
        for variable in model.deterministics:
            if variable.name not in earlier.named_vars:
                rebuilt = graph_replace(variable, shared, strict=False)
                dims = model.named_vars_to_dims.get(variable.name)
                earlier.add_coords({dim: model.coords[dim] for dim in dims or () if dim != "obs"})
                pm.Deterministic(variable.name, rebuilt, earlier, dims)
        if self.migrate is dirichlet_categorical:
            count = len(earlier.coords["category"])
            return earlier, _CODES.format(top=count - 1, count=count)
        for container in earlier.data_vars:  # which `pm.set_data` may have changed
            container.set_value(model[container.name].get_value())
        earlier.set_dim("obs", int(model.dim_lengths["obs"].get_value()))
        return earlier, _NARROW


def remember(
    model: pm.Model, migrate: Callable[..., pm.Model | None], builder: Builder, **arguments: Any
) -> pm.Model:
    """Leave on `model` the means to rebuild it, for when a file does not match it."""
    data = {container.name: container.get_value(borrow=True) for container in model.data_vars}
    model.conjmc_format_1 = _Earlier(migrate, builder, data, arguments)
    return model


def by_halves(builder: Builder, coords: Any, y: Array, **given: Any) -> pm.Model:
    """Rebuild from one half of each pair of priors, which a builder completes as it always has."""
    halves: dict[str, Callable[[], Any]] = {
        "beta": lambda: 1.0,
        "a": lambda: defaults.UNIT_SHAPE,
        "scale": lambda: defaults.robust_scale(y, "scale") if y.ndim == 1 else None,
        "sigma0": lambda: given["sigma" if "sigma" in given else "scale"],
        "nu": lambda: y.shape[1],
    }
    for name, half in halves.items():
        if name in given and given[name] is None:
            given[name] = half()
    return builder(_table(y, coords), **given)


def mvnormal_mean(
    builder: Builder, coords: Any, y: Array, mu0: Array, cov: Array, **partial: Array
) -> pm.Model:
    """Rebuild with `cov` as `cov0`."""
    tables = [_table(y, coords)]
    for name, cells in partial.items():
        tables.append(pd.DataFrame(cells, columns=list(coords[f"feature{name[1:]}"])))
    return builder(pd.concat(tables, ignore_index=True)[tables[0].columns], cov, mu0=mu0, cov0=cov)


def linear_regression(builder: Builder, coords: Any, x: Array, y: Array, **given: Any) -> pm.Model:
    """Rebuild with the prior of one more row, which agrees with least squares."""
    columns, centred = x.reshape(len(x), len(coords["feature"])), given["fit_intercept"]
    given = _filled(given, intercept_precision=lambda: 1.0, a=lambda: defaults.UNIT_SHAPE)
    given = _filled(
        given,
        w0=lambda: _least_squares(columns, y, centred)[0],
        w_precision=lambda: _row_information(columns, centred),
        b=lambda: given["a"] * _noise_variance(columns, y, centred),
    )
    labelled = pd.Series(x, name=coords["feature"][0]) if x.ndim == 1 else _table(x, coords)
    return builder(labelled, y, **given)


def curve_fit(
    builder: Builder, coords: Any, x: Array, y: Array, basis: Any, alpha: Any, beta: Any
) -> pm.Model:
    """Rebuild with one variance for the weights of the basis as it is given."""

    def precision(name: str, variance: Any) -> pt.TensorVariable:
        shape = np.float64(defaults.UNIT_SHAPE)
        return pm.Gamma(name, alpha=shape, beta=shape * variance)

    with new_model(len(y), **{k: v for k, v in coords.items() if v is not None}) as model:
        x_data = x_container(x)
        design, values = design_matrix(basis, x_data)
        if alpha is None:
            alpha = precision("alpha", np.mean(y**2) / np.mean(np.linalg.norm(values, axis=1) ** 2))
        if beta is None:
            beta = precision("beta", _noise_variance(values, y, centred=False))
        w = pm.Normal("w", mu=0, tau=alpha, dims="term")
        observe_outcomes(y, x_data, pt.dot(design, w), beta)
    return model


def dirichlet_categorical(builder: Builder, coords: Any, y: Array, alpha: Any) -> pm.Model | None:
    """Rebuild with plain numbers as the codes 0 to the largest, if that is under a million."""
    labels = np.asarray(coords["category"])
    if not (np.isscalar(alpha) or getattr(alpha, "ndim", 1) == 0) or labels.dtype.kind not in "iuf":
        return None
    if labels.ndim > 1 or not np.all((labels % 1 == 0) & (labels >= 0) & (labels < 1_000_000)):
        return None
    codes = labels.astype(int)
    return builder(codes[y.astype(int)], alpha=np.full(codes.max() + 1, alpha))


def _table(values: Array, coords: Any) -> Any:
    if values.ndim == 1:
        return values
    return pd.DataFrame(values, columns=list(coords["feature"]), copy=False)


def _filled(given: dict[str, Any], **earlier: Callable[[], Any]) -> dict[str, Any]:
    return given | {name: default() for name, default in earlier.items() if given[name] is None}


def _row_information(design: Array, centred: bool) -> Array:
    columns = design - defaults.centre(design, "w_precision") if centred else design
    moments, invertible = defaults.second_moments(columns, "w_precision", "x")
    return moments if invertible else np.diag(np.diag(moments))


def _least_squares(design: Array, y: Array, centred: bool) -> tuple[Array, Array, int]:
    """Return the weights, the residuals and the design's rank."""
    columns, target = (v - defaults.centre(v, "w0") if centred else v for v in (design, y))
    norms = np.linalg.norm(columns, axis=0)
    norms[norms == 0] = 1
    solution, _, rank, _ = np.linalg.lstsq(columns / norms, target)
    weights = solution / norms
    return weights, target - columns @ weights, int(rank)


def _noise_variance(design: Array, y: Array, centred: bool) -> Array:
    weights, residuals, rank = _least_squares(design, y, centred)
    degrees_of_freedom = len(y) - rank - centred
    rounding = 16 * np.finfo(float).eps * np.max(np.abs(y) + np.abs(design) @ np.abs(weights))
    if degrees_of_freedom < 1 or np.abs(residuals).max() <= rounding:
        return defaults.variance(y, "b")
    return np.asarray(residuals @ residuals / degrees_of_freedom)
