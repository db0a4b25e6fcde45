"""Chooses an estimator's model, and fits it: the factor model, or the one with full noise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from conjmc.models.builders.blocks import Structure
from conjmc.models.estimators.algebra import association
from conjmc.models.estimators.algebra.factor_draws import FactorDraws
from conjmc.models.estimators.algebra.prediction import Slopes
from conjmc.models.estimators.algebra.row_stats import RowStats
from conjmc.models.estimators.full.components import Components, summarise
from conjmc.models.estimators.full.pymc_model import FullModel
from conjmc.models.estimators.full.regression import root_mean_squares
from conjmc.models.estimators.full.rows import Rows, distinct_if_wide
from conjmc.models.estimators.full.sampler import Posterior, Settings
from conjmc.models.estimators.sampling import add_data, sample_as_if, sample_parameters
from conjmc.models.estimators.selection.choice import RequestedSizes, choose
from conjmc.models.estimators.stacking import Stacking
from conjmc.models.inputs.arrays import Array
from conjmc.models.inputs.views import View

type NoiseKind = Literal["auto", "full", "shared", "per_view", "diagonal"]

DRAWS = 500
# Unless the user sets the draws, they are thinned to this many numbers (10 MB), or to this many.
_KEPT_NUMBERS, _LEAST_KEPT = 1_250_000, 100
# The noise of so many targets is drawn whole at each sweep.
_MOST_FULL_TARGETS = 300
_FEW_CORRELATIONS, _MOST_RANK = 5, 20
_LEAST_ROWS = 3


@dataclass(frozen=True)
class TrainingData:
    """`summary` stands for the rows if they are many and complete. With Dask, `views` have none."""

    views: Sequence[View]
    summary: RowStats | None
    stacking: Stacking
    is_lazy: bool

    @property
    def widths(self) -> list[int]:
        """How many columns of each view vary."""
        return [int(self.stacking.varying[view].sum()) for view in self.stacking.views]

    @property
    def n_rows(self) -> int:
        if self.summary is not None:
            return self.summary.count
        return int(np.sum(~np.all([np.isnan(x.table).all(axis=1) for x in self.views], axis=0)))

    def varying(self, views: Sequence[View]) -> list[View]:
        """Return `views` without their constant columns."""
        masks = (self.stacking.varying[view] for view in self.stacking.views)
        return [
            view if own.all() else View(view.name, view.table[:, own], view.columns[own])
            for view, own in zip(views, masks, strict=True)
        ]


@dataclass(frozen=True)
class Specification:
    """The model to fit. `posterior` is given if its noise is full.

    `tested` are the standardised rows, if "auto" took a factor model because they allow it.
    """

    noise: NoiseKind
    structure: Structure
    posterior: Posterior | None = None
    tested: RowStats | None = None


def plan(
    data: TrainingData,
    request: RequestedSizes,
    noise: NoiseKind,
    finds_rank: bool,
    rng: np.random.Generator,
) -> Specification:
    """If it `finds_rank`, the slopes of a full model have only the rank that the data shows."""
    widths = data.widths
    if request.is_sized:
        structure = Structure(request.n_shared or 0, tuple(x or 0 for x in request.n_private))
        structure.check_fits(data.n_rows, sum(widths))
        if noise not in ("auto", "full"):
            return Specification(noise, structure)
    rows = _standardised(data)
    if rows.n_labelled < _LEAST_ROWS:
        raise ValueError(
            f"A fit needs {_LEAST_ROWS} rows with data, but n_samples = {rows.n_labelled}."
        )
    completions, stacking = rows.completions(rng), data.stacking
    views = [slice(0, widths[0]), slice(widths[0], None)][: len(widths)]
    diagonal = False if noise in ("shared", "per_view") else None
    unscaled = stacking.unit[stacking.varying] ** -2
    n_targets = sum(widths[1:])
    may_be_full = noise in ("auto", "full") and n_targets <= _MOST_FULL_TARGETS
    if may_be_full:  # its components are scores of `X`
        request = replace(request, most_shared=min(request.most_shared, widths[0]))
    summary = rows.summary(completions)
    choice = choose(summary, views, request, diagonal, unscaled, may_be_full)
    structure = choice.structure
    structure.check_fits(data.n_rows, sum(widths))

    obstacle = ""
    if n_targets > _MOST_FULL_TARGETS:
        obstacle = f"at most {_MOST_FULL_TARGETS} columns in `y`, not {n_targets:,}"
    elif structure.n_shared > widths[0]:
        obstacle = f"no more components than `X` has columns ({widths[0]})"
    if noise == "full" and obstacle:
        raise ValueError(f"noise='full' needs {obstacle}.")
    if noise == "auto" and (choice.is_low_rank or obstacle):
        # With a shared component for each target the zero block is only a rotation. Left in the
        # model, it would tie the chains to a direction that the data hardly determine.
        is_rotated = request.may_rotate and n_targets <= structure.n_shared
        structure = replace(structure, is_rotated=is_rotated)
        return Specification(
            "diagonal" if choice.is_diagonal else "per_view", structure, tested=summary
        )
    if noise not in ("auto", "full"):
        return Specification(noise, structure)
    rank = max(choice.n_correlated, structure.n_shared)
    # Full rank needs no chain, and suits many weak correlations. It overstates a few strong ones.
    is_sparse = rank <= _FEW_CORRELATIONS or (choice.is_separated and rank <= _MOST_RANK)
    is_reduced = finds_rank and is_sparse and rank < n_targets and 2 * max(widths) < rows.n_labelled
    if len(rows.gappy) and not rows.is_long:
        completions = rows.refined(completions[-1], rng)
    return Specification(
        "full", structure, Posterior.of(rows, completions, rank if is_reduced else None)
    )


def fit_full(
    data: TrainingData, chosen: Specification, sampler: dict[str, Any], rng: np.random.Generator
) -> tuple[Components, FullModel]:
    """Return the components in the data's units, and the way to the PyMC model."""
    posterior, stacking, widths = chosen.posterior, data.stacking, data.widths
    assert posterior is not None
    depth = posterior.rank or min(sum(widths[1:]), _MOST_RANK)
    size = sum(widths) * (chosen.structure.n_total + depth + 2)
    settings = _settings(sampler, size)
    views = data.varying(data.views)
    names = [f"{view.name}[{column!r}]" for view in views for column in view.columns.tolist()]
    found = summarise(posterior, posterior.batches(settings, rng, names), chosen.structure, rng)

    total_size = data.summary.count if data.summary and data.is_lazy else None
    if data.summary and data.is_lazy:
        views = data.varying(data.summary.pseudo_rows(data.views, 0))
    else:
        tables = distinct_if_wide([view.table for view in views])
        views = [replace(view, table=np.array(x)) for view, x in zip(views, tables, strict=True)]
    origin, unit = stacking.mean[stacking.varying], stacking.unit[stacking.varying]
    recipe = FullModel(
        posterior, views, total_size, origin, unit, settings, int(rng.integers(2**63))
    )
    return _in_data_units(found, stacking), recipe


