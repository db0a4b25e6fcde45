"""One sweep of the Gibbs sampler."""

import dataclasses
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from conjmc.mcmc.kernels.base import ChainState, Info, Kernel
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.collapse import Collapse, Weak
from conjmc.routes.factor.kernels.compress import compress
from conjmc.routes.factor.kernels.conditionals import Conditionals
from conjmc.routes.factor.kernels.expansion import Expansion
from conjmc.routes.factor.kernels.mass import log_mass
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.overrelaxation import OVERRELAXATION, fresh_sd
from conjmc.routes.factor.kernels.precisions import PrecisionPrior
from conjmc.routes.factor.kernels.reflection import Reflection
from conjmc.routes.factor.kernels.shifts import Shifts
from conjmc.routes.factor.kernels.sparse import SparseTable
from conjmc.routes.factor.kernels.triangle import Triangle

# The sweeps for each draw, from each autocorrelation time on. With a longer one, sound chains of
# 500 draws often fail R-hat. The counts are odd, as two overrelaxed draws cancel.
_THINNING = {0: 1, 3: 3, 8: 5, 14: 7}
# Squares mix more slowly the larger the overrelaxation, which thinning makes up for.
_THINNED_OVERRELAXATION = 0.8
_PRODUCTS_PER_ELEMENT = 100  # of a matrix product, in the time of one element of another operation
_SPARSE_PRODUCTS = 6


@dataclass(frozen=True)
class FactorState(ChainState):
    """Loadings, precisions and scores. For normal data, the scores are of the compressed rows."""

    loadings: Array
    tau: Array
    scores: Array


class FactorSweep[State](Kernel[State]):
    """A kernel for a factor model.

    One chain's sweep computes about `work` array elements. A difference between two values of
    `log_mass` may be wrong by `bias`.
    """

    work: int
    bias: float = 0

    @abstractmethod
    def log_mass(self, state: State) -> Array:
        """A rough log mass of the mode that each chain is in."""

    @abstractmethod
    def thin(self, time: float) -> int:
        """The sweeps to take for each draw, given the autocorrelation time."""

    @abstractmethod
    def retuned(self, state: State, thin: int = 1) -> State:
        """The state to go on from, after the search or a stage of the warm-up."""


@dataclass(frozen=True)
class GibbsState(FactorState):
    """The state for normal data. No precision is `weak`, with collapsed moves, until `retuned`.

    A draw takes `thin` sweeps, of which `done` are over.
    """

    weak: Weak = dataclasses.field(default_factory=Weak)
    thin: int = 1
    done: int = 0


class GibbsSweep(FactorSweep[GibbsState]):
    def __init__(self, model: FactorModel, prior: PrecisionPrior) -> None:
        self._model, self._prior = model, prior
        self.rows = compress(model.table, model.latent)
        self._given = Conditionals(model, self.rows.table)
        self._expand = Expansion(model, model.table.rows, prior)
        self._collapse = Collapse(model, self.rows.table, prior)
        self._reflect = Reflection(model, self._given.pinned_log_likelihood)
        self._shift = Shifts(model) if model.shared.any() else None
        self._triangle = Triangle(model, prior) if model.diagonal else None
        self._is_held = np.ones((len(self.rows.table.pattern), 1))  # from sweep to sweep
        self._is_held[self.rows.empty] = 0
        table, (columns, width) = self.rows.table, model.free.shape
        speed = _SPARSE_PRODUCTS if isinstance(table, SparseTable) else _PRODUCTS_PER_ELEMENT
        matrices = len(table.sizes) + columns + table.counts.size / speed
        self.work = int(table.values.size + width**2 * matrices)

    def start(self, loadings: Array, tau: Array, rng: np.random.Generator) -> GibbsState:
        scores = self._given.scores(loadings, tau, self.rows.noise(rng, len(tau)))
        return GibbsState(loadings, tau, scores)

    def log_mass(self, state: FactorState) -> Array:
        scores, *fit = self._given.integrated(state.loadings, state.tau)
        return log_mass(self._model, self._prior, (state.loadings, state.tau, scores), *fit)

    def thin(self, time: float) -> int:
        return max(count for least, count in _THINNING.items() if not time < least)

    def retuned(self, state: GibbsState, thin: int = 1) -> GibbsState:
        weak = self._collapse.weak(state.weak, self._given, state.scores, state.loadings, state.tau)
        return dataclasses.replace(state, weak=weak, thin=thin, done=0)

    def step(self, state: GibbsState, rng: np.random.Generator) -> tuple[GibbsState, Info]:
        model, given, last, tau = self._model, self._given, state.loadings, state.tau.copy()
        terms, done = given.score_terms(last, tau), (state.done + 1) % state.thin
        overrelaxation = OVERRELAXATION if state.thin == 1 else _THINNED_OVERRELAXATION
        by_row = overrelaxation * self._is_held
        scores = given.scores_from(terms, self.rows.noise(rng, len(tau)) * fresh_sd(by_row))
        scores += by_row * (scores - state.scores)
        if state.weak.terms:
            last = last.copy()
            self._collapse.without_scores(state.weak, terms, (scores, last, tau), rng)

        moments = given.moments(design := given.with_fixed(scores))
        noise = rng.normal(0, fresh_sd(overrelaxation), last.shape)
        loadings = given.loadings_from(moments, tau, noise, last)
        loadings += overrelaxation * (loadings - last)
        for panel in state.weak.panels:
            self._collapse.without_loadings(panel, moments, loadings, tau, rng)

        if self._triangle:
            self._triangle(design, loadings, tau, moments, rng)
            moments = given.moments(design)
        fit = design, loadings
        if self._shift:
            fit = design.copy(), self._shift(design, loadings, tau, moments, rng)[0]
        cells = given.residual_squares(*fit, moments) if model.noise.index.any() else None
        if not (done and self._expand.is_thorough):
            tau = self._expand(design, loadings, tau, rng)
        self._reflect(design, loadings, tau, rng)
        if cells is not None and self._reflect.changes_fit:
            cells = given.residual_squares(design, loadings, given.moments(design))
        scores = design[..., : model.latent]
        if model.unknowns > 1:
            squares = model.squares(scores, loadings, cells)
            tau = self._prior.update(tau, model.n_terms, squares, rng)
        return GibbsState(loadings, tau, scores, state.weak, state.thin, done), {}
