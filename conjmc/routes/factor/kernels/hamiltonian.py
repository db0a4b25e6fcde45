"""One sweep for a categorical factor model, whose conditionals have no closed form.

Scores and loadings are too correlated to be updated in turn, so HMC moves them together. The
expansion moves then cover the directions that the likelihood cannot see.
"""

from dataclasses import dataclass, replace

import numpy as np

from conjmc.likelihoods.softmax import Softmax
from conjmc.mcmc.kernels.base import Info
from conjmc.mcmc.kernels.hmc import HMC, HMCState, Position, StepSize
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.expansion import Expansion
from conjmc.routes.factor.kernels.mass import log_mass
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.precisions import PrecisionPrior
from conjmc.routes.factor.kernels.reflection import Reflection
from conjmc.routes.factor.kernels.sweep import FactorState, FactorSweep

_PATH_LENGTH = 5.0  # a typical score swings to and fro in 2 pi
_MIN_STEPS, _MAX_STEPS = 3, 16
_SWEEPS_PER_EFFECTIVE_DRAW, _MAX_THIN = 1.7, 5
_TABLE_PASSES = 20  # in a typical sweep
_BIAS_PER_ROW = 0.02  # of a log mass, from taking the scores as Gaussian
# The scores give way to the loadings, so these range further than their own curvature says.
_LOADING_MASS = 0.1


@dataclass(frozen=True)
class Tuning:
    """HMC's step size and number of steps, and the likelihood's curvatures that set its masses.

    `rows` (1,) is the same for every row, since one that lies on a plateau can still run into the
    walls that the others feel. It and `columns` (columns, M) are the same for every component, so
    that they suit any rotation. They have been adapted `age` times.
    """

    step_size: StepSize
    steps: int
    rows: Array
    columns: Array
    age: int = 0


@dataclass(frozen=True)
class HamiltonianState(FactorState):
    log_likelihood: Array
    tuning: Tuning


