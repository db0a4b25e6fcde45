"""Moves of a small scale that carry along what it is the scale of.

Given its terms such a scale can barely move, though the posterior leaves it wide open. So it also
moves with its terms fixed in its own units (Yu and Meng, JCGS 20, 2011), by one Hamiltonian step.
The state is linear in the scale, which may pass through zero and come out as its absolute value.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from conjmc.likelihoods.table import TableLikelihood, bounded
from conjmc.mcmc.kernels.blockwise import BlockwiseHMC, fresh_momenta
from conjmc.numerics.arrays import Array, group_sums
from conjmc.numerics.linking import component_labels
from conjmc.routes.factor.kernels.items import ItemColumns
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.normal_columns import NormalColumns
from conjmc.routes.factor.kernels.precisions import PrecisionPrior, prior_precisions

type Point = tuple[Array, Array, Array]  # the design (chains, M, n), the loadings and tau

_STEP_SIZE = 1.3
_WEAK_NOISE = 1.5  # the variance that the other columns leave to a column's mean, over its noise's
_WEAK_SCALE = 0.1  # the prior's share in the precision of a scale's loadings


class NoncentredMoves:
    """The moves update their `point` in place. The `curvature` is the items' in a row's scores, and
    `information` theirs in each column."""

    def __init__(
        self, model: FactorModel, prior: PrecisionPrior, items: ItemColumns, normal: NormalColumns
    ) -> None:
        self._model, self._prior, self._items, self._normal = model, prior, items, normal
        self._typical, table = prior_precisions(model, prior), model.table
        of_noise, of_loadings = model.noise.index, model.loading_prior.index
        others = np.concatenate(
            [[0], prior.coupled, model.score_prior.index, of_loadings[~model.free]]
        )
        is_sole = np.bincount(of_noise)[of_noise] == 1
        is_sole &= ~np.isin(of_noise, np.append(others, of_loadings)) & (table.counts.max(0) == 1)
        self._columns = np.flatnonzero(is_sole)

        self._scales = np.setdiff1d(of_loadings, np.append(others, of_noise))
        columns, components = np.nonzero(np.isin(of_loadings, self._scales))
        self._cells: Any = np.s_[:, columns, components]
        self._scale_of = np.searchsorted(self._scales, of_loadings[columns, components])
        # Scales that meet in an item or a Normal column are accepted together.
        unit, count = np.empty(len(of_noise), dtype=int), len(self._scales)
        unit[normal.columns] = items.likelihood.count + np.arange(len(normal.columns))
        unit[items.columns] = items.likelihood.item_of
        size = count + items.likelihood.count + len(normal.columns)
        labels = component_labels(size, self._scale_of, count + unit[columns])
        self._groups, self._units = (
            labels[:count],
            np.flatnonzero(np.isin(labels[count:], labels[:count])),
        )
        self._by_scale, self._by_unit = map(
            group_sums, (self._scale_of, labels[count + self._units])
        )

    def weak_columns(self, point: Point, curvature: Array) -> Array:
        """The Normal columns whose noise is small, in some chain."""
        _, loadings, tau = point
        whole = self._normal.score_terms(loadings, tau).whole[:, self._normal.pattern].mean(1)
        slopes = loadings[:, self._columns, : self._model.latent]
        leverage = np.vecdot(slopes, np.linalg.solve(whole + curvature, slopes.mT).mT)
        leverage *= self._model.noise.at(tau)[:, self._columns]
        return np.asarray(self._columns[leverage.max(0) > _WEAK_NOISE / (1 + _WEAK_NOISE)])

    def has_weak_scale(self, point: Point, information: Array) -> bool:
        """Whether, in some chain, the prior of some loadings counts beside their data."""
        if not len(self._scales):
            return False
        prior = self._model.loading_prior.at(point[2])[self._cells]
        shares = self._by_scale(prior / (prior + self._data_precisions(point, information)))
        return bool(np.any(shares > _WEAK_SCALE * np.bincount(self._scale_of)))

    def move_noise(
        self,
        column: int,
        likelihood: TableLikelihood,
        point: Point,
        curvature: Array,
        rng: np.random.Generator,
    ) -> None:
        """The scores follow, in the direction that the other columns resist least."""
        (design, loadings, tau), model, pattern = point, self._model, self._normal.pattern
        unknown, latent, table = model.noise.index[[column]], model.latent, model.table
        without = tau.copy()
        without[:, unknown] = 0
        terms, slopes = self._normal.score_terms(loadings, without), loadings[:, column, :latent]
        sizes = np.bincount(pattern)[:, None, None] / len(pattern)
        direction = np.linalg.solve(
            np.sum(terms.whole * sizes, axis=1) + curvature, slopes[..., None]
        )
        direction = direction[..., 0] / np.vecdot(direction[..., 0], slopes)[:, None]
        residuals = np.vecmat(loadings[:, column], design) - table.values[:, column]
        residuals *= table.counts[table.pattern, column] * np.sqrt(tau[:, unknown])
        bends = np.matvec(terms.whole, direction[:, None])[:, pattern]
        pulls = np.matvec(terms.shift, direction) - np.vecdot(bends, design[:, :latent].mT)
        pull = np.vecdot(residuals, pulls)[:, None]
        bend = np.vecdot(residuals**2, np.matvec(bends, direction))[:, None]
        of_items = np.vecdot(residuals, residuals) * np.vecdot(
            direction, np.matvec(curvature, direction)
        )
        path = direction[..., None] * residuals[:, None]
        own, logs = (
            likelihood.slopes(loadings[:, self._items.columns]),
            self._items.auxiliary.of(tau),
        )
        moved = design.astype(likelihood.dtype, order="C")

        def density(change: Array) -> tuple[Array, Array]:
            moved[:, :latent] = design[:, :latent] + change[..., None] * path
            logp, gradient = likelihood.by_row(own, moved, logs, latent, True)
            slope = np.sum(gradient * path, axis=(1, 2))[:, None] + pull - bend * change
            return logp.sum(1, keepdims=True) + change * (pull - bend * change / 2), slope

        groups = np.zeros(1, dtype=int)
        change = self._step(unknown, groups, tau, density, bend + of_items[:, None], rng)
        design[:, :latent] += change[..., None] * path

    def move_scales(
        self,
        likelihood: TableLikelihood,
        point: Point,
        information: Array,
        rng: np.random.Generator,
    ) -> None:
        """Those of the loadings, which follow."""
        (design, loadings, tau), cells = point, self._cells
        path = (loadings - self._model.centre)[cells] * np.sqrt(
            tau[:, self._scales[self._scale_of]]
        )
        fit, moved = self._normal.with_items(likelihood, design, tau), loadings.copy()

        def density(change: Array) -> tuple[Array, Array]:
            moved[cells] = loadings[cells] + change[:, self._scale_of] * path
            logp, gradient = fit(moved)
            return self._by_unit(logp[:, self._units]), self._by_scale(gradient[cells] * path)

        curvature = self._by_scale(path**2 * self._data_precisions(point, information))
        change = self._step(self._scales, self._groups, tau, density, curvature, rng)
        loadings[cells] += change[:, self._scale_of] * path

    def _data_precisions(self, point: Point, information: Array) -> Array:
        """Of the loadings that have scales."""
        by_column, squares = self._normal.information(point[2], information), point[0] ** 2
        return np.asarray((by_column[..., None] * squares.mean(-1)[:, None])[self._cells])

    def _step(
        self,
        unknowns: Array,
        groups: Array,
        tau: Array,
        density: Callable[[Array], tuple[Array, Array]],
        curvature: Array,
        rng: np.random.Generator,
    ) -> Array:
        """Move these unknowns' scales, and return by how much. From such a change, `density` gives
        each group's log density without the scales' prior, and its gradient."""
        scales, prior = tau[:, unknowns] ** -0.5, self._prior.only(unknowns, tau)
        units, total = (curvature + self._typical[unknowns]) ** -0.5, group_sums(groups)

        def whole(move: Array | None, _: bool) -> tuple[Array, Array]:
            change = 0 * units if move is None else units * move
            (logp, gradient), new = density(change), scales + change
            logs = -2 * np.log(np.abs(new))
            own, slope, _bend = prior.expanded(logs)
            return logp + total(own + logs / 2), bounded(units * (gradient - (2 * slope + 1) / new))

        which = np.unique(groups, return_inverse=True)[1]
        hmc = BlockwiseHMC(whole, total, lambda values: values[:, which], 1)
        momenta = fresh_momenta(scales.shape, int(which.max()) + 1, rng, _STEP_SIZE)
        change = units * hmc.step(momenta, rng)[0]
        tau[:, unknowns] = (scales + change) ** -2
        return np.asarray(change)
