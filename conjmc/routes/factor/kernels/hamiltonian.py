"""One sweep for a categorical factor model, whose conditionals have no closed form.

Scores and loadings hold each other too tightly to be updated in turn, so a Hamiltonian step moves
them together. The expansion moves then cover the directions that the likelihood cannot see.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.likelihoods.softmax import Softmax
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.expansion import Expansion
from conjmc.routes.factor.kernels.mass import log_mass
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.precisions import PrecisionPrior
from conjmc.routes.factor.kernels.reflection import Reflection
from conjmc.routes.factor.kernels.sweep import FactorState

_ACCEPTANCE = 0.8
_JITTER = 0.6, 1.1  # of the step, so that no path is a whole period every time
_PATH_LENGTH = 5.0  # a typical score swings to and fro in 2 pi
_FEWEST_STEPS, _MOST_STEPS = 3, 16
_SWEEPS_PER_EFFECTIVE_DRAW, _MOST_THINNING = 1.7, 5
# The scores give way to the loadings, so these range further than their own curvature says.
_LOADING_MASS = 0.1
# A step of three stages, whose error in the energy is far below that of three leapfrog steps
# (Blanes, Casas and Sanz-Serna, SIAM J. Sci. Comput. 36, 2014). With thousands of scores, it is
# that error, and not stability, that limits the step.
_A, _B = 0.11888010966548, 0.29619504261126
_DRIFTS, _KICKS = (_A, 0.5 - _A, 0.5 - _A, _A), (_B, 1 - 2 * _B, _B)


@dataclass(frozen=True)
class Tuning:
    """The step's size, the steps in a path, and the likelihood's curvatures that set the masses.

    `rows` (1,) is the same for every row, since one that lies on a plateau can still run into the
    walls that the others feel. It and `columns` (columns, M) are the same for every component, so
    that they suit any rotation.
    """

    step: float
    steps: int
    rows: Array
    columns: Array
    age: int = 0


@dataclass(frozen=True)
class HamiltonianState(FactorState):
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
        tuning = Tuning(0.3, _FEWEST_STEPS, np.ones(1), np.full(shape, rows / 4))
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
        self, state: HamiltonianState, autocorrelation_time: float = 1
    ) -> tuple[HamiltonianState, int]:
        """The state to go on from with full paths, and the sweeps to take for each draw.

        What mixes slowly is the size of a steep column's loadings. It changes only as fast as the
        scores get new momenta, so more paths help where a longer one would not.
        """
        steps = int(np.clip(round(_PATH_LENGTH / state.tuning.step), _FEWEST_STEPS, _MOST_STEPS))
        thin = np.clip(round(autocorrelation_time / _SWEEPS_PER_EFFECTIVE_DRAW), 1, _MOST_THINNING)
        tuning = dataclasses.replace(state.tuning, steps=steps)
        return dataclasses.replace(state, tuning=tuning), int(thin)

    def __call__(
        self, state: HamiltonianState, rng: np.random.Generator, adapt: bool = False
    ) -> HamiltonianState:
        model, u = self._model, state.u
        loadings, design, log_likelihood, tuning = self._hamiltonian_step(state, rng, adapt)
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

    def _hamiltonian_step(
        self, state: HamiltonianState, rng: np.random.Generator, adapt: bool
    ) -> tuple[Array, Array, Array, Tuning]:
        model, tuning, latent = self._model, state.tuning, self._model.latent
        priors = model.loading_prior.at(state.u), model.score_prior.at(state.u)[..., None]
        step = tuning.step * rng.uniform(*_JITTER)
        strides = (
            step * model.free / np.sqrt(_LOADING_MASS * tuning.columns + priors[0] + ~model.free),
            step / np.sqrt(tuning.rows + priors[1]),
        )
        start = state.loadings, self._design(state.scores)
        momenta = [rng.standard_normal(x.shape, np.float32) for x in (start[0], state.scores.mT)]

        def energy(loadings: Array, design: Array, log_likelihood: Array) -> Array:
            terms = zip((loadings - model.centre, design[:, :latent]), priors, momenta, strict=True)
            squares = (prior * x**2 + np.square(p, dtype=float) for x, prior, p in terms)
            return sum((np.sum(x, axis=(1, 2)) / 2 for x in squares), -log_likelihood)

        before = energy(*start, state.log_likelihood)
        (loadings, design), forces = self._integrate(start, momenta, priors, strides, tuning.steps)
        log_likelihood = self._likelihood.log_likelihood(loadings, design)
        gain = np.nan_to_num(before - energy(loadings, design, log_likelihood), nan=-np.inf)
        accepted = gain > -rng.standard_exponential(len(gain))
        loadings[~accepted], design[~accepted] = start[0][~accepted], start[1][~accepted]
        if adapt:
            forces = [force[accepted] for force in forces]
            tuning = self._adapted(tuning, gain, forces, priors, design)
        return loadings, design, np.where(accepted, log_likelihood, state.log_likelihood), tuning

    def _integrate(
        self,
        start: Sequence[Array],
        momenta: Sequence[Array],
        priors: Sequence[Array],
        strides: Sequence[Array],
        steps: int,
    ) -> tuple[list[Array], list[Array]]:
        """Return the loadings and design at the path's end, and the last forces.

        `momenta` are updated in place. The path is in single precision, and sums displacements,
        so it is reversible to about 6 digits of the distance moved, wherever it starts.
        """
        latent = self._model.latent
        origins = [x.astype(np.float32) for x in start]
        pulls = [priors[0] * (self._model.centre - start[0]), -priors[1] * start[1][:, :latent]]
        pulls, priors, strides = (
            [x.astype(np.float32) for x in y] for y in (pulls, priors, strides)
        )
        design, moves = origins[1].copy(), [np.zeros_like(p) for p in momenta]
        # The last drift of a step is merged with the first of the next.
        drifts = [*_DRIFTS[:-1], *(2 * _DRIFTS[0], *_DRIFTS[1:-1]) * (steps - 1)]
        for drift, kick in zip(drifts, _KICKS * steps, strict=True):
            for move, stride, p in zip(moves, strides, momenta, strict=True):
                move += drift * stride * p
            np.add(origins[1][:, :latent], moves[1], out=design[:, :latent])
            by_loadings, by_design = self._likelihood.gradients(origins[0] + moves[0], design)
            forces = [by_loadings, by_design[:, :latent]]
            for force, pull, prior, move, stride, p in zip(
                forces, pulls, priors, moves, strides, momenta, strict=True
            ):
                force += pull - prior * move
                p += kick * stride * force
        ends = [x.copy() for x in start]
        for end, move, stride, p in zip(
            (ends[0], ends[1][:, :latent]), moves, strides, momenta, strict=True
        ):
            end += move + _DRIFTS[0] * stride * p
        return ends, forces

    def _adapted(
        self,
        tuning: Tuning,
        gain: Array,
        forces: list[Array],
        priors: tuple[Array, Array],
        design: Array,
    ) -> Tuning:
        """The mean square of a force is the curvature along it, once the chain has arrived.

        On the way there it is far larger, so it is held to the most that a softmax can have.
        """
        rate, latent = (1 + tuning.age / 10) ** -0.6, self._model.latent
        step = tuning.step * np.exp(rate / 2 * (np.exp(np.minimum(gain, 0)).mean() - _ACCEPTANCE))
        rows, columns = tuning.rows, tuning.columns
        if len(forces[0]):
            own = np.mean(forces[0] ** 2, axis=0) - priors[0].mean(0)
            own[:, :latent] = own[:, :latent].mean(1, keepdims=True)
            weight = 0.01 * len(forces[0]) ** 0.75 + rate / 30
            squares = np.mean(design**2, axis=(0, 2))
            squares[:latent] = squares[:latent].mean()
            most = np.outer(self._likelihood.trials / 4, squares)
            columns = np.clip(columns + weight * (own - columns), 0, most)
            rows = np.maximum(
                rows + weight * (np.mean(forces[1] ** 2) - priors[1].mean() - rows), 0
            )
        return Tuning(float(step), tuning.steps, rows, columns, tuning.age + 1)

    def _shift(self, loadings: Array, u: Array, rng: np.random.Generator) -> None:
        if self._shiftable.any():
            prior = self._model.loading_prior.at(u)
            precision = np.where(self._shiftable, self._by_item @ prior, np.inf)
            pull = self._by_item @ (prior * (self._model.centre - loadings))
            amounts = pull / precision + rng.standard_normal(pull.shape) / np.sqrt(precision)
            loadings += amounts[:, self._likelihood.item_of]
