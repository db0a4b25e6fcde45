"""The sampler for a factor model with columns that are not Normal."""

import functools
from collections.abc import Mapping

import numpy as np

from conjmc.mcmc.driver import Chains
from conjmc.mcmc.stream import Request
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.guard import check_density
from conjmc.routes.factor.kernels.hamiltonian import (
    TARGET_ACCEPT,
    HamiltonianState,
    HamiltonianSweep,
)
from conjmc.routes.factor.kernels.items import ItemColumns
from conjmc.routes.factor.kernels.precisions import prior_precisions
from conjmc.routes.factor.read.component import FactorComponent
from conjmc.routes.factor.sampler import FactorSampler, expensive_demand

_POWER_STEPS = 8, 1, 0  # of each start that a chain makes in a round
_MAX_DEVIATION = 3  # of a cell, in its column's standard deviations
_QUICK_TIME = 3  # in sweeps
_SHARED_WORK = 500_000  # from which two threads gain more than they wait for each other
_BRANCH_WORK = 3_000_000  # of all the states that share each NumPy call


class MixedSampler(FactorSampler[HamiltonianState]):
    has_scores = True
    sweep: HamiltonianSweep

    def __init__(self, part: FactorComponent, items: ItemColumns) -> None:
        self.part, self.sweep = part, HamiltonianSweep(part.model, part.prior, items)
        self._tau = items.auxiliary.spread(prior_precisions(part.model, part.prior))

    def check(self) -> None:
        with self._unless_singular():
            check_density(self.part, self.sweep, self._tau)

    def _starts(
        self, request: Request, rng: np.random.Generator, given: Mapping[str, Array]
    ) -> HamiltonianState:
        part, count = self.part, len(_POWER_STEPS) + bool(given)
        scores = np.stack([self._leading(x, rng) for x in (*_POWER_STEPS, 0)[:count]])
        scores *= part.model.score_prior.at(self._tau[None]) ** -0.5
        loadings, tau = np.tile(part.model.centre, (count, 1, 1)), np.tile(self._tau, (count, 1))
        if given:  # scores at random would wear the user's loadings down before they fitted them
            scores[-1] = part.scores(given, scores[-1] * part.score_names.isdisjoint(given) * 1e-3)
        loadings, tau = self.sweep.fitted(scores, loadings, tau, rng)
        if given:
            loadings[-1], tau[-1] = self._overridden(given, loadings[-1], tau[-1], rng)
        target_accept = request.options.get("target_accept") or TARGET_ACCEPT
        return self.sweep.start((loadings, tau, scores), target_accept, rng)

    def _leading(self, steps: int, rng: np.random.Generator) -> Array:
        """Scores of unit variance. Each component leans on a random column, so that any group of
        them gets its turn, after some `steps` towards the principal component of what is left."""
        model, left = self.part.model, self._standardised.copy()
        scores = rng.standard_normal((len(left), model.latent))
        for k in np.argsort(-model.used[:, : model.latent].sum(0), kind="stable"):
            used = model.used[:, k]
            lean = left[:, np.argmax(rng.random(len(used)) * used)] + 1e-6 * scores[:, k]
            for _ in range(steps):
                lean = left @ (used * (lean / np.linalg.norm(lean) @ left)) + 1e-6 * scores[:, k]
            lean *= np.sqrt(len(left)) / np.linalg.norm(lean)
            slopes = used * (lean @ left) / len(left)
            left -= np.outer(lean, slopes)
            sign = np.sign(slopes @ model.centre[:, k]) or 1
            scores[:, k] = 0.85 * sign * lean + 0.5 * scores[:, k]
        return scores

    @functools.cached_property
    def _standardised(self) -> Array:
        """The table, with 0 in its gaps."""
        table = self.part.model.table
        seen = table.counts[table.pattern] > 0
        cells = np.maximum(seen.sum(0), 1)
        centred = (table.values - table.values.sum(0) / cells) * seen
        sd = np.sqrt(np.sum(centred**2, axis=0) / cells)
        return np.asarray(centred / np.where(sd > 0, sd, 1)).clip(-_MAX_DEVIATION, _MAX_DEVIATION)

    def _finish_warm_up(
        self, chains: Chains[HamiltonianState], time: float, tune: int, draws: int
    ) -> None:
        max_branches = _BRANCH_WORK // sum(len(x.tau) for x in chains.groups) // self.sweep.work
        self._retune(chains, time * (1 if max_branches > 1 else expensive_demand(draws)))
        if time < _QUICK_TIME:
            chains.groups = [self.sweep.refreshing(state) for state in chains.groups]
        chains.branch(draws, tune, time, max_branches)
        [group, *others] = chains.groups
        if not others and (len(group.tau) - 1) * self.sweep.work > _SHARED_WORK:
            chains.halve()
