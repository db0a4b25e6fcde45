"""One sweep for a table with columns that are not Normal.

Given the parameters the rows are independent, and given the scores so are the items. Each takes a
Hamiltonian step of its own. Normal columns keep their conjugate updates.
"""

from dataclasses import dataclass, replace

import numpy as np

from conjmc.likelihoods.table import TableLikelihood
from conjmc.mcmc.kernels.base import Info
from conjmc.mcmc.kernels.blockwise import Momenta, adapted, fresh_momenta
from conjmc.numerics import dense
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.expansion import Expansion
from conjmc.routes.factor.kernels.items import ItemColumns, ItemConditional, ItemStep
from conjmc.routes.factor.kernels.levels import Levels
from conjmc.routes.factor.kernels.mass import log_mass
from conjmc.routes.factor.kernels.metric import Metric
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.noncentred import NoncentredMoves
from conjmc.routes.factor.kernels.normal_columns import NormalColumns
from conjmc.routes.factor.kernels.precisions import PrecisionPrior, likeliest_precisions
from conjmc.routes.factor.kernels.reflection import Reflection
from conjmc.routes.factor.kernels.scores import step_scores
from conjmc.routes.factor.kernels.shared import SharedStep
from conjmc.routes.factor.kernels.sweep import FactorState, FactorSweep

