"""The modes of a remainder's posterior, with the checks of propriety and of the guard there."""

from collections.abc import Mapping, Sequence

import numpy as np

from conjmc import limits
from conjmc.eliminate import guard
from conjmc.eliminate.marginal import Marginal
from conjmc.eliminate.remainder import Marginalised
from conjmc.errors import numerical_refusal, quoted
from conjmc.graph.read.multimodality import is_regular
from conjmc.mcmc.search.modes import Funnel, Mode, condition
from conjmc.mcmc.search.multistart import SEARCHES, Screen, SearchResult, scattered, search
from conjmc.mcmc.search.tails import check_proper
from conjmc.numerics.arrays import Array


def locate(
    marginalised: Marginalised,
    start_values: Sequence[Mapping[str, Array]],
    rng: np.random.Generator,
    thorough: bool,
    screen: Screen | None = None,
) -> list[SearchResult]:
    """The modes of each case. One whose density is zero wherever tried has none."""
    regular = not marginalised.dimension or is_regular(marginalised.cases[0].marginal.graph)
    results = []
    for case in marginalised.cases:
        marginal = case.marginal
        try:
            result = (
                search(marginalised, marginal, regular, start_values, rng, thorough, screen)
                if marginalised.dimension
                else _only_point(marginal)
            )
        except Funnel:
            raise numerical_refusal(
                [axis.variable.name for axis in marginal.coordinates.axes],
                "The density of {} is a funnel, with no mode",
                "For the collapsed sampler, write the hierarchy in non-centred form.",
            ) from None
        if result.basins:
            _check(marginal, result.modes[0], once=len(marginalised.cases) > 1)
        results.append(result)
    if not any(result.basins for result in results):
        raise _no_density_error(marginalised, rng)
    return results


def at_rival_modes(
    marginal: Marginal, result: SearchResult, rng: np.random.Generator
) -> list[dict[str, Array]]:
    """The free variables, in the model's axes, at the top of each basin of some weight."""
    count = max(int(np.sum(result.shares > limits.MAX_MISSED_MASS)), 1)
    tops = [basin[0].centre for basin in result.basins[:count]]
    draws = marginal.completed(np.stack(tops), rng)
    return [
        {v.name: v.to_user_axes(draws[v.name][i]) for v in marginal.graph.free}
        for i in range(count)
    ]


def _only_point(marginal: Marginal) -> SearchResult:
    [logp] = marginal.log_density(np.empty((1, 0)))
    mode = Mode(np.empty(0), np.empty((0, 0)), logp, frozenset(range(SEARCHES)))
    return SearchResult([[mode]] if logp != -np.inf else [])


def _check(marginal: Marginal, mode: Mode, once: bool) -> None:
    if not marginal.dimension and once:
        guard.check_marginal(marginal, mode.centre[None])
        return
    check_proper(marginal, mode)
    if marginal.dimension and condition(mode.root) > limits.MAX_CONDITION:
        raise np.linalg.LinAlgError("a ridge with no end")
    beside = mode.centre + mode.root @ np.random.default_rng(0).standard_normal(len(mode.centre))
    points = np.stack([beside, mode.centre])
    usable = np.isfinite(marginal.log_density(points)) | [False, True]
    guard.check_marginal(marginal, points[usable][:1] if once else points[usable])


def _no_density_error(marginalised: Marginalised, rng: np.random.Generator) -> Exception:
    """Why no point with any density was found: impossible data, if one variable's is to blame."""
    remainder, marginals = marginalised.remainder, [case.marginal for case in marginalised.cases]
    count = 4096 // len(marginals) + 256
    blamed = set.intersection(*(x.impossible(scattered(x, 1, count, rng)[0]) for x in marginals))
    if observed := [name for name in blamed if name not in remainder]:
        return ValueError(
            f"the data of {quoted(observed)} is impossible at every value of {quoted(remainder)}"
        )
    reason = "No value of {} was found at which the model has any density"
    return numerical_refusal(remainder, reason)