class HamiltonianSweep(FactorSweep[HamiltonianState]):
    def __init__(self, model: FactorModel, prior: PrecisionPrior, likelihood: Softmax) -> None:
        self._model, self._prior, self._likelihood = model, prior, likelihood
        self._expand = Expansion(model, likelihood.rows)
        self._reflect = Reflection(
            model, lambda design, loadings, _: likelihood.log_likelihood(loadings, design.mT)
        )
        self._by_item = np.eye(likelihood.count)[likelihood.item_of].T
        # Adding the same to every level's logit changes nothing, if all of them can take it.
        self._shiftable = (self._by_item @ ~model.free == 0) & likelihood.shifts[:, None]
        self.work = _TABLE_PASSES * model.table.values.size
        self.bias = _BIAS_PER_ROW * model.table.rows

    def start(
        self, loadings: Array, tau: Array, scores: Array, target_accept: float
    ) -> HamiltonianState:
        """Trajectories are short until the state is `retuned`, which suits the search."""
        columns = np.full(self._model.free.shape, self._likelihood.rows / 4)
        tuning = Tuning(StepSize(0.3, target_accept), _MIN_STEPS, np.ones(1), columns)
        log_likelihood = self.log_likelihood(loadings, scores)
        return HamiltonianState(loadings, tau, scores, log_likelihood, tuning)

    def log_mass(self, state: HamiltonianState) -> Array:
        """The scores' volume is that of a Gaussian with the curvature where they are."""
        model, point = self._model, (state.loadings, state.tau, state.scores)
        by_row, by_column = self._likelihood.curvatures(
            state.loadings, self._design(state.scores.mT), model.latent
        )
        by_row += model.score_prior.at(state.tau)[:, None, None] * np.eye(model.latent)
        log_volume = -np.linalg.slogdet(by_row).logabsdet.sum(1) / 2
        return log_mass(model, self._prior, point, state.log_likelihood + log_volume, by_column)

    def log_likelihood(self, loadings: Array, scores: Array) -> Array:
        return self._likelihood.log_likelihood(loadings, self._design(scores.mT))

    def thin(self, time: float) -> int:
        """What mixes slowly is the size of a steep column's loadings. It changes only as fast as
        the scores get new momenta, so more trajectories help where a longer one would not."""
        return int(np.clip(round(time / _SWEEPS_PER_EFFECTIVE_DRAW), 1, _MAX_THIN))

    def retuned(self, state: HamiltonianState, thin: int = 1) -> HamiltonianState:
        """With trajectories of full length. Dual averaging restarts, as after Stan's windows."""
        old = state.tuning.step_size
        steps = int(np.clip(round(_PATH_LENGTH / old.average), _MIN_STEPS, _MAX_STEPS))
        step_size = StepSize(old.average, old.target_accept)
        return replace(state, tuning=replace(state.tuning, step_size=step_size, steps=steps))

    def step(
        self, state: HamiltonianState, rng: np.random.Generator, tune: bool = False
    ) -> tuple[HamiltonianState, Info]:
        model, tau = self._model, state.tau
        loadings, design, log_likelihood, tuning, info = self._hmc_step(state, rng, tune)
        self._expand(design.mT, loadings, tau, rng)
        self._shift(loadings, tau, rng)
        self._reflect(design.mT, loadings, tau, rng)
        if model.pinned.any():
            log_likelihood = self._likelihood.log_likelihood(loadings, design)
        scores = design[:, : model.latent].mT
        if model.unknowns > 1:
            tau = self._prior.update(tau, model.n_terms, model.squares(scores, loadings), rng)
        return HamiltonianState(loadings, tau, scores, log_likelihood, tuning), info

    def tuning_step(
        self, state: HamiltonianState, rng: np.random.Generator
    ) -> tuple[HamiltonianState, Info]:
        return self.step(state, rng, tune=True)

    def _design(self, scores: Array) -> Array:
        """The scores (chains, K, n) over the known ones."""
        (chains, latent, rows), model = scores.shape, self._model
        design = np.empty((chains, model.free.shape[1], rows), scores.dtype)
        design[:, :latent], design[:, latent:] = scores, model.table.fixed.T
        return design

    def _hmc_step(
        self, state: HamiltonianState, rng: np.random.Generator, tune: bool
    ) -> tuple[Array, Array, Array, Tuning, Info]:
        """HMC given the precisions, on the scores and on the loadings less their prior means."""
        model, tuning, likelihood = self._model, state.tuning, self._likelihood
        priors = model.loading_prior.at(state.tau), model.score_prior.at(state.tau)[..., None]
        centre, of_loadings, of_scores = (x.astype(np.float32) for x in (model.centre, *priors))
        buffer = self._design(state.scores.mT.astype(np.float32))
        last: Position = {}  # the last gradient of the trajectory

        def log_prior(x: Position) -> Array:
            squares = priors[0] * x["loadings"] ** 2, priors[1] * x["scores"] ** 2
            return np.asarray(-(squares[0].sum((1, 2)) + squares[1].sum((1, 2))) / 2)

        def logp(x: Position) -> Array:
            return log_prior(x) + self.log_likelihood(model.centre + x["loadings"], x["scores"].mT)

        def gradient(x: Position) -> Position:
            buffer[:, : model.latent] = x["scores"]
            by = likelihood.gradients(centre + x["loadings"], buffer)
            last["loadings"] = by[0] - of_loadings * x["loadings"]
            last["scores"] = by[1][:, : model.latent] - of_scores * x["scores"]
            return last

        masses = _LOADING_MASS * tuning.columns + priors[0] + ~model.free, tuning.rows + priors[1]
        scales = {"loadings": model.free / np.sqrt(masses[0]), "scores": 1 / np.sqrt(masses[1])}
        hmc = HMC(logp, gradient, scales, tuning.steps, np.float32)
        position = {"loadings": state.loadings - model.centre, "scores": state.scores.mT.copy()}
        start = HMCState(position, state.log_likelihood + log_prior(position), tuning.step_size)
        end, info = (hmc.tuning_step if tune else hmc.step)(start, rng)
        loadings = model.centre + end.position["loadings"]
        design = self._design(end.position["scores"])
        if tune:
            tuning, moved = replace(tuning, step_size=end.step_size), end.logp != start.logp
            if moved.any():
                forces = last["loadings"][moved], last["scores"][moved]
                tuning = self._with_curvatures(tuning, forces, priors, design)
        return loadings, design, end.logp - log_prior(end.position), tuning, info

    def _with_curvatures(
        self,
        tuning: Tuning,
        forces: tuple[Array, Array],
        priors: tuple[Array, Array],
        design: Array,
    ) -> Tuning:
        """The mean square of a gradient is the curvature along it, once the chain has converged.

        Before that it is far larger, so it is held to the most that a softmax can have.
        """
        latent = self._model.latent
        weight = 0.01 * len(forces[0]) ** 0.75 + (1 + tuning.age / 10) ** -0.6 / 30
        columns = np.mean(forces[0] ** 2, axis=0) - priors[0].mean(0)
        columns[:, :latent] = columns[:, :latent].mean(1, keepdims=True)
        squares = np.mean(design**2, axis=(0, 2))
        squares[:latent] = squares[:latent].mean()
        most = np.outer(self._likelihood.trials / 4, squares)
        columns = np.clip(tuning.columns + weight * (columns - tuning.columns), 0, most)
        rows = tuning.rows + weight * (np.mean(forces[1] ** 2) - priors[1].mean() - tuning.rows)
        return replace(tuning, rows=np.maximum(rows, 0), columns=columns, age=tuning.age + 1)

    def _shift(self, loadings: Array, tau: Array, rng: np.random.Generator) -> None:
        if self._shiftable.any():
            prior = self._model.loading_prior.at(tau)
            precision = np.where(self._shiftable, self._by_item @ prior, np.inf)
            pull = self._by_item @ (prior * (self._model.centre - loadings))
            amounts = pull / precision + rng.standard_normal(pull.shape) / np.sqrt(precision)
            loadings += amounts[:, self._likelihood.item_of]