TARGET_ACCEPT = 0.88  # a rejection also costs the momentum
_SWEEPS_PER_EFFECTIVE_DRAW, _MAX_THIN = 2.0, 7
_TABLE_PASSES = 8  # in a sweep
_BIAS_PER_ROW = 0.02  # of a log mass, from taking the scores as Gaussian
_LEARNING_AGES = [3 * k + k * k // 3 for k in range(1, 25)]  # at which the metric is updated
_RESTART_AGE = 5
# The numbers of steps that a trajectory may have, and the persistence of its momentum. A start must
# shed energy. Later, persistence speeds what is slow; but where nothing is, it only keeps the
# energies, and so the variances, from changing.
type Paths = tuple[tuple[int, ...], float]
_SEARCH: Paths = (2,), 0.0
_PERSISTENT: Paths = (3,), 0.9
_FRESH: Paths = (2, 3), 0.5
_VOLUME_ROWS = 500  # from which the scores' volume is estimated
_MAX_ROUNDING = 0.02  # in a row's or an item's log likelihood, for single precision to be used


@dataclass(frozen=True)
class Tuning:
    """It has been adapted for `age` sweeps. The `likelihood` is in single or double precision.

    What is weak gets the moves of `NoncentredMoves` too.
    """

    metric: Metric
    likelihood: TableLikelihood
    target_accept: float
    age: int = 0
    paths: Paths = _SEARCH
    weak_columns: tuple[int, ...] = ()
    has_weak_scale: bool = False


@dataclass(frozen=True)
class HamiltonianState(FactorState):
    rows: Momenta
    items: Momenta
    tuning: Tuning


class HamiltonianSweep(FactorSweep[HamiltonianState]):
    def __init__(self, model: FactorModel, prior: PrecisionPrior, items: ItemColumns) -> None:
        self._model, self._prior, self.items = model, prior, items
        self._step, self.normal = ItemStep(model, prior, items), NormalColumns(model, items)
        self.levels = Levels(model, prior, items, self._step.learner.shiftable)
        self._noncentred = NoncentredMoves(model, prior, items, self.normal)
        self._shared = SharedStep(model, self.normal) if model.shared.any() else None
        self._expand = Expansion(model, model.table.rows, prior)
        self._reflect = Reflection(
            model, lambda design, *rest: self.log_likelihood(design.mT, *rest)
        )
        exact = items.likelihood
        self._single = TableLikelihood(exact.families, exact.rows, is_rounded=True)
        self.work = _TABLE_PASSES * exact.size + model.table.values.size
        self.bias = _BIAS_PER_ROW * model.table.rows

    def fitted(
        self, scores: Array, loadings: Array, tau: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Loadings and precisions near their mode given the scores, from these."""
        model, design, loadings, tau = self._model, self.design(scores), loadings.copy(), tau.copy()
        with np.errstate(all="ignore"):
            self._step.fit(self._single, (design, loadings, tau), rng)
            for _ in range(2 if model.n_terms[1:].any() else 1):
                self.normal.fit(design, loadings, tau)
                squares = model.squares(scores, loadings, self.normal.squares(design, loadings))
                for row, sums in zip(tau, squares, strict=True):
                    best = likeliest_precisions(self._prior, model.n_terms, sums[None])
                    np.copyto(row, best, where=model.n_terms > 0)
        return loadings, tau

    def start(
        self, point: tuple[Array, Array, Array], target_accept: float, rng: np.random.Generator
    ) -> HamiltonianState:
        """At a `point` of loadings, precisions and scores."""
        loadings, tau, scores = point
        design = self.design(scores)
        likelihood = self._accurate(design, loadings, tau)
        metric = self._step.learnt(None, 1, likelihood, (design, loadings, tau), rng)
        rows = fresh_momenta(scores.mT.shape, scores.shape[1], rng)
        items = fresh_momenta((len(tau), len(self._step.group_of)), self._step.groups, rng)
        return HamiltonianState(*point, rows, items, Tuning(metric, likelihood, target_accept))

    def log_mass(self, state: HamiltonianState) -> Array:
        """The scores' volume is that of a Gaussian with the curvature where they are."""
        model, columns, loadings, tau = self._model, self.items.columns, state.loadings, state.tau
        design, likelihood = self.design(state.scores), state.tuning.likelihood
        rows = slice(None, None, max(likelihood.rows // _VOLUME_ROWS, 1))
        point = loadings[:, columns], design, self.items.auxiliary.of(tau)
        by_row, by_column = likelihood.curvatures(*point, model.latent, rows)
        share = by_row.shape[1] / likelihood.rows
        information = model.noise.at(tau) * (model.table.sizes @ model.table.counts)
        information[:, columns] = by_column / share
        by_row += self.normal.score_terms(loadings, tau).whole[:, self.normal.pattern[rows]]
        roots = np.einsum("cnkk->cnk", dense.or_nan(np.linalg.cholesky, by_row))
        log_volume = -np.log(roots).sum((1, 2)) / share
        fit = self.log_likelihood(design, loadings, tau, likelihood) + log_volume
        return log_mass(model, self._prior, (loadings, tau, state.scores), fit, information)

    def log_likelihood(
        self, design: Array, loadings: Array, tau: Array, likelihood: TableLikelihood | None = None
    ) -> Array:
        """Of the whole table, for each chain, up to a constant."""
        likelihood, items = likelihood or self.items.likelihood, self.items
        rows = design.astype(likelihood.dtype, order="C")
        point = loadings[:, items.columns], rows, items.auxiliary.of(tau)
        of_items = likelihood.by_item(*point, True)[0].sum(1)
        return np.asarray(of_items + self.normal.log_likelihood(design, loadings, tau))

    def thin(self, time: float) -> int:
        return int(np.clip(round(time / _SWEEPS_PER_EFFECTIVE_DRAW), 1, _MAX_THIN))

    def retuned(self, state: HamiltonianState, thin: int = 1) -> HamiltonianState:
        """What the search learnt, on its way to the mode, is soon forgotten."""
        point, tuning = (self.design(state.scores), state.loadings, state.tau), state.tuning
        information = tuning.metric.by_column
        curvature = self.levels.row_curvature(state.loadings[:, self.items.columns], information)
        weak = {*tuning.weak_columns, *self._noncentred.weak_columns(point, curvature).tolist()}
        tuning = replace(
            tuning,
            likelihood=self._accurate(*point),
            age=min(tuning.age, _RESTART_AGE),
            paths=_PERSISTENT,
            weak_columns=tuple(sorted(weak)),
            has_weak_scale=tuning.has_weak_scale
            or self._noncentred.has_weak_scale(point, information),
        )
        return replace(state, tuning=tuning)

    def refreshing(self, state: HamiltonianState) -> HamiltonianState:
        """For a posterior in which nothing mixes slowly."""
        return replace(state, tuning=replace(state.tuning, paths=_FRESH))

    def step(
        self, state: HamiltonianState, rng: np.random.Generator, tune: bool = False
    ) -> tuple[HamiltonianState, Info]:
        model, tuning, likelihood = self._model, state.tuning, state.tuning.likelihood
        point = design, loadings, tau = (
            self.design(state.scores),
            state.loadings.copy(),
            state.tau.copy(),
        )
        own = loadings[:, self.items.columns]
        curvature = self.levels.row_curvature(own, tuning.metric.by_column)
        path = tuning.paths[0][rng.integers(len(tuning.paths[0]))], tuning.paths[1]
        rows, of_rows = step_scores(
            likelihood,
            (design, own, self.items.auxiliary.of(tau)),
            (self.normal.score_terms(loadings, tau), self.normal.pattern),
            curvature,
            state.rows,
            path,
            rng,
        )
        if tuning.weak_columns:
            column = tuning.weak_columns[rng.integers(len(tuning.weak_columns))]
            self._noncentred.move_noise(column, likelihood, point, curvature, rng)
        if tuning.has_weak_scale:
            self._noncentred.move_scales(likelihood, point, tuning.metric.by_column, rng)
        if self._shared:
            self._shared(likelihood, point, tuning.metric.by_column, rng)
        conditional = ItemConditional(self._step, likelihood, tuning.metric, point)
        items, info = self._step(conditional, state.items, path, rng)
        self.items.auxiliary.require_in_range(tau)
        cells = self.normal.draw(design, loadings, tau, rng)
        if tune:
            gain = (1 + tuning.age / 10) ** -0.7
            rows = adapted(rows, of_rows, tuning.target_accept, gain / 2)
            items = adapted(items, info, tuning.target_accept, gain)
            tuning = replace(tuning, age=tuning.age + 1)
            if tuning.age in _LEARNING_AGES:
                weight = 2 / (3 + _LEARNING_AGES.index(tuning.age))
                metric = self._step.learnt(tuning.metric, weight, likelihood, point, rng)
                tuning = replace(tuning, metric=metric)

        tau = self._expand(design.mT, loadings, tau, rng)
        self.levels.shift(design, loadings, tau, rng)
        self._reflect(design.mT, loadings, tau, rng)
        if self._reflect.changes_fit:
            cells = self.normal.squares(design, loadings)
        scores = design[:, : model.latent].mT
        if model.unknowns > 1 + len(self.items.auxiliary):
            squares = model.squares(scores, loadings, cells)
            tau = self._prior.update(tau, model.n_terms, squares, rng)
        return HamiltonianState(loadings, tau, scores, rows, items, tuning), {
            "diverging": info["diverging"].any(1),
            "acceptance_rate": info["acceptance_rate"].mean(1),
            "step_size": items["step_size"].min(1),
        }

    def tuning_step(
        self, state: HamiltonianState, rng: np.random.Generator
    ) -> tuple[HamiltonianState, Info]:
        return self.step(state, rng, tune=True)

    def design(self, scores: Array) -> Array:
        """The scores over the known ones, as (chains, M, n)."""
        (chains, rows, latent), model = scores.shape, self._model
        design = np.empty((chains, model.free.shape[1], rows))
        design[:, :latent], design[:, latent:] = scores.mT, model.table.fixed.T
        return design

    def _accurate(self, design: Array, loadings: Array, tau: Array) -> TableLikelihood:
        """The rounded likelihood, which is many times as quick, if it changes as the exact one does
        between this point and one nearby."""
        sizes, found = np.array([1, 1.003])[:, None, None], []
        own, logs = loadings[:1, self.items.columns] * sizes, self.items.auxiliary.of(tau[:1])
        for likelihood in (self.items.likelihood, self._single):
            point = design[[0, 0]].astype(likelihood.dtype, order="C"), logs * sizes[:, 0]
            with np.errstate(all="ignore"):
                by_row = likelihood.by_row(likelihood.slopes(own), *point, 0, True)[0]
                both = np.hstack([by_row, likelihood.by_item(own, *point, True)[0]])
                found.append(both[1] - both[0])
        is_accurate = np.abs(found[0] - found[1]).max() < _MAX_ROUNDING
        return self._single if is_accurate else self.items.likelihood
