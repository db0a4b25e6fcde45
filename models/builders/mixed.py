"""The builders for PCA of a mixed table, and of a categorical one."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import scipy

from conjmc.models.builders.layout import new_model, observe
from conjmc.models.builders.mixed_priors import LOADING_SCALE, NOISE_FLOOR, OFFSET_SCALE, Priors
from conjmc.models.inputs.arrays import Values, as_count
from conjmc.models.inputs.columns import (
    AnyColumn,
    Kinds,
    Views,
    by_predictor,
    column_views,
    predictor_runs,
    read_cells,
    read_columns,
    units,
)
from conjmc.models.inputs.levels import Column, as_frame
from conjmc.numerics.arrays import Array


def mixed_pca(
    y: Values,
    n_components: int,
    kinds: Kinds = None,
    views: Views = None,
    *,
    loading_scale: float = LOADING_SCALE,
    offset_scale: float = OFFSET_SCALE,
    noise_floor: float = NOISE_FLOOR,
) -> pm.Model:
    """Build a factor model of any table: ``z ~ N(0, I)``, and a likelihood for each column.

    | Kind | By default | Column r follows |
    | --- | --- | --- |
    | ``"normal"`` | floats, integers | ``Normal(w_r @ z + mu_r, sd_r * sigma_r)`` |
    | ``"categorical"`` | booleans, text, Categoricals | ``Categorical(softmax(w_r @ z + mu_r))`` |
    | ``"ordinal"`` | ordered Categoricals | ``OrderedLogistic(w_r @ z, cutpoints_r)`` |
    | ``"count"`` | | ``NegativeBinomial(exp(w_r @ z + mu_r), alpha_r)`` |

    Parameters
    ----------
    y : DataFrame or array_like, shape (N, D)
        Every column must vary. Missing cells are left out of the likelihood, and rows with no
        other cell out of the model.
    n_components : int
        The length of ``z``.
    kinds : str or dict, optional
        The kind of every column, or of some, as in ``{"visits": "count"}``.
    views : dict, optional
        Names for groups of columns, as in ``{"diet": ["fruit", "meat"]}``. The other columns are
        the view ``"other"``. The prior scale of each view's loadings on each component is
        multiplied by a ``relevance`` ~ HalfNormal(1), so a component can leave a view alone.
    loading_scale : float
        The prior standard deviation of the loadings that are in logits. Those of a number, in its
        standard deviations ``sd_r``, and of a count have ``1 / sqrt(n_components)``, or 1 under a
        relevance.
    offset_scale : float
        That of the cutpoints, and of ``mu``: about zero, a count's log mean, or a number's mean.
    noise_floor : float
        ``sigma`` is HalfNormal(1), but at least this, and at least half of what a regression on
        the other columns leaves. Otherwise one column, or two nearly equal ones, could take a
        component for themselves, and make the chains slow.

    Returns
    -------
    pymc.Model
        ``w`` runs over the dim ``level``: ``"column=level"`` for each label, and ``"column"`` for
        any other kind. So does ``mu``, but over ``offset`` if it has to skip ordinal columns. Each
        column is an observed variable, ``y_<column>``, and may have ``y_<column>_cutpoints``.
        ``alpha`` is LogNormal(1, 1.5). The loadings are identified only up to rotation, and a
        shift of a column's labels: do not average their raw draws.
    """
    frame = as_frame("y", y)
    columns, view_of = varying_columns(frame, kinds), column_views(views, frame.columns)
    priors = Priors(loading_scale, offset_scale, noise_floor)
    return mixed_model(columns, read_cells(columns, frame), n_components, view_of, priors)


def categorical_pca(
    y: Values,
    n_components: int,
    *,
    loading_scale: float = LOADING_SCALE,
    offset_scale: float = OFFSET_SCALE,
) -> pm.Model:
    """Build categorical PCA: ``z ~ N(0, I)``, column r ``~ Categorical(softmax(w_r @ z + mu_r))``.

    It is `mixed_pca` with every column taken for labels.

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
    return mixed_pca(
        y, n_components, "categorical", loading_scale=loading_scale, offset_scale=offset_scale
    )


