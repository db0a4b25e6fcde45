"""The parameters of the columns that are not Normal, given the scores."""

from dataclasses import dataclass

import numpy as np

from conjmc.likelihoods.table import TableLikelihood, bounded
from conjmc.mcmc.kernels.base import Info
from conjmc.mcmc.kernels.blockwise import BlockwiseHMC, Momenta
from conjmc.numerics.arrays import Array, group_sums
from conjmc.numerics.linking import component_labels
from conjmc.routes.factor.kernels.auxiliary import Auxiliary
from conjmc.routes.factor.kernels.metric import Metric, MetricLearner
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.precisions import PrecisionPrior

_FITTING_STEPS = 10
_CLOSE = 5.0  # a gain in log density at which a start is near enough to its mode


@dataclass(frozen=True)
class ItemColumns:
    """The table's `columns` that are not Normal, and their likelihood, which numbers only them."""

    columns: Array
    likelihood: TableLikelihood
    auxiliary: Auxiliary


class ItemStep:
    """Items are independent given the scores, except that those with a parameter in common form a
    group. The methods that take `loadings` and `tau` update them in place."""

    def __init__(self, model: FactorModel, prior: PrecisionPrior, items: ItemColumns) -> None:
        self.model, self.prior, self.items = model, prior, items
        likelihood, auxiliary, count = items.likelihood, items.auxiliary, items.likelihood.count
        ties = [(item, count + auxiliary.sets[slot - 1]) for item, slot in likelihood.links]
        size = count + auxiliary.sets.max(initial=-1) + 1
        labels = component_labels(size, *np.array(ties, dtype=int).reshape(-1, 2).T)
        self.groups = int(labels.max()) + 1
        of_items, of_others = labels[:count], labels[count + auxiliary.sets]
        self.group_of = np.append(
            of_items[likelihood.item_of].repeat(model.free.shape[1]), of_others
        )
        self.total, self.total_of_items = group_sums(self.group_of), group_sums(of_items)
        only = np.full(self.groups, -1)
        only[of_items] = np.where(np.bincount(of_items)[of_items] == 1, np.arange(count), -1)
        self.learner = MetricLearner(model, items.columns, likelihood, auxiliary, only[of_others])

    def __call__(
        self,
        conditional: "ItemConditional",
        momenta: Momenta,
        path: tuple[int, float],
        rng: np.random.Generator,
    ) -> tuple[Momenta, Info]:
        """`path` has the number of steps and the persistence. Returns momenta and statistics."""
        hmc = BlockwiseHMC(conditional.density, self.total, self.spread, *path)
        move, momenta, info = hmc.step(momenta, rng)
        conditional.apply(move)
        return momenta, info

    def spread(self, values: Array) -> Array:
        return values.take(self.group_of, axis=1)

    def learnt(
        self,
        last: Metric | None,
        weight: float,
        likelihood: TableLikelihood,
        point: tuple[Array, Array, Array],
        rng: np.random.Generator,
    ) -> Metric:
        """The metric, updated at a `point` of design, loadings and tau."""
        (design, loadings, tau), auxiliary = point, self.items.auxiliary
        curvatures = np.zeros(0)
        if len(auxiliary):
            prior = self.prior.only(auxiliary.places, tau)
            curvatures = prior.expanded(auxiliary.of(tau)[:, 1:])[2].min(0)
            curvatures = np.where(auxiliary.follows, 0, np.clip(np.nan_to_num(curvatures), 0, 1e12))
        own = loadings[:, self.items.columns], design, auxiliary.unconstrained(tau)
        return self.learner.updated(last, weight, likelihood, own, curvatures, rng)

    def fit(
        self,
        likelihood: TableLikelihood,
        point: tuple[Array, Array, Array],
        rng: np.random.Generator,
    ) -> None:
        """Climb towards the mode given the scores, for a start.

        Far from it the information overstates the curvature, so steps of set lengths are tried too.
        No auxiliary parameter moves by over 1, since a dispersion has a plateau beyond its mode.
        """
        for _ in range(_FITTING_STEPS):
            metric = self.learnt(None, 1, likelihood, point, rng)
            conditional = ItemConditional(self, likelihood, metric, point)
            start, newton = conditional.density(None, True)
            change = (metric.root_transposed @ newton.T).T
            length = np.sqrt(self.total(change**2) / np.bincount(self.group_of)) + 1e-12
            change[:, : change.shape[1] - len(self.items.auxiliary)] = 0
            most = (self.total(change**2) + 1e-12) ** -0.5
            whole = np.minimum(most, 1)
            best, chosen = np.fmax(start, -np.inf), np.zeros(start.shape)
            for factor in (whole / 4, whole, np.minimum(most, 1 / length)):
                logp = conditional.density(self.spread(factor) * newton, True)[0]
                best, chosen = np.fmax(best, logp), np.where(logp > best, factor, chosen)
            conditional.apply(np.where(self.spread(chosen > 0), self.spread(chosen) * newton, 0))
            if np.all(best - start < _CLOSE + likelihood.rows / 100):
                break


