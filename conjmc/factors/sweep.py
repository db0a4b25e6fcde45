"""One sweep of the Gibbs sampler."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from conjmc.arrays import Array
from conjmc.factors.compress import compress
from conjmc.factors.conditionals import Conditionals
from conjmc.factors.expansion import Expansion
from conjmc.factors.mass import log_mass
from conjmc.factors.model import FactorModel
from conjmc.factors.precisions import PrecisionPrior
from conjmc.factors.reflection import Reflection

# Each normal draw overshoots its mean by this share of the last one's distance from it
# (Adler, Physical Review D 23, 1981). That speeds the slow components several times over.
OVERSHOOT = 0.6
_SWEEPS_PER_EFFECTIVE_DRAW, _MOST_THINNING = 3, 8


@dataclass(frozen=True)
class State:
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


class Sweep:
    def __init__(self, model: FactorModel, prior: PrecisionPrior) -> None:
        self._model, self._prior = model, prior
        self.rows = compress(model.table, model.latent)
        self._given = Conditionals(model, self.rows.table)
        self._expand = Expansion(model, model.table.rows)
        self._reflect = Reflection(model, self._given.pinned_log_likelihood)
        self._overshoot = np.full((len(self.rows.table.values), 1), OVERSHOOT)
        self._overshoot[self.rows.empty] = 0
        self._fresh = np.sqrt((1 - self._overshoot) / (1 + self._overshoot))

    @property
    def work(self) -> int:
        """About how many array elements one chain's sweep computes."""
        table, width = self.rows.table, self._model.free.shape[1]
        return int(table.values.size + width**2 * (len(table.counts) + len(self._model.free)))

    def start(self, loadings: Array, u: Array, rng: np.random.Generator) -> State:
        return State(loadings, u, self._given.scores(loadings, u, self.rows.noise(rng, len(u))))

    def log_mass(self, state: State) -> Array:
        scores, *fit = self._given.integrated(state.loadings, state.u)
        return log_mass(self._model, self._prior, (state.loadings, state.u, scores), *fit)

    def paced(self, state: State, autocorrelation_time: float = 1) -> tuple[State, int]:
        """The state to go on from after the warm-up, and the sweeps to take for each draw."""
        thin = round(autocorrelation_time / _SWEEPS_PER_EFFECTIVE_DRAW)
        return state, int(np.clip(thin, 1, _MOST_THINNING))

    def __call__(self, state: State, rng: np.random.Generator, adapt: bool = False) -> State:
        """There is nothing to `adapt`."""
        given, u = self._given, state.u
        noise = self.rows.noise(rng, len(u)) * self._fresh
        scores = given.scores(state.loadings, u, noise)
        design = given.with_fixed(scores + self._overshoot * (scores - state.scores))

        noise = rng.standard_normal(state.loadings.shape) * np.sqrt(
            (1 - OVERSHOOT) / (1 + OVERSHOOT)
        )
        loadings = given.loadings(design, u, noise)
        loadings += OVERSHOOT * (loadings - state.loadings)
        self._expand(design, loadings, u, rng)
        self._reflect(design, loadings, u, rng)
        if self._model.unknowns > 1:
            u = self._prior.update(u, self._model.tallies, given.squares(design, loadings), rng)
        return State(loadings, u, design[..., : self._model.latent])
