"""Hamiltonian Monte Carlo with a fixed number of steps of a three-stage integrator."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from conjmc.mcmc.kernels.base import ChainState, Info, Kernel
from conjmc.numerics.arrays import Array

TARGET_ACCEPT = 0.8
MAX_ENERGY_ERROR = 1000  # beyond it a trajectory has diverged, as in Stan and PyMC
# Of dual averaging. With Stan's gamma of 0.05 the step size still swings widely after a short
# warm-up, and its average is then a quarter smaller than it need be.
_GAMMA, _T0, _KAPPA = 0.25, 10, 0.75
_JITTER = 0.6, 1.1  # of the step size, so that no trajectory is a whole period every time
# A step of three stages, whose error in the energy is far below that of three leapfrog steps
# (Blanes, Casas and Sanz-Serna, SIAM J. Sci. Comput. 36, 2014). In thousands of dimensions, it is
# that error, and not stability, that limits the step size.
_A, _B = 0.11888010966548, 0.29619504261126
_DRIFTS, _KICKS = (2 * _A, 0.5 - _A, 0.5 - _A), (_B, 1 - 2 * _B, _B)


@dataclass(frozen=True)
class StepSize:
    """Dual averaging (Hoffman and Gelman, JMLR 15, 2014, section 3.2), shrunk towards `initial`.

    The warm-up takes steps of the `current` size, and the draws of the `average`.
    """

    initial: float
    target_accept: float = TARGET_ACCEPT
    count: int = 0
    shortfall: float = 0  # of the acceptance rates, summed
    log_average: float = 0  # relative to `initial`

    @property
    def current(self) -> float:
        return self.initial * math.exp(self._log_current)

    @property
    def average(self) -> float:
        return self.initial * math.exp(self.log_average)

    @property
    def _log_current(self) -> float:
        return -math.sqrt(self.count) * self.shortfall / (_GAMMA * (self.count + _T0))

    def updated(self, acceptance_rate: float) -> "StepSize":
        shortfall = self.shortfall + self.target_accept - acceptance_rate
        new = replace(self, count=self.count + 1, shortfall=shortfall)
        change = new.count**-_KAPPA * (new._log_current - self.log_average)
        return replace(new, log_average=self.log_average + change)


@dataclass(frozen=True)
class HMCState(ChainState):
    position: Array
    logp: Array
    step_size: StepSize


@dataclass(frozen=True)
class HMC(Kernel[HMCState]):
    """HMC on the density `logp`, with `steps` steps of the integrator in each trajectory.

    The masses are 1, so the caller gives it coordinates of about unit variance.
    A trajectory is integrated in `dtype`. It sums displacements, so even in single precision it is
    reversible to about 6 digits of the distance moved. Energies are always in double precision.
    """

    logp: Callable[[Array], Array]
    gradient: Callable[[Array], Array]
    steps: int
    dtype: type[np.float32 | np.float64] = np.float64

    def step(self, state: HMCState, rng: np.random.Generator) -> tuple[HMCState, Info]:
        return self._transition(state, state.step_size.average, rng)

    def tuning_step(self, state: HMCState, rng: np.random.Generator) -> tuple[HMCState, Info]:
        state, info = self._transition(state, state.step_size.current, rng)
        step_size = state.step_size.updated(float(info["acceptance_rate"].mean()))
        return replace(state, step_size=step_size), info

    def _transition(
        self, state: HMCState, step_size: float, rng: np.random.Generator
    ) -> tuple[HMCState, Info]:
        start = state.position
        momenta = rng.standard_normal(start.shape, self.dtype)
        before = _kinetic_energy(momenta) - state.logp
        end = self._integrate(start, momenta, step_size * rng.uniform(*_JITTER))
        logp = self.logp(end)
        error = np.fmin(_kinetic_energy(momenta) - logp - before, np.inf)  # NaN counts as infinite
        rejected = error >= rng.standard_exponential(len(error))
        end[rejected] = start[rejected]
        return HMCState(end, np.where(rejected, state.logp, logp), state.step_size), {
            "diverging": error > MAX_ENERGY_ERROR,
            "acceptance_rate": np.exp(-np.maximum(error, 0)),
            "step_size": np.full(len(error), step_size),
        }

    def _integrate(self, start: Array, momenta: Array, step_size: float) -> Array:
        """Return the trajectory's end. `momenta` are updated in place."""
        origin, move = start.astype(self.dtype), np.zeros_like(momenta)
        # The last drift of a step is merged with the first of the next.
        drifts = (_A, *(_DRIFTS * self.steps)[1:])
        for drift, kick in zip(drifts, _KICKS * self.steps, strict=True):
            move += drift * step_size * momenta
            momenta += kick * step_size * self.gradient(origin + move)
        return start + (move + _A * step_size * momenta)


def _kinetic_energy(momenta: Array) -> Array:
    return np.asarray(np.square(momenta, dtype=float).reshape(len(momenta), -1).sum(1) / 2)
