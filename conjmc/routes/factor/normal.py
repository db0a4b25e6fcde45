"""The sampler for a factor model of normal data."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from conjmc.mcmc.driver import Chains
from conjmc.mcmc.stream import Request
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.guard import check_conditionals
from conjmc.routes.factor.kernels.conditionals import Conditionals
from conjmc.routes.factor.kernels.start import Starts
from conjmc.routes.factor.kernels.sweep import GibbsState, GibbsSweep
from conjmc.routes.factor.read.component import FactorComponent
from conjmc.routes.factor.redraw import ScoreDraws
from conjmc.routes.factor.sampler import FactorSampler, ScoreSource, expensive_demand

_LIGHT_WORK, _BRANCH_WORK, _HEAVY_WORK = 10_000, 50_000, 1_000_000
_LIGHT_STARTS, _HEAVY_STARTS = 6, 3  # for each chain, in each round
_CHEAP_DEMAND = 1.5  # how much sooner a small model is thinned, since branches make that cheap


class NormalSampler(FactorSampler[GibbsState]):
    sweep: GibbsSweep

    def __init__(self, part: FactorComponent) -> None:
        self.part, self.sweep = part, GibbsSweep(part.model, part.prior)
        # Branches need long chunks, for which there may not be memory with the scores in them.
        self.has_scores = not len(self.sweep.rows.empty) and self.sweep.work > _BRANCH_WORK
        with self._unless_singular():
            self._guesses = Starts(part.model, self.sweep.rows.table, part.prior)

    def check(self) -> None:
        with self._unless_singular():  # no chain starts from the guard's point
            check_conditionals(self.part, *self._guesses.spectral(np.random.default_rng(0)))

    def as_if(self, rows: int) -> "NormalSampler":
        """For this many rows with the mean and covariance of the model's. It draws no scores."""
        part, table = self.part, self.part.model.table
        if rows == len(table.pattern):
            return self
        if table.weights is not None or np.any(table.fixed != 1) or not len(self.sweep.rows.empty):
            raise ValueError(
                "Only a complete table that can be compressed can stand for more rows."
            )
        table = replace(table, copies=rows / len(table.pattern))
        return NormalSampler(replace(part, model=replace(part.model, table=table)))

    @cached_property
    def _uncompressed(self) -> Conditionals:
        return Conditionals(self.part.model, self.part.model.table)

    def _starts(
        self, request: Request, rng: np.random.Generator, given: Mapping[str, Array]
    ) -> GibbsState:
        part, count = self.part, _LIGHT_STARTS if self.sweep.work <= _LIGHT_WORK else _HEAVY_STARTS
        spectral = self._guesses.spectral(rng)
        loadings, tau = self._guesses.pivoted(count - 1 + bool(given), spectral[1], rng)
        if not part.score_names.isdisjoint(given):
            scores = part.scores(given, rng.standard_normal(part.places.scores.shape))
            design = self._uncompressed.with_fixed(scores[None])
            last = loadings[0][None]
            [loadings[0]] = self._uncompressed.loadings(design, tau[0][None], 0 * last, last)
        if given:
            loadings[0], tau[0] = self._overridden(given, loadings[0], tau[0], rng)
        return self.sweep.start(
            np.stack([*loadings, spectral[0]]), np.stack([*tau, spectral[1]]), rng
        )

    def _finish_warm_up(
        self, chains: Chains[GibbsState], time: float, tune: int, draws: int
    ) -> None:
        max_branches = _BRANCH_WORK // self.sweep.work
        demand = _CHEAP_DEMAND if max_branches > 1 else 1
        if self.sweep.work > _HEAVY_WORK:
            demand = expensive_demand(draws)
        self._retune(chains, time * demand)
        chains.branch(draws, tune, time, max_branches)

    def _score_source(self, request: Request, rng: np.random.Generator) -> ScoreSource:
        if self.has_scores:
            return super()._score_source(request, rng)
        return ScoreDraws(self.part.model, self._uncompressed, request.chains * request.draws, rng)