def mixed_model(
    columns: Sequence[AnyColumn],
    cells: Array,
    n_components: int,
    view_of: Mapping[Hashable, Hashable] | None,
    priors: Priors,
) -> pm.Model:
    """Build the model of `mixed_pca` from columns that vary, and their cells."""
    if predictor_runs(columns)[-1].stop < 2:
        raise ValueError("Components need two columns that vary, but n_features = 1.")
    n_contrasts = int(contrast_counts(columns).sum())
    if as_count("n_components", n_components, least=1) > n_contrasts:
        raise ValueError(
            f"Too many components: n_components = {n_components}, but the columns have only "
            f"{n_contrasts} dimension(s): one each, or one for each contrast between labels."
        )
    cells, (centres, scales) = cells[~np.isnan(cells).all(axis=1)], units(columns)
    with new_model(len(cells)) as model:
        model.add_coords({"level": _predictor_labels(columns), "component": range(n_components)})
        w, offsets = _loadings(columns, n_components, view_of, priors), _offsets(columns, priors)
        floor = priors.noise_floors(columns, (cells - centres) / scales)
        sigma = _for_kind(columns, "normal", pm.TruncatedNormal, "sigma", 0, 1, lower=floor)
        alpha = _for_kind(columns, "count", pm.LogNormal, "alpha", 1, 1.5)
        z = pm.Normal("z", 0, 1, dims=("obs", "component"))
        runs, observed = predictor_runs(columns), observed_columns(columns, cells, z)
        for column, run, scale, (data, scores) in zip(columns, runs, scales, observed, strict=True):
            if column.kind == "categorical":
                observe(pm.Categorical, data, logit_p=scores @ w[run].T + next(offsets))
            elif column.kind == "ordinal":
                cuts = _cutpoints(str(data.name).removesuffix("_data"), column, priors)
                eta = scores @ w[run.start]
                observe(pm.OrderedLogistic, data, eta=eta, cutpoints=cuts, compute_p=False)
            elif column.kind == "normal":
                mean = scores @ w[run.start] + next(offsets)
                observe(pm.Normal, data, mu=mean, sigma=scale * next(sigma))
            else:
                mean = pt.exp(scores @ w[run.start] + next(offsets))
                observe(pm.NegativeBinomial, data, mu=mean, alpha=next(alpha))
    return model


def contrast_counts(columns: Sequence[AnyColumn]) -> Array:
    """Return how many directions of the scores each column can tell apart."""
    return np.array([len(x.levels) - 1 if x.kind == "categorical" else 1 for x in columns])


def varying_columns(frame: pd.DataFrame, kinds: Kinds) -> list[Any]:
    columns = read_columns(frame, kinds)
    if constant := [column.name for column in columns if not column.varies]:
        raise ValueError(f"`y` has only one level in column(s) {constant}: drop what is constant.")
    return columns


def observed_columns(
    columns: Sequence[AnyColumn], cells: Array, z: pt.TensorVariable
) -> Iterator[tuple[pt.TensorVariable, pt.TensorVariable]]:
    """Hold each column's cells in `y_<column>_data`, and yield that with their rows of `z`."""
    for column, name, values in zip(columns, variable_names(columns), cells.T, strict=True):
        rows, scores, dim = np.flatnonzero(~np.isnan(values)), z, "obs"
        if len(rows) < len(values):
            dim = f"{name}_cell"
            scores = z[pm.Data(f"{name}_row", rows, dims=dim)]
        # Counts stay floats, since PyMC passes integers through int32.
        held = values[rows].astype(int if isinstance(column, Column) else float)
        yield pm.Data(f"{name}_data", held, dims=dim), scores


