"""One sweep for a linear model with Student-t noise, through its Gamma weights.

A sweep updates the hierarchy's scales given the weights, with the coefficients integrated out, and
draws the coefficients. With the weights integrated out, it then updates the noise's scale and
degrees of freedom, and lets group effects jump. Last it draws the weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy

from conjmc.mcmc.kernels.base import ChainState, Info, Kernel
from conjmc.mcmc.kernels.tries import Walk
from conjmc.numerics.arrays import Array
from conjmc.routes.student_t.jumps import Jump
from conjmc.routes.student_t.mixture import ScaleMixture

RESIDUALS = ""  # beside the variables' names
_SCALE_TRIES, _NOISE_TRIES = 4, 5


@dataclass(frozen=True)
class StudentTState(ChainState):
    """The unconstrained scales and noise parameters, and the proposal for each.

    `sds` (chains, observations) are the standard deviations that the weights give. `draws` has
    the variables and the `RESIDUALS` of the last sweep, which the next does not depend on.
    """

    scales: Array
    noise: Array
    sds: Array
    scale_walk: Walk
    noise_walk: Walk
    draws: dict[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class StudentTSweep(Kernel[StudentTState]):
    """The kernel. Its info has each jumping variable's expected jumps to another mode."""

    part: ScaleMixture
    jumps: Sequence[Jump] = ()

    def step(self, state: StudentTState, rng: np.random.Generator) -> tuple[StudentTState, Info]:
        part, tries = self.part, state.scale_walk.tries(state.scales, _SCALE_TRIES, rng)
        points = np.hstack([tries.points, tries.for_each(state.sds)])
        found = part.given.cases[0].marginal.at(points)
        scales, chosen = tries.choose(found.log_density, rng)
        drawn = found.values | found.closed_form.draw(rng, len(tries.points))
        draws = {v.name: drawn[v.name][chosen] for v in part.given.graph.free if v.node}
        residuals = part.residuals(draws)

        tries = state.noise_walk.tries(state.noise, _NOISE_TRIES, rng)
        prior = part.noise.at(tries.points)
        nu, sigma = part.noise_parameters(prior.values, len(tries.points))
        fit = log_likelihood(nu, sigma, tries.for_each(residuals**2))
        noise, chosen = tries.choose(prior.log_density + fit, rng)
        nu, sigma, far = nu[chosen], sigma[chosen], {}
        for jump in self.jumps:
            draws[jump.name], residuals, far[jump.name] = jump(draws, residuals, nu, sigma, rng)
        draws |= {name: x[chosen] for name, x in prior.values.items()} | {RESIDUALS: residuals}
        weights = 2 * rng.standard_gamma((nu + 1) / 2, residuals.shape)
        sds = np.sqrt((nu * sigma**2 + residuals**2) / weights)
        return StudentTState(scales, noise, sds, state.scale_walk, state.noise_walk, draws), far


def log_likelihood(nu: Array, sigma: Array, squares: Array) -> Array:
    constants = -scipy.special.betaln(nu / 2, 0.5) - np.log(nu) / 2 - np.log(sigma)
    logps = constants - (nu + 1) / 2 * np.log1p(squares / (nu * sigma**2))
    return np.asarray(logps.sum(axis=1))


def given_squares(part: ScaleMixture, squares: Array, points: Array) -> Array:
    """The log density of the noise's coordinates, given the squared residuals."""
    prior = part.noise.at(points)
    nu, sigma = part.noise_parameters(prior.values, len(points))
    return np.asarray(prior.log_density + log_likelihood(nu, sigma, squares))


def typical_sds(part: ScaleMixture, squares: Array, points: Array) -> Array:
    """Those of the mean weights, at these coordinates of the noise."""
    nu, sigma = part.noise_parameters(part.noise.at(points).values, len(points))
    return np.asarray(np.sqrt((nu * sigma**2 + squares) / (nu + 1)))
