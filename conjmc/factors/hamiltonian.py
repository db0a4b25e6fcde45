"""One sweep for a categorical factor model, whose conditionals have no closed form.

Scores and loadings hold each other too tightly to be updated in turn, so a Hamiltonian step moves
them together. The expansion moves then cover the directions that the likelihood cannot see.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from conjmc.arrays import Array
from conjmc.factors.expansion import Expansion
from conjmc.factors.mass import log_mass
from conjmc.factors.model import FactorModel
from conjmc.factors.precisions import PrecisionPrior
from conjmc.factors.reflection import Reflection
from conjmc.factors.softmax import Softmax
from conjmc.factors.sweep import State

_ACCEPTANCE = 0.72
_STEPS, _FEWEST_STEPS, _MOST_STEPS = 20, 8, 48
_USUAL_TIME = 3.5  # of autocorrelation, which `_STEPS` suit
# The scores give way to the loadings, so these range further than their own curvature says.
_LOADING_MASS = 0.25


@dataclass(frozen=True)
class Tuning:
    """`rows` (n,) and `columns` (columns, M) are the likelihood's curvature, the same for every
    component so that they suit any rotation."""

    step: float
    steps: int
    rows: Array
    columns: Array
    age: int = 0


@dataclass(frozen=True)
class HamiltonianState(State):
    log_likelihood: Array
    tuning: Tuning


class HamiltonianSweep:
    def __init__(self, model: FactorModel, prior: PrecisionPrior, likelihood: Softmax) -> None:
        self._model, self._prior, self._likelihood = model, prior, likelihood
        self._expand = Expansion(model, likelihood.rows)
        self._reflect = Reflection(
            model, lambda design, loadings, _: likelihood.log_likelihood(loadings, design.mT)
        )
        self._by_item = np.eye(likelihood.count)[likelihood.item_of].T
        # Adding the same to every level's logit changes nothing, if all of them can take it.
        self._shiftable = (self._by_item @ ~model.free == 0) & likelihood.shifts[:, None]
        self.work = model.table.values.size

    def start(self, loadings: Array, u: Array, scores: Array) -> HamiltonianState:
        """Paths are short until the state is `paced`, which suits the search."""
        rows, shape = self._likelihood.rows, self._model.free.shape
        tuning = Tuning(0.1, _FEWEST_STEPS, np.ones(rows), np.full(shape, rows / 4))
        return HamiltonianState(loadings, u, scores, self.log_likelihood(loadings, scores), tuning)

    def log_mass(self, state: HamiltonianState) -> Array:
        """The scores' volume is that of a Gaussian with the curvature where they are."""
        model, point = self._model, (state.loadings, state.u, state.scores)
        by_row, by_column = self._likelihood.curvatures(
            state.loadings, self._design(state.scores), model.latent
        )
        by_row += model.score_prior.at(state.u)[:, None, None] * np.eye(model.latent)
        log_volume = -np.linalg.slogdet(by_row).logabsdet.sum(1) / 2
        return log_mass(model, self._prior, point, state.log_likelihood + log_volume, by_column)

    def log_likelihood(self, loadings: Array, scores: Array) -> Array:
        return self._likelihood.log_likelihood(loadings, self._design(scores))

    def paced(
        self, state: HamiltonianState, autocorrelation_time: float = _USUAL_TIME
    ) -> tuple[HamiltonianState, int]:
        """A longer path pays twice over, since the distance moved grows with its length."""
        steps = int(
            np.clip(
                _STEPS * np.sqrt(autocorrelation_time / _USUAL_TIME), _FEWEST_STEPS, _MOST_STEPS
            )
        )
        return dataclasses.replace(state, tuning=dataclasses.replace(state.tuning, steps=steps)), 1

    def __call__(
        self, state: HamiltonianState, rng: np.random.Generator, adapt: bool = False
    ) -> HamiltonianState:
        model, u = self._model, state.u
        loadings, design, log_likelihood, tuning = self._glide(state, rng, adapt)
        self._expand(design.mT, loadings, u, rng)
        self._shift(loadings, u, rng)
        self._reflect(design.mT, loadings, u, rng)
        if model.pinned.any():
            log_likelihood = self._likelihood.log_likelihood(loadings, design)
        scores = design[:, : model.latent].mT
        if model.unknowns > 1:
            u = self._prior.update(u, model.tallies, model.squares(scores, loadings), rng)
        return HamiltonianState(loadings, u, scores, log_likelihood, tuning)

    def _design(self, scores: Array) -> Array:
        design = np.empty((len(scores), self._model.free.shape[1], self._likelihood.rows))
        design[:, : scores.shape[2]], design[:, scores.shape[2] :] = (
            scores.mT,
            self._model.table.fixed.T,
        )
        return design

    def _glide(
        self, state: HamiltonianState, rng: np.random.Generator, adapt: bool
    ) -> tuple[Array, Array, Array, Tuning]:
        """A leapfrog path. Rounding in the forces keeps it reversible, and so exact."""
        model, tuning, latent = self._model, state.tuning, self._model.latent
        loadings, design = state.loadings.copy(), self._design(state.scores)
        positions, centres = (loadings, design[:, :latent]), (model.centre, 0.0)
        priors = model.loading_prior.at(state.u), model.score_prior.at(state.u)[..., None]
        step = tuning.step * rng.uniform(0.6, 1.1)
        strides = (
            step * model.free / np.sqrt(_LOADING_MASS * tuning.columns + priors[0] + ~model.free),
            step / np.sqrt(tuning.rows + priors[1]),
        )
        momenta = [rng.standard_normal(x.shape) for x in positions]

        def energy(log_likelihood: Array) -> Array:
            terms = zip(positions, centres, priors, momenta, strict=True)
            return sum(
                (np.sum(prior * (x - c) ** 2 + p**2, axis=(1, 2)) / 2 for x, c, prior, p in terms),
                -log_likelihood,
            )

        before, first_design = energy(state.log_likelihood), design.copy()
        for count in range(tuning.steps + 1):
            for x, stride, p in zip(positions, strides, momenta, strict=True):
                x += stride * (p if 0 < count < tuning.steps else p / 2)
            if count < tuning.steps:
                by_loadings, by_design = self._likelihood.gradients(loadings, design)
                forces = (
                    by_loadings - priors[0] * (loadings - model.centre),
                    by_design[:, :latent] - priors[1] * positions[1],
                )
                for stride, p, force in zip(strides, momenta, forces, strict=True):
                    p += stride * force
        log_likelihood = self._likelihood.log_likelihood(loadings, design)
        gain = np.nan_to_num(before - energy(log_likelihood), nan=-np.inf)
        accepted = gain > -rng.standard_exponential(len(gain))
        loadings[~accepted], design[~accepted] = state.loadings[~accepted], first_design[~accepted]
        if adapt:
            tuning = self._adapted(tuning, gain, [force[accepted] for force in forces], priors)
        return loadings, design, np.where(accepted, log_likelihood, state.log_likelihood), tuning

    def _adapted(
        self, tuning: Tuning, gain: Array, forces: list[Array], priors: tuple[Array, Array]
    ) -> Tuning:
        """The mean square of a force is the curvature along it."""
        rate, latent = (1 + tuning.age / 10) ** -0.6, self._model.latent
        step = tuning.step * np.exp(rate / 2 * (np.exp(np.minimum(gain, 0)).mean() - _ACCEPTANCE))
        rows, columns = tuning.rows, tuning.columns
        if len(forces[0]):
            own = np.mean(forces[0] ** 2, axis=0) - priors[0].mean(0)
            own[:, :latent] = own[:, :latent].mean(1, keepdims=True)
            weight = 0.01 * len(forces[0]) ** 0.75 + rate / 30
            columns = np.maximum(columns + weight * (own - columns), 0)
            rows = np.maximum(
                rows + weight * (np.mean(forces[1] ** 2, axis=(0, 1)) - priors[1].mean() - rows), 0
            )
        return Tuning(float(step), tuning.steps, rows, columns, tuning.age + 1)

    def _shift(self, loadings: Array, u: Array, rng: np.random.Generator) -> None:
        if self._shiftable.any():
            prior = self._model.loading_prior.at(u)
            precision = np.where(self._shiftable, self._by_item @ prior, np.inf)
            pull = self._by_item @ (prior * (self._model.centre - loadings))
            amounts = pull / precision + rng.standard_normal(pull.shape) / np.sqrt(precision)
            loadings += amounts[:, self._likelihood.item_of]