def variable_names(columns: Sequence[AnyColumn]) -> list[str]:
    """Name the observed variables after the columns, or number them if PyMC would refuse that."""
    names = [f"y_{column.name}" for column in columns]
    suffixes = "", "_data", "_row", "_cell", "_cutpoints", "_cutpoint"
    derived = [name + suffix for name in names for suffix in suffixes]
    if len(set(derived)) == len(derived) and not any("/" in name or ":" in name for name in names):
        return names
    return [f"y_{position}" for position in range(len(columns))]


def has_offset(columns: Sequence[AnyColumn]) -> Array:
    """Return which predictors `mu` runs over. An ordinal column has its cutpoints instead."""
    return by_predictor(columns, [column.kind != "ordinal" for column in columns])


def _loadings(
    columns: Sequence[AnyColumn],
    n_components: int,
    view_of: Mapping[Hashable, Hashable] | None,
    priors: Priors,
) -> pt.TensorVariable:
    sds = priors.loading_sds(columns, 1 if view_of else n_components)
    sd: Any = (sds * by_predictor(columns, units(columns)[1]))[:, None]
    if view_of:
        views = [view_of[column.name] for column in columns]
        places = {view: place for place, view in enumerate(dict.fromkeys(views))}
        pm.modelcontext(None).add_coord("view", _distinct([str(view) for view in places]))
        relevance = pm.HalfNormal("relevance", 1, dims=("view", "component"))
        sd = sd * relevance[by_predictor(columns, [places[view] for view in views])]
    return pm.Normal("w", 0, sd, dims=("level", "component"))


def _offsets(columns: Sequence[AnyColumn], priors: Priors) -> Iterator[pt.TensorVariable]:
    """Add `mu`, and return its part for each column that has one."""
    model, kept = pm.modelcontext(None), has_offset(columns)
    if not kept.any():
        return iter(())
    if (dim := "level" if kept.all() else "offset") == "offset":
        model.add_coord(dim, np.array(model.coords["level"])[kept].tolist())
    centres, scales = by_predictor(columns, units(columns))[:, kept]
    means = centres + priors.offset_means(columns)[kept]
    mu = pm.Normal("mu", means, priors.offset_scale * scales, dims=dim)
    located = [column for column in columns if column.kind != "ordinal"]
    pairs = zip(located, predictor_runs(located), strict=True)
    return (mu[run if column.kind == "categorical" else run.start] for column, run in pairs)


def _for_kind(
    columns: Sequence[AnyColumn], kind: str, prior: Any, *arguments: Any, **keywords: Any
) -> Iterator[pt.TensorVariable]:
    """Add a variable over the columns of one kind, if there are any, and return its elements."""
    if not (labels := [str(column.name) for column in columns if column.kind == kind]):
        return iter(())
    pm.modelcontext(None).add_coord(f"{kind}_column", _distinct(labels))
    variable = prior(*arguments, **keywords, dims=f"{kind}_column")
    return (variable[j] for j in range(len(labels)))


def _cutpoints(name: str, column: Column, priors: Priors) -> pt.TensorVariable:
    count, dim = len(column.levels), f"{name}_cutpoint"
    pm.modelcontext(None).add_coord(dim, range(count - 1))
    # Means that make the levels equally likely are in order, so PyMC can start from them.
    means = scipy.special.logit(np.arange(1, count) / count)
    sd, ordered = np.asarray(priors.offset_scale, dtype=float), pm.distributions.transforms.ordered
    return pm.Normal(f"{name}_cutpoints", means, sd, transform=ordered, dims=dim)


def _predictor_labels(columns: Sequence[AnyColumn]) -> list[str]:
    labels = []
    for x in columns:
        labels += [f"{x.name}={y}" for y in x.levels] if x.kind == "categorical" else [str(x.name)]
    return _distinct(labels)


def _distinct(labels: list[str]) -> list[str]:
    if len(set(labels)) == len(labels):
        return labels
    return [f"{label} ({position})" for position, label in enumerate(labels)]  # as for 1 and "1"
