"""Fits a Gaussian estimator's model: the factor model, or the one with full noise."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from conjmc.models.builders.factor_model import factor_model
from conjmc.models.estimators.algebra.factor_draws import FactorDraws
from conjmc.models.estimators.algebra.prediction import Slopes
from conjmc.models.estimators.full.components import Components, summarise
from conjmc.models.estimators.full.pymc_model import FullModel
from conjmc.models.estimators.full.regression import root_mean_squares
from conjmc.models.estimators.full.rows import distinct_if_wide
from conjmc.models.estimators.full.sampler import Settings
from conjmc.models.estimators.sampling import add_data, parameter_names, sample_parameters
from conjmc.models.estimators.specification import MOST_RANK, Specification
from conjmc.models.estimators.stacking import Stacking
from conjmc.models.estimators.training_data import TrainingData
from conjmc.models.inputs.views import View, read_views
from conjmc.numerics.arrays import Array
from conjmc.summarised import sample_summarised

DRAWS = 500
# Unless the user sets the draws, they are thinned to this many numbers (10 MB), or to this many.
_KEPT_NUMBERS, _LEAST_KEPT = 1_250_000, 100


def fit_full(
    data: TrainingData, chosen: Specification, sampler: dict[str, Any], rng: np.random.Generator
) -> tuple[Components, FullModel]:
    """Fit the model with full noise. The components are in the data's units."""
    posterior, stacking, widths = chosen.posterior, data.stacking, data.widths
    assert posterior is not None
    depth = posterior.rank or min(sum(widths[1:]), MOST_RANK)
    size = sum(widths) * (chosen.structure.n_total + depth + 2)
    settings = settings_of(sampler, size)
    views = data.varying(data.views)
    names = [f"{view.name}[{column!r}]" for view in views for column in view.columns.tolist()]
    found = summarise(posterior, posterior.batches(settings, rng, names), chosen.structure, rng)

    if data.is_lazy:
        views = data.varying(data.pseudo_rows(0))
    else:
        tables = distinct_if_wide([view.table for view in views])
        views = [replace(view, table=np.array(x)) for view, x in zip(views, tables, strict=True)]
    origin, unit = stacking.mean[stacking.varying], stacking.unit[stacking.varying]
    total_size = data.n_rows if data.is_lazy else None
    full = FullModel(posterior, views, total_size, origin, unit, settings, int(rng.integers(2**63)))
    return in_data_units(found, stacking), full


def fit_factors(
    data: TrainingData,
    chosen: Specification,
    relevance: bool,
    sampler: dict[str, Any],
    rng: np.random.Generator,
) -> tuple[pm.Model, xr.DataTree]:
    """Build the factor model, and draw its parameters."""
    stacking, structure = data.stacking, chosen.structure.modelled

    def model_of(views: Sequence[View], **options: Any) -> pm.Model:
        tables = [pd.DataFrame(x.table, columns=x.columns, copy=False) for x in data.varying(views)]
        # Passing these saves the builder a pass over the data.
        for name, values in (("mu0", stacking.mean), ("scale", stacking.spread)):
            by_view = tuple(values[stacking.modelled(i)] for i in range(len(views)))
            options[name] = by_view if len(views) > 1 else by_view[0]
        options |= {"noise": chosen.noise, "standardize": stacking.standardize}
        return factor_model(read_views(*tables), structure, relevance=relevance, **options)

    depth = min(structure.n_total, sum(stacking.widths[1:]))
    settings = settings_of(sampler, len(stacking.mean) * (structure.n_total + depth + 2))
    counts: dict[str, Any] = sampler | {"draws": settings.draws, "chains": settings.chains}
    if data.stats is None:
        model = model_of(data.views)
        idata = sample_parameters(model, rng, **counts)
    else:
        model = model_of(pseudo_rows := data.pseudo_rows(structure.n_total))
        idata = sample_summarised(model, data.n_rows, parameter_names(model), rng, **counts)
        if data.is_lazy:
            model = model_of(pseudo_rows, marginal=True, total_size=data.n_rows)
        else:
            add_data(idata, model := model_of(data.views))
    for group in ("posterior", "sample_stats") if settings.stride > 1 else ():
        thinned = idata[group].to_dataset().isel(draw=slice(None, None, settings.stride))
        idata[group] = xr.DataTree(thinned.copy(deep=True))
    return model, idata


def direct_effects(data: TrainingData, chosen: Specification, slopes: Array) -> Array:
    """Return how far each of a factor model's `slopes` may be off, as (target, column).

    To pass a test is not to be true: the rows allow small effects that bypass the components.
    """
    stacking, (width, _), sizes = data.stacking, data.widths, np.zeros(slopes.shape)
    if (rows := chosen.tested) is not None:
        (x, y), varying = stacking.views, stacking.varying
        cells, units = np.ix_(varying[x], varying[y]), stacking.unit[y] / stacking.unit[x, None]
        root = rows.root.copy()
        root[:, width:] -= root[:, :width] @ (slopes / units)[cells]
        fitted = chosen.structure.n_shared + chosen.structure.n_private[0]
        sizes[cells] = root_mean_squares(replace(rows, root=root), width, fitted) * units[cells]
    return sizes.T


def settings_of(sampler: dict[str, Any], size: int) -> Settings:
    """Fill in the defaults, and thin the draws, each of which takes `size` numbers."""
    draws, chains = sampler["draws"] or DRAWS, sampler["chains"] or 4
    most_kept = max(_KEPT_NUMBERS // size, _LEAST_KEPT)
    stride = 1 if sampler["draws"] else -(-draws * chains // most_kept)
    return Settings(draws, chains, sampler["tune"], stride)


def in_data_units(found: Components, stacking: Stacking) -> Components:
    """Undo the standardising, and put the constant columns back in their places."""
    varying, unit, origin = stacking.varying, stacking.unit, stacking.mean

    def placed(values: Array, axis: int, columns: slice, power: int) -> Array:
        moved = np.moveaxis(values, axis, -1)
        whole = np.zeros((*moved.shape[:-1], len(unit[columns])))
        whole[..., varying[columns]] = moved
        return np.ascontiguousarray(np.moveaxis(whole * unit[columns] ** power, -1, axis))

    every, drawn = slice(None), found.columns
    columns = FactorDraws(
        placed(drawn.loadings, 1, every, 1),
        placed(drawn.offset, 1, every, 1) + origin,
        placed(drawn.noise_sd, 1, every, 1),
    )
    slopes = found.slopes
    if slopes is not None:
        x, y = stacking.views
        slopes = Slopes(
            placed(slopes.left, 1, x, -1),
            placed(slopes.right, -1, y, 1),
            placed(slopes.level, 1, y, 1) + origin[y],
            placed(slopes.noise_variance, 1, y, 2),
            origin[x],
        )
    predictive = found.predictive.rescaled(varying, origin, unit)
    return Components(columns, predictive, slopes, found.correlations)
