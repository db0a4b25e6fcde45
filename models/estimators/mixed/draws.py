"""Reads, aligns and stores the draws of a mixed table's model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from conjmc.models.builders.mixed import has_offset, variable_names
from conjmc.models.estimators.algebra import rotation
from conjmc.models.estimators.mixed.likelihood import Parameters
from conjmc.models.inputs.columns import (
    AnyColumn,
    by_predictor,
    level_counts,
    predictor_runs,
    units,
)
from conjmc.numerics.arrays import Array
from conjmc.numerics.dense import nearest_rotation

_LOGISTIC_VARIANCE = np.pi**2 / 3


def read_draws(idata: xr.DataTree, columns: Sequence[AnyColumn]) -> Parameters:
    """Return the draws with the chains end to end, numbers standardised, and labels centred."""
    posterior: Any = idata["posterior"]

    def draws(name: str) -> Array:
        return np.concatenate(posterior[name].values, dtype=float)

    (centres, scales), located = by_predictor(columns, units(columns)), has_offset(columns)
    loadings = draws("w") / scales[:, None]
    offsets = np.zeros(loadings.shape[:2])
    if located.any():
        offsets[:, located] = (draws("mu") - centres[located]) / scales[located]
    for column, run in zip(columns, predictor_runs(columns), strict=True):
        if column.kind == "categorical":
            for values in (loadings, offsets):
                values[:, run] -= values[:, run].mean(axis=1, keepdims=True)

    own = {"normal": "sigma", "count": "alpha"}
    extras = {kind: draws(name) for kind, name in own.items() if name in posterior}
    named = zip(columns, variable_names(columns), strict=True)
    if cutpoints := [draws(f"{name}_cutpoints") for x, name in named if x.kind == "ordinal"]:
        shape = len(loadings), len(cutpoints), max(x.shape[1] for x in cutpoints)
        extras["ordinal"] = np.full(shape, np.inf)
        for j, values in enumerate(cutpoints):
            extras["ordinal"][:, j, : values.shape[1]] = values
    return Parameters(loadings, offsets, extras)


def write_draws(idata: xr.DataTree, columns: Sequence[AnyColumn], draws: Parameters) -> None:
    """Store the loadings and offsets, and keep codes and row numbers in the smallest integers."""
    posterior: Any = idata["posterior"]
    (centres, scales), located = by_predictor(columns, units(columns)), has_offset(columns)
    # Seven digits are far more than the draws' own error, and halve the estimator's size. But a
    # number's units may need more digits, or a wider range.
    dtype = float if "normal" in draws.extras else np.float32
    offsets = (centres + scales * draws.offsets)[:, located]
    for name, values in (("w", draws.loadings * scales[:, None]), ("mu", offsets)):
        if name in posterior:
            raw = posterior[name]
            posterior[name] = raw.copy(data=values.reshape(raw.shape).astype(dtype))
    for group in idata.children.keys() & {"observed_data", "constant_data"}:
        node: Any = idata[group]
        for name, cells in list(node.data_vars.items()):
            if cells.dtype.kind == "i":
                node[name] = cells.astype(np.min_scalar_type(-int(cells.max()) - 1))


def level_shares(idata: xr.DataTree, columns: Sequence[AnyColumn]) -> Array:
    """Return, for each predictor, its label's share of the column's cells; or 1."""
    shares, observed = [], idata["observed_data"]
    for column, name in zip(columns, variable_names(columns), strict=True):
        cells = np.asarray(observed[name])
        counts = level_counts(column, cells) + 0.5 if column.kind == "categorical" else np.ones(1)
        shares.append(counts / counts.sum())
    return np.concatenate(shares)


class LatentResponses:
    """Each column as a linear predictor plus noise, which puts all kinds on one footing.

    A rating cuts up a response with logistic noise. A label is the largest of responses with Gumbel
    noise, whose variances are taken between the labels, weighted by their `shares`. A count's noise
    is that of its logarithm, as if it were lognormal.
    """

    def __init__(self, columns: Sequence[AnyColumn], draws: Parameters, shares: Array) -> None:
        self._columns, self._draws, self._shares = columns, draws, shares
        self._starts = [run.start for run in predictor_runs(columns)]
        kinds = np.array([column.kind for column in columns])
        # The chance that two cells have different labels, or 1/2, as for two even ones.
        differ = np.where(kinds == "categorical", 1 - self._by_column(shares[None] ** 2)[0], 0.5)
        self._spread = np.where(kinds == "categorical", 2 * differ, 1)
        self._noise = np.tile(_LOGISTIC_VARIANCE * differ / 2, (len(draws.offsets), 1))
        self._noise[:, kinds == "ordinal"] = _LOGISTIC_VARIANCE
        self._noise[:, kinds == "normal"] = draws.extras.get("normal", 0) ** 2
        means = np.array([column.mean for column in columns if column.kind == "count"])
        self._noise[:, kinds == "count"] = np.log1p(1 / means + 1 / draws.extras.get("count", 1))

    def weighted_loadings(self) -> Array:
        """Loadings whose squares sum to each column's variance: (draw, predictor, component).

        Those of rare labels are mostly their prior, and so count for little.
        """
        loadings, shares = self._draws.loadings, self._shares[:, None]
        centres = self._by_column(loadings * shares).mT
        centres *= [column.kind == "categorical" for column in self._columns]
        return np.asarray((loadings - by_predictor(self._columns, centres).mT) * np.sqrt(shares))

    def variances(self) -> tuple[Array, Array]:
        """What each component gives each column (draw, column, component), and the totals."""
        explained = self._by_column(self.weighted_loadings() ** 2)
        return explained, explained.sum(axis=2) + self._noise

    def scales(self) -> Array:
        """For each column, what turns its loadings into about correlations with the scores."""
        return np.asarray(np.sqrt(self.variances()[1].mean(axis=0) / self._spread))

    def align(self, column_weights: Array, views: Array) -> None:
        """Turn the draws, in place, to the axes that the columns' `views` have in common."""
        loadings, weighted = self._draws.loadings, self.weighted_loadings()
        weighted *= by_predictor(self._columns, column_weights)[:, None]
        turned = weighted.copy()
        rotation.align(turned)
        rotation.common_axes(turned, by_predictor(self._columns, views))
        # A binary column's loadings mirror each other, so only the labels' ranks can give a sign.
        # Columns often tie too, so the earlier ones count for more.
        sizes = np.diff([*self._starts, loadings.shape[1]])
        commonness = np.concatenate([np.linspace(1, -1, size) for size in sizes])
        balance = (commonness * np.linspace(2, 1, len(commonness))) @ turned.mean(axis=0)
        turned *= np.where(balance < 0, -1, 1)
        rotation.rotate(loadings, nearest_rotation(weighted.mT @ turned))

    def _by_column(self, values: Array) -> Array:
        return np.add.reduceat(values, self._starts, axis=1)
