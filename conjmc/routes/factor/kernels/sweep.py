"""One sweep of the Gibbs sampler."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.collapse import Collapse, Weak
from conjmc.routes.factor.kernels.compress import compress
from conjmc.routes.factor.kernels.conditionals import Conditionals
from conjmc.routes.factor.kernels.expansion import Expansion
from conjmc.routes.factor.kernels.mass import log_mass
from conjmc.routes.factor.kernels.model import OVERSHOOT, FactorModel
from conjmc.routes.factor.kernels.precisions import PrecisionPrior
from conjmc.routes.factor.kernels.reflection import Reflection

# The sweeps for each draw, from each autocorrelation time on. With a longer one, sound chains of
# 500 draws often fail split R-hat. The counts are odd, since two overshoots undo each other.
_THINNING = {0: 1, 3: 3, 8: 5, 14: 7}
# Squares mix more slowly the larger the overshoot, which thinning makes up for.
_THINNED_OVERSHOOT = 0.8
_PRODUCTS_PER_ELEMENT = 100  # of a matrix product, in the time of one element of another operation


@dataclass(frozen=True)
class FactorState:
    """Each has a first axis of chains. `scores` are those of the compressed rows."""

    loadings: Array
    u: Array
    scores: Array

    def map(self, function: Callable[[Array], Array]) -> Self:
        """With `function` applied to all that has an axis of chains."""
        return dataclasses.replace(self, **{k: function(x) for k, x in self._arrays().items()})

    def joined(self, others: Sequence[Self]) -> Self:
        arrays = [state._arrays() for state in (self, *others)]
        return dataclasses.replace(
            self, **{k: np.concatenate([own[k] for own in arrays]) for k in arrays[0]}
        )

    def _arrays(self) -> dict[str, Array]:
        return {k: x for k, x in vars(self).items() if isinstance(x, np.ndarray)}


@dataclass(frozen=True)
class GibbsState(FactorState):
    """`weak` are the precisions that get collapsed moves; none do until the state is `paced`."""

    weak: Weak = dataclasses.field(default_factory=Weak)
    overshoot: float = OVERSHOOT


class Sweep:
    def __init__(self, model: FactorModel, prior: PrecisionPrior) -> None:
        self._model, self._prior = model, prior
        self.rows = compress(model.table, model.latent)
        self._given = Conditionals(model, self.rows.table)
        self._expand = Expansion(model, model.table.rows, prior)
        self._collapse = Collapse(model, self.rows.table, prior)
        self._reflect = Reflection(model, self._given.pinned_log_likelihood)
        self._is_held = np.ones((len(self.rows.table.values), 1))  # from sweep to sweep
        self._is_held[self.rows.empty] = 0

    @property
    def work(self) -> int:
        """About how many array elements one chain's sweep computes."""
        table, width = self.rows.table, self._model.free.shape[1]
        matrices = (
            len(table.counts) + len(self._model.free) + table.counts.size / _PRODUCTS_PER_ELEMENT
        )
        return int(table.values.size + width**2 * matrices)

    def start(self, loadings: Array, u: Array, rng: np.random.Generator) -> GibbsState:
        return GibbsState(
            loadings, u, self._given.scores(loadings, u, self.rows.noise(rng, len(u)))
        )

    def log_mass(self, state: FactorState) -> Array:
        scores, *fit = self._given.integrated(state.loadings, state.u)
        return log_mass(self._model, self._prior, (state.loadings, state.u, scores), *fit)

    def paced(self, state: GibbsState, autocorrelation_time: float = 1) -> tuple[GibbsState, int]:
        """The state to go on from after the warm-up, and the sweeps to take for each draw."""
        thin = max(count for time, count in _THINNING.items() if not autocorrelation_time < time)
        weak = self._collapse.weak(state.weak, self._given, state.scores, state.loadings, state.u)
        overshoot = OVERSHOOT if thin == 1 else _THINNED_OVERSHOOT
        return dataclasses.replace(state, weak=weak, overshoot=overshoot), thin

    def __call__(
        self, state: GibbsState, rng: np.random.Generator, adapt: bool = False
    ) -> GibbsState:
        """There is nothing to `adapt`."""
        model, given, last, u = self._model, self._given, state.loadings, state.u.copy()
        terms, overshoot = given.score_terms(last, u), state.overshoot
        by_row = overshoot * self._is_held
        scores = given.scores_from(terms, self.rows.noise(rng, len(u)) * _fresh(by_row))
        scores += by_row * (scores - state.scores)
        if state.weak.terms:
            self._collapse.without_scores(state.weak, terms, (scores, last := last.copy(), u), rng)

        moments = given.moments(design := given.with_fixed(scores))
        noise = rng.normal(0, _fresh(overshoot), last.shape)
        loadings = given.loadings_from(moments, u, noise)
        loadings += overshoot * (loadings - last)
        for panel in state.weak.panels:
            self._collapse.without_loadings(panel, moments, loadings, u, rng)

        cells = (
            given.residual_squares(design, loadings, moments) if model.noise.index.any() else None
        )
        u = self._expand(design, loadings, u, rng)
        self._reflect(design, loadings, u, rng)
        if cells is not None and model.pinned.any():  # only then can a mirror change the fit
            cells = given.residual_squares(design, loadings, given.moments(design))
        scores = design[..., : model.latent]
        if model.unknowns > 1:
            u = self._prior.update(u, model.tallies, model.squares(scores, loadings, cells), rng)
        return GibbsState(loadings, u, scores, state.weak, overshoot)


def _fresh(overshoot: Array | float) -> Array:
    """The size of noise with which a draw that overshoots keeps its variance."""
    return np.asarray(np.sqrt((1 - overshoot) / (1 + overshoot)))
