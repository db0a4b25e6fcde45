"""The one model behind PPCA, supervised PCA, PLS and CCA."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, get_args

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from conjmc.models.builders import defaults
from conjmc.models.builders.blocks import COLUMN_DIMS, LoadingBlock, Structure
from conjmc.models.builders.layout import new_model, observe
from conjmc.models.builders.marginal import observe_marginal
from conjmc.models.inputs.arrays import Values, as_count, as_flag, as_positive, require
from conjmc.models.inputs.labels import as_vector
from conjmc.models.inputs.views import View, pooled
from conjmc.numerics.arrays import Array

type FactorNoise = Literal["shared", "per_view", "diagonal"]
type PerView = Values | tuple[Values, ...] | None

# The least noise, relative to the data's scale. Without a floor, data of exactly low rank, such
# as a repeated column, would have no proper posterior.
NOISE_FLOOR = 1e-6


class Options(TypedDict, total=False):
    """The keywords that every latent builder takes; `ppca` describes them."""

    relevance: bool | None
    standardize: bool
    marginal: bool
    mu0: PerView
    scale: PerView
    loading_scale: float | None
    noise_scale: float
    total_size: int | None


def factor_model(
    views: Sequence[View],
    structure: Structure,
    noise: FactorNoise,
    *,
    relevance: bool | None = None,
    standardize: bool = False,
    marginal: bool = False,
    mu0: PerView = None,
    scale: PerView = None,
    loading_scale: float | None = None,
    noise_scale: float = 1.0,
    total_size: int | None = None,
) -> pm.Model:
    """Build ``view ~ N(loadings @ z + mu, noise)``, with the zero blocks of `structure`."""
    if noise not in (choices := get_args(FactorNoise.__value__)):
        raise ValueError(f"`noise` must be one of {choices}, not {noise!r}.")
    if total_size is not None:
        total_size = as_count("total_size", total_size, least=1)
        # Scaling the density of rows and their scores would give another posterior.
        if not marginal:
            raise ValueError("`total_size` needs `marginal=True`.")
    n_rows, n_columns = len(views[0].table), sum(len(view.columns) for view in views)
    structure.check_fits(n_rows, n_columns)
    if relevance is None:
        relevance = loading_scale is None and _is_wide(total_size or n_rows, n_columns, structure)
    given = zip(views, _per_view("mu0", mu0, views), _per_view("scale", scale, views), strict=True)
    relevance, marginal = as_flag("relevance", relevance), as_flag("marginal", marginal)
    by_column = as_flag("standardize", standardize) or noise == "diagonal"
    centres, units = zip(*(_centre_and_unit(*each, by_column) for each in given), strict=True)
    loading_sd = as_positive("loading_scale", 1 if loading_scale is None else loading_scale)
    # The prior of `mu` is the data's own, so it must be all but flat even along a component that
    # holds the variance of every column.
    widening = np.sqrt(n_columns / defaults.WEAK_WORTH) if mu0 is None and scale is None else 1

    coords = {dim: view.columns for dim, view in zip(COLUMN_DIMS, views, strict=False)}
    with new_model(len(views[0].table), **coords) as model:
        loadings = [
            (block, _loadings(block, loading_sd * units[block.view], relevance))
            for block in structure.blocks()
        ]
        offsets = [
            pm.Normal(structure.name("mu", i), centre, widening * unit, dims=COLUMN_DIMS[i])
            for i, (centre, unit) in enumerate(zip(centres, units, strict=True))
        ]
        noise_sds = _noise_sds(
            structure, noise, units, standardize, as_positive("noise_scale", noise_scale)
        )
        if marginal:
            observe_marginal(views, structure, loadings, offsets, noise_sds, total_size)
            return model

        groups = {block.scores: block.dim for block, _ in loadings}
        scores = {name: pm.Normal(name, 0, 1, dims=("obs", dim)) for name, dim in groups.items()}
        for i, view in enumerate(views):
            products = (scores[block.scores] @ w.T for block, w in loadings if block.view == i)
            _observe_cells(view, COLUMN_DIMS[i], sum(products, offsets[i]), noise_sds[i])
    return model


def _is_wide(n_rows: int, n_columns: int, structure: Structure) -> bool:
    """Whether loadings of a fixed prior scale would bias the variance by half a standard error.

    The data fixes only the product of scores and loadings. N scores and D loadings each pull their
    size to that of their prior, which inflates K components' variance by about D / N of itself,
    where its standard error is sqrt(2 / (K N)).
    """
    return 2 * structure.n_total * n_columns**2 > n_rows


def _per_view(name: str, value: PerView, views: Sequence[View]) -> Sequence[Any]:
    if len(views) == 1 or not isinstance(value, tuple):
        return [value] * len(views)
    if len(value) != len(views):
        raise ValueError(f"As a tuple, `{name}` must have one entry for `x` and one for `y`.")
    return value


def _centre_and_unit(
    view: View, mu0: Values | None, scale: Values | None, by_column: bool
) -> tuple[Array, Array]:
    """Return each column's centre, and the scale of its priors."""
    if mu0 is None or scale is None:
        mean, deviation = view.moments()
        mu0, scale = mean if mu0 is None else mu0, deviation if scale is None else scale
    sd = as_vector("scale", scale, view.columns)
    require("scale", sd, sd >= 0, "positive")
    unit = sd if by_column else pooled(sd)
    if not unit.all():
        constant = view.columns[unit == 0].tolist()
        cause = f"`{view.name}` does not vary in the constant column(s) {constant}"
        raise defaults.needs_prior(cause, "scale")
    return as_vector("mu0", mu0, view.columns), unit