class ItemConditional:
    """The density of the items' parameters about a `point` of design (chains, M, n), loadings and
    tau, in the metric's coordinates."""

    def __init__(
        self,
        step: ItemStep,
        likelihood: TableLikelihood,
        metric: Metric,
        point: tuple[Array, Array, Array],
    ) -> None:
        (design, loadings, tau), model, columns = point, step.model, step.items.columns
        self._step, self._likelihood, self._metric, self._point = step, likelihood, metric, point
        self._design, self._auxiliary = (
            design.astype(likelihood.dtype, order="C"),
            step.items.auxiliary,
        )
        self._start = loadings[:, columns], self._auxiliary.unconstrained(tau)
        self._centre, self._precision = (
            model.centre[columns],
            model.loading_prior.at(tau)[:, columns],
        )
        self._frame = step.learner.frame(design, metric.reference)
        # A prior that the metric does not have shortens the steps where it outweighs the data.
        variance = metric.variance * np.vecdot(self._frame, self._frame)[:, None]
        more = self._precision - step.learner.steady_prior
        self._shrinkage = model.free[columns] / np.sqrt(1 + more * variance)
        if len(self._auxiliary):
            self._prior = step.prior.only(self._auxiliary.places, tau)

    def density(self, move: Array | None, with_logp: bool) -> tuple[Array, Array]:
        step, auxiliary = self._step, self._auxiliary
        loadings, free = self._start if move is None else self._displaced(move)
        logs, centred = auxiliary.constrained(free), loadings - self._centre
        logp, slopes, others = self._likelihood.by_item(loadings, self._design, logs, with_logp)
        pull = self._precision * centred
        gradient = (((slopes - pull) * self._shrinkage) @ self._frame).reshape(len(logs), -1)
        terms = (pull * centred).reshape(len(logs), -1) / -2
        if len(auxiliary):
            prior, slopes, _ = self._prior.expanded(logs[:, 1:])
            others = auxiliary.pulled(others[:, 1:] + bounded(slopes), free) + auxiliary.follows
            gradient = np.hstack([gradient, bounded(others)])
            terms = np.hstack([terms, prior + free * auxiliary.follows])
        if with_logp:
            logp = step.total_of_items(logp) + step.total(terms)
        return logp, (self._metric.root @ gradient.T).T

    def apply(self, move: Array) -> None:
        (_, loadings, tau), auxiliary = self._point, self._auxiliary
        loadings[:, self._step.items.columns], free = self._displaced(move)
        tau[:, auxiliary.places] = np.exp(auxiliary.constrained(free)[:, 1:])

    def _displaced(self, move: Array) -> tuple[Array, Array]:
        (loadings, free), change = self._start, (self._metric.root_transposed @ move.T).T
        turned = change[:, : loadings[0].size].reshape(loadings.shape) @ self._frame.mT
        return loadings + bounded(turned * self._shrinkage), free + change[:, loadings[0].size :]
