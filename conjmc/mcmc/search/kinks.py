"""Weighs the mode in which sharply peaked priors hold, and the noise takes up the data.

Laplace's method puts its mass far too low: the peaks are kinks, and under a free scale they lie in
the neck of a funnel, which may have no mode at all.
"""

import functools
from collections.abc import Set

import numpy as np
import scipy

from conjmc.eliminate.marginal import Marginal
from conjmc.graph.read.multimodality import kinked
from conjmc.mcmc.proposal import Proposal
from conjmc.mcmc.search import valleys
from conjmc.mcmc.search.modes import Mode, held_modes
from conjmc.numerics.arrays import Array

_PRIOR_DRAWS, _PROPOSALS = 400, 100  # the latter for each coordinate
_DOUBT = 2.0  # in log mass, for each coordinate that may be at a kink


def doubt(marginal: Marginal) -> float:
    """How far Laplace's method may put a mode's log mass too low."""
    return _DOUBT * int(coordinates_of(marginal, kinked(marginal.graph)).sum())


def at_priors(marginal: Marginal, top: Mode, rng: np.random.Generator) -> list[Mode]:
    """Gaussians beyond a valley from `top`, where all the kinked priors hold, or one alone.

    Each has the mass that importance sampling finds there, and the `logp` to match.
    """
    names = kinked(marginal.graph)
    choices = [names, *({name} for name in sorted(names) if len(names) > 1)]
    modes = (_held(marginal, top, choice, rng) for choice in choices)
    return [mode for mode in modes if mode]


def overrules(marginal: Marginal, mode: Mode, rng: np.random.Generator) -> bool:
    """Whether the mode is well off the kinked priors' peaks, with a valley in between."""
    is_kinked = coordinates_of(marginal, kinked(marginal.graph))
    rivals = at_priors(marginal, mode, rng)
    gaps = (np.abs(mode.centre - rival.centre) / rival.conditional_sds for rival in rivals)
    return any(gap[is_kinked].max() > 1 for gap in gaps)


def _held(marginal: Marginal, top: Mode, names: Set[str], rng: np.random.Generator) -> Mode | None:
    if not coordinates_of(marginal, names).any():
        return None
    graph, ancestors = marginal.graph, set[str]()
    for variable in reversed(list(graph.variables.values())):
        if variable.name in names | ancestors:
            ancestors |= variable.parents
    # A noise that also scales the priors must still adapt.
    ancestors = ancestors.difference(*(variable.parents for variable in graph.observed))
    is_held = coordinates_of(marginal, names | ancestors)
    prior = marginal.coordinates.scatter(rng, _PRIOR_DRAWS)
    lower, middle, upper = np.quantile(prior, [0.12, 0.5, 0.88], axis=0)
    sds = np.where(is_held, (upper - lower) / 2, top.conditional_sds)
    centre = np.where(is_held, middle, top.centre)
    log_density = functools.partial(marginal.log_density, rough=True)
    if not (fits := held_modes(log_density, centre, sds, is_held)):
        return None
    fit = fits[0]
    ends, logps = np.array([[fit.centre], [top.centre]]), np.array([[fit.logp], [top.logp]])
    if not valleys.depths(marginal.log_density, ends, logps)[0] > valleys.DEPTH:
        return None
    points, log_proposal = Proposal.at_modes([fit]).draw(rng, _PROPOSALS * marginal.dimension)
    log_ratios = marginal.log_density(points) - log_proposal
    is_own = np.isfinite(log_ratios) & (fit.distance(points) < top.distance(points))
    if not is_own.any():
        return None
    log_mass = scipy.special.logsumexp(log_ratios[is_own]) - np.log(len(points))
    return Mode(fit.centre, fit.root, fit.logp + log_mass - fit.log_mass, top.searches)


def coordinates_of(marginal: Marginal, names: Set[str]) -> Array:
    mask = np.zeros(marginal.dimension, dtype=bool)
    for axis in marginal.coordinates.axes:
        mask[axis.span] = axis.variable.name in names
    return mask
