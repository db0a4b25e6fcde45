"""Hamiltonian Monte Carlo on many independent blocks at once, each accepted or rejected alone.

The step size then does not shrink with the number of blocks. Momenta persist from one short
trajectory to the next (Horowitz, Physics Letters B 268, 1991), so that blocks which are updated in
turn still travel together, and do not random walk. A rejection reverses a block's momentum, so
rejections are made to come in runs (Neal, arXiv:2001.11950).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conjmc.mcmc.kernels.base import Info
from conjmc.mcmc.kernels.hmc import MAX_ENERGY_ERROR
from conjmc.numerics.arrays import Array, Shape

type Momenta = dict[str, Array]  # each block's `momentum`, `step_size` and slice `level`

_LEVEL_DRIFT = 0.05
_MAX_SHORTENING = 0.8  # of a step, at random: some short ones let a block leave a narrow place
_MAX_STEP_SIZE = 100.0


def fresh_momenta(
    shape: Shape, blocks: int, rng: np.random.Generator, step_size: float = 0.7
) -> Momenta:
    return {
        "momentum": rng.standard_normal(shape, np.float32),
        "level": rng.uniform(-1, 1, (shape[0], blocks)),
        "step_size": np.full((shape[0], blocks), step_size),
    }


@dataclass(frozen=True)
class BlockwiseHMC:
    """It works on displacements from the present point, in coordinates of about unit variance.

    Attributes
    ----------
    density
        From a displacement, or None for none: each block's log density, if the second argument
        asks for it, and the gradient.
    total, spread
        Sum the coordinates of each block, and give each coordinate its block's value.
    persistence
        The share of its last momentum that a block keeps.
    """

    density: Callable[[Array | None, bool], tuple[Array, Array]]
    total: Callable[[Array], Array]
    spread: Callable[[Array], Array]
    steps: int
    persistence: float = 0

    def step(self, state: Momenta, rng: np.random.Generator) -> tuple[Array, Momenta, Info]:
        """The displacement, which is 0 in blocks that stay; the new state; each block's statistics.

        The longest steps are meant to be too long in places, so only a short one is `diverging`.
        """
        logp, gradient = self.density(None, True)
        dtype, blocks = gradient.dtype, logp.shape
        before = self.persistence * state["momentum"].astype(dtype, copy=False)
        before += (1 - self.persistence**2) ** 0.5 * rng.standard_normal(before.shape, dtype)
        shortening = rng.random(blocks, dtype)
        shortening *= _MAX_SHORTENING * shortening * shortening
        size = self.spread(state["step_size"].astype(dtype) * (1 - shortening))
        momentum = before + size / 2 * gradient
        move = size * momentum
        for _ in range(self.steps - 1):
            momentum += size * self.density(move, False)[1]
            move += size * momentum
        end, gradient = self.density(move, True)
        momentum += size / 2 * gradient
        kinetic = self.total((momentum - before) * (momentum + before)) / 2
        error = np.fmin(kinetic - (end - np.fmax(logp, -np.inf)), np.inf)  # NaN counts as infinite

        level, ratio = state["level"] + _LEVEL_DRIFT, np.exp(-error)
        level -= 2 * (level > 1)
        is_taken = np.abs(level) < ratio
        taken = self.spread(is_taken)
        new = {
            "momentum": np.where(taken, momentum, -before),
            "level": level / np.where(is_taken, ratio, 1),
        }
        return (
            np.where(taken, move, 0),
            state | new,
            {
                "acceptance_rate": np.minimum(ratio, 1),
                "diverging": (error > MAX_ENERGY_ERROR)
                & (shortening > _MAX_SHORTENING / 2)
                & (end != -np.inf),
            },
        )


def adapted(state: Momenta, info: Info, target_accept: float, gain: float) -> Momenta:
    """With each block's step size moved towards that acceptance rate (Robbins and Monro)."""
    miss = info["acceptance_rate"] - target_accept
    return state | {
        "step_size": np.minimum(state["step_size"] * np.exp(gain * miss), _MAX_STEP_SIZE)
    }
