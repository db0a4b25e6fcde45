"""MCMC on the remainder alone: Metropolis-Hastings with a fitted independent proposal."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from conjmc import limits
from conjmc.eliminate.remainder import Marginalised
from conjmc.errors import numerical_refusal, quoted
from conjmc.mcmc.convergence import Quantity
from conjmc.mcmc.driver import Chains
from conjmc.mcmc.importance import Estimate, log_mean_weight
from conjmc.mcmc.kernels.independence import Independence, Weights
from conjmc.mcmc.proposal import Adapted, PoorFit, Tilted
from conjmc.mcmc.search.multistart import SearchResult
from conjmc.mcmc.stream import Chunk, Request, Stream, by_chain, end_to_end
from conjmc.numerics.arrays import Array
from conjmc.routes.collapsed.adaptation import adapt, is_promising

_EXPENSIVE_WORK = 2e9
_POINT_WORK = 500  # the overhead of a step
_POINTS = ""  # beside the variables' names
_POOR_FIT = "The collapsed sampler does not mix on {}"

_log = logging.getLogger("conjmc")


def start(
    part: Marginalised, found: SearchResult, request: Request, rng: np.random.Generator
) -> Stream:
    """Raises `Refused` if no proposal fits well enough for the chains to mix.

    The chains share a proposal only if the searches agree. Otherwise each keeps to one search's
    modes, so that R-hat shows how they differ.
    """
    searches = [found] if found.settled else found.by_search()[: request.chains]
    counts = map(len, np.array_split(np.arange(request.chains), len(searches)))
    fits = [adapted(part, *pair, rng) for pair in zip(searches, counts, strict=True)]
    if not found.settled:
        _log.warning(
            "Independent searches found different modes of %s, so each chain keeps to its own. "
            "The draws do not give the modes their true weights.",
            quoted(part.remainder),
        )
    return run(part, fits, request, rng)


def run(
    part: Marginalised, fits: Sequence[Adapted], request: Request, rng: np.random.Generator
) -> Stream:
    """A chain from each of the starts of these proposals."""
    marginal = part.cases[0].marginal
    # Cheap steps are taken until the chain has likely moved. With an expensive one, the other
    # variables are drawn at once, so that nothing is factored twice.
    thin = max(fit.steps for fit in fits)
    is_expensive = (
        marginal.work * request.draws * request.chains > _EXPENSIVE_WORK
        and thin <= 5
        and not marginal.conjugate.priors  # a family cannot be drawn at an invalid point
    )
    kernel = Independence(
        marginal.draw if is_expensive else lambda x, _: ({}, marginal.log_density(x))
    )
    groups = [kernel.init(fit.starts, fit.proposal, rng) for fit in fits]
    steps = int(limits.CHUNK_COLLAPSED_WORK // (request.chains * (marginal.work + _POINT_WORK)))
    chains = Chains(kernel, groups, rng, steps, thin=1 if is_expensive else thin)

    def finish(chunk: Chunk) -> Chunk:
        drawn = dict(chunk.draws)
        flat = end_to_end(points := drawn.pop(_POINTS))
        if not part.integrated:
            drawn = by_chain(marginal.coordinates.values(flat), request.chains)
        elif not is_expensive:
            drawn = by_chain(marginal.completed(flat, rng), request.chains)
        return Chunk(drawn, chunk.stats, points)

    def review(series: Array) -> tuple[Array, list[Quantity]]:
        for state, fit in zip(chains.groups, fits, strict=True):
            _check(part, state.weights, fit.efficiency)
        return series, request.names.coordinates(marginal.coordinates)

    chunks = chains.chunks(request.draws, lambda x: {_POINTS: x.points, **x.values}, request.step)
    return Stream(map(finish, chunks), review)


def log_evidence(part: Marginalised, found: SearchResult, rng: np.random.Generator) -> Estimate:
    """By importance sampling from the sampler's proposal, which covers every mode."""
    if not found.settled:
        raise numerical_refusal(part.remainder, "Independent searches found different modes of {}")
    marginal, fitted = part.cases[0].marginal, adapted(part, found, 1, rng).proposal
    proposal = fitted.base if isinstance(fitted, Tilted) else fitted  # a tilt has no constant

    def log_weights(count: int) -> Array:
        points = proposal.draw_points(rng, count)
        return np.asarray(marginal.log_density(points) - proposal.log_density(points))

    return log_mean_weight(log_weights, part.remainder, marginal.work)


def screen(part: Marginalised, rng: np.random.Generator, found: SearchResult) -> None:
    """Raise `Refused` if no proposal will fit the largest basin that is `found` so far."""
    if not is_promising(part.cases[0].marginal, found.basins[0], rng):
        raise numerical_refusal(part.remainder, _POOR_FIT)


def adapted(
    part: Marginalised, found: SearchResult, chains: int, rng: np.random.Generator
) -> Adapted:
    try:
        return adapt(part.cases[0].marginal, found, chains, rng)
    except (PoorFit, np.linalg.LinAlgError):  # the latter, if fitted to too few distinct points
        raise numerical_refusal(part.remainder, _POOR_FIT) from None


def _check(part: Marginalised, weights: Weights, efficiency: float) -> None:
    if weights.undefined > limits.MAX_UNDEFINED_SHARE * weights.count:
        reason = "Rounding hides the density of {} where it may have mass"
        raise numerical_refusal(part.remainder, reason)
    share = math.exp(weights.log_max - weights.log_sum) if weights.log_sum > -np.inf else 1.0
    if share > max(0.01, 20 / (efficiency * weights.count)):
        raise numerical_refusal(part.remainder, _POOR_FIT)
