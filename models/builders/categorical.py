"""The builder for categorical PCA."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.tensor import TensorVariable

from conjmc.data.codes import GAP
from conjmc.models.builders.layout import new_model, observe
from conjmc.models.inputs.arrays import Values, as_count, as_positive
from conjmc.models.inputs.levels import (
    Codes,
    Column,
    as_frame,
    encode_table,
    level_runs,
    read_columns,
)

LOADING_SCALE = 1.5
OFFSET_SCALE = 3.0


def categorical_pca(
    y: Values,
    n_components: int,
    *,
    loading_scale: float = LOADING_SCALE,
    offset_scale: float = OFFSET_SCALE,
) -> pm.Model:
    """Build categorical PCA: ``z ~ N(0, I)``, column r ``~ Categorical(softmax(w_r @ z + mu_r))``.

    Parameters
    ----------
    y : DataFrame or array_like, shape (N, D)
        Strings, categoricals, booleans or integer codes, with two or more levels in each column.
        Missing cells are left out of the likelihood, and rows with no other cell out of the model.
    n_components : int
        The length of ``z``.
    loading_scale, offset_scale : float
        The standard deviations of the Normal priors of ``w`` and ``mu``, in logits. Every level
        has both, so that none is a reference and their order does not matter.

    Returns
    -------
    pymc.Model
        ``w`` and ``mu`` run over the levels of all the columns, labelled ``"column=level"``. Each
        column is an observed variable, ``y_<column>``. The loadings are identified only up to
        rotation, and a shift within each column: do not average their raw draws.
    """
    frame = as_frame("y", y)
    columns = varying_columns(frame)
    n_contrasts = sum(len(column.levels) - 1 for column in columns)
    if as_count("n_components", n_components, least=1) > n_contrasts:
        raise ValueError(
            f"Too many components: n_components = {n_components}, but the columns have only "
            f"{n_contrasts} contrast(s) between levels."
        )
    codes = encode_table(columns, frame)
    codes = codes[(codes != GAP).any(axis=1)]
    loading_sd = as_positive("loading_scale", loading_scale)
    offset_sd = as_positive("offset_scale", offset_scale)

    with new_model(len(codes)) as model:
        model.add_coords({"level": _level_labels(columns), "component": range(n_components)})
        w = pm.Normal("w", 0, loading_sd, dims=("level", "component"))
        mu = pm.Normal("mu", 0, offset_sd, dims="level")
        z = pm.Normal("z", 0, 1, dims=("obs", "component"))
        observed = observed_columns(columns, codes, z)
        for run, (data, scores) in zip(level_runs(columns), observed, strict=True):
            observe(pm.Categorical, data, logit_p=scores @ w[run].T + mu[run])
    return model


def varying_columns(frame: pd.DataFrame) -> list[Column]:
    columns = read_columns(frame)
    if constant := [column.name for column in columns if len(column.levels) < 2]:
        raise ValueError(f"`y` has only one level in column(s) {constant}: drop them.")
    return columns


def observed_columns(
    columns: Sequence[Column], codes: Codes, z: TensorVariable
) -> Iterator[tuple[TensorVariable, TensorVariable]]:
    """Hold each column's cells in `y_<column>_data`, and yield that with their rows of `z`."""
    for name, cells in zip(_names(columns), codes.T, strict=True):
        rows, own, dim = np.flatnonzero(cells != GAP), z, "obs"
        if len(rows) < len(cells):
            dim = f"{name}_cell"
            own = z[pm.Data(f"{name}_row", rows, dims=dim)]
        yield pm.Data(f"{name}_data", cells[rows], dims=dim), own


def _names(columns: Sequence[Column]) -> list[str]:
    """Name the observed variables after the columns, or number them if PyMC would refuse that."""
    names = [f"y_{column.name}" for column in columns]
    derived = [name + suffix for name in names for suffix in ("", "_data", "_row", "_cell")]
    if len(set(derived)) == len(derived) and not any("/" in name or ":" in name for name in names):
        return names
    return [f"y_{position}" for position in range(len(columns))]


def _level_labels(columns: Sequence[Column]) -> list[str]:
    labels = [f"{column.name}={level}" for column in columns for level in column.levels]
    if len(set(labels)) == len(labels):
        return labels
    return [f"{label} ({position})" for position, label in enumerate(labels)]  # as for 1 and "1"