def fit_factors(
    data: TrainingData,
    chosen: Specification,
    build: Callable[..., pm.Model],
    sampler: dict[str, Any],
    rng: np.random.Generator,
) -> tuple[pm.Model, xr.DataTree]:
    """`build` takes each view as a table, and the builders' options."""
    stacking, summary, structure = data.stacking, data.summary, chosen.structure.modelled

    def model_of(views: Sequence[View], **options: Any) -> pm.Model:
        tables = [pd.DataFrame(x.table, columns=x.columns, copy=False) for x in data.varying(views)]
        # Passing these saves the builder a pass over the data.
        for name, values in (("mu0", stacking.mean), ("scale", stacking.spread)):
            by_view = tuple(values[stacking.modelled(i)] for i in range(len(views)))
            options[name] = by_view if len(views) > 1 else by_view[0]
        return build(*tables, structure=structure, noise=chosen.noise, **options)

    width, n_targets = len(stacking.mean), sum(stacking.widths[1:])
    settings = _settings(
        sampler, width * (structure.n_total + min(structure.n_total, n_targets) + 2)
    )
    options = sampler | {"draws": settings.draws}
    if summary is None:
        model = model_of(data.views)
        idata = sample_parameters(model, rng, **options)
    else:
        pseudo_rows = summary.pseudo_rows(data.views, structure.n_total)
        idata = sample_as_if(summary.count, model_of(pseudo_rows), rng, **options)
        weighted = partial(model_of, pseudo_rows, marginal=True, total_size=summary.count)
        model = weighted() if data.is_lazy else model_of(data.views)
        if not data.is_lazy:
            add_data(idata, model)
    for group in ("posterior", "sample_stats") if settings.stride > 1 else ():
        thinned = idata[group].to_dataset().isel(draw=slice(None, None, settings.stride))
        idata[group] = xr.DataTree(thinned.copy(deep=True))
    return model, idata


def factor_components(columns: FactorDraws, stacking: Stacking, structure: Structure) -> Components:
    """Return what the draws of a factor model imply."""
    if len(stacking.widths) == 1:
        return Components(columns, columns.predictive(), None, None)
    x, y = stacking.split(columns)
    correlations = association.canonical_correlations(x, y, structure.n_shared)
    return Components(columns, columns.predictive(), x.slopes(y), correlations)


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


def _settings(sampler: dict[str, Any], size: int) -> Settings:
    """`size` is the numbers that a kept draw takes."""
    draws, chains = sampler["draws"] or DRAWS, sampler["chains"] or 4
    room = max(_KEPT_NUMBERS // size, _LEAST_KEPT)
    stride = 1 if sampler["draws"] else -(-draws * chains // room)
    return Settings(draws, chains, sampler["tune"], stride)


def _standardised(data: TrainingData) -> Rows:
    stacking, width = data.stacking, data.widths[0]
    varying, summary = stacking.varying, data.summary
    origin, unit = stacking.mean[varying], stacking.unit[varying]
    if summary is None:
        table = np.hstack(distinct_if_wide([view.table for view in data.varying(data.views)]))
        return Rows.of_table((table - origin) / unit, width)
    root = summary.root[:, varying] / unit
    return Rows.of_summary(RowStats(summary.count, np.zeros(len(unit)), root), width)


def _in_data_units(found: Components, stacking: Stacking) -> Components:
    """With the constant columns back in their places."""
    varying, unit, origin = stacking.varying, stacking.unit, stacking.mean

    def placed(values: Array, axis: int, columns: slice, power: int) -> Array:
        own = np.moveaxis(values, axis, -1)
        whole = np.zeros((*own.shape[:-1], len(unit[columns])))
        whole[..., varying[columns]] = own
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