def _loadings(block: LoadingBlock, column_sds: Array, relevance: bool) -> pt.TensorVariable:
    count = block.components.stop - block.components.start
    pm.modelcontext(None).add_coord(block.dim, range(count))
    sd: Any = column_sds[:, None]
    if relevance:
        sd = pm.HalfNormal(f"{block.name}_relevance", 1, dims=block.dim) * sd
    return pm.Normal(block.name, 0, sd, dims=(COLUMN_DIMS[block.view], block.dim))


def _noise_sds(
    structure: Structure,
    noise: FactorNoise,
    units: Sequence[Array],
    standardize: bool,
    width: Array,
) -> list[pt.TensorVariable]:
    """Add the noise variables, and return each view's standard deviations, column by column."""

    def sigma(name: str, unit: Array, dims: str | None = None) -> pt.TensorVariable:
        size = np.ones_like(unit) if standardize else unit
        size = size if dims else np.asarray(pooled(size)[0])
        # Flat near zero: tiny noise costs little, yet noise that the data leaves open is not
        # drawn towards it, as it would be by a prior that is flat in the logarithm.
        return pm.TruncatedNormal(
            name, 0, width * size, lower=NOISE_FLOOR * width * size, dims=dims
        )

    if noise == "shared":
        sigmas = [sigma("sigma", np.concatenate(units))] * len(units)
    else:
        sigmas = [
            sigma(structure.name("sigma", i), unit, COLUMN_DIMS[i] if noise == "diagonal" else None)
            for i, unit in enumerate(units)
        ]
    pairs = zip(sigmas, units, strict=True)
    return [sd * (unit if standardize else np.ones_like(unit)) for sd, unit in pairs]


def _observe_cells(
    view: View, column_dim: str, mean: pt.TensorVariable, sd: pt.TensorVariable
) -> None:
    """Observe a complete view as a table, and one with gaps as a list of its cells."""
    if not np.isnan(view.table).any():
        data = pm.Data(f"{view.name}_data", view.table[:0], dims=("obs", column_dim))
        data.set_value(view.table, borrow=True)  # already a copy, which pm.Data would copy again
        observe(pm.Normal, data, mu=mean, sigma=sd)
        return
    cells, dim = np.nonzero(~np.isnan(view.table)), f"{view.name}_cell"
    rows = pm.Data(f"{view.name}_row", cells[0], dims=dim)
    columns = pm.Data(f"{view.name}_column", cells[1], dims=dim)
    data = pm.Data(f"{view.name}_data", view.table[cells], dims=dim)
    observe(pm.Normal, data, mu=mean[rows, columns], sigma=sd[columns])
