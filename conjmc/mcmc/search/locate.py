"""Finds where a remainder's posterior lies, and guards the plan there."""

from collections.abc import Mapping, Sequence

import numpy as np

from conjmc import limits
from conjmc.eliminate import guard
from conjmc.eliminate.marginal import Marginal
from conjmc.eliminate.remainder import Marginalised
from conjmc.errors import Refused, quoted
from conjmc.graph.read.multimodality import is_regular
from conjmc.mcmc.search.independent import MOST_MISSED, SEARCHES, SearchResult, scattered, search
from conjmc.mcmc.search.modes import Funnel, Mode, condition
from conjmc.mcmc.search.tails import check_proper
from conjmc.numerics.arrays import Array


def locate(
    part: Marginalised,
    start_values: Sequence[Mapping[str, Array]],
    rng: np.random.Generator,
    thorough: bool,
) -> list[SearchResult]:
    """The modes of each case, which has none if its density is zero wherever tried."""
    regular = not part.dimension or is_regular(part.cases[0].marginal.graph)
    located = []
    for case in part.cases:
        marginal = case.marginal
        try:
            found = (
                search(part, marginal, regular, start_values, rng, thorough)
                if part.dimension
                else _only_point(marginal)
            )
        except Funnel:
            names = [axis.variable.name for axis in marginal.coordinates.axes]
            raise Refused(
                names,
                f"The density of {quoted(names)} is a funnel, with no mode",
                "For the collapsed sampler, write the hierarchy in non-centred form.",
            ) from None
        if found.basins:
            _check(marginal, found.modes[0], once=len(part.cases) > 1)
        located.append(found)
    if not any(found.basins for found in located):
        raise _nowhere(part, rng)
    return located


def at_rival_modes(
    marginal: Marginal, found: SearchResult, rng: np.random.Generator
) -> list[dict[str, Array]]:
    """The part's variables, as the user sees them, at the top of each basin of some weight."""
    tops = [
        own[0].centre for own in found.basins[: max(int(np.sum(found.shares > MOST_MISSED)), 1)]
    ]
    draws, _ = marginal.draw(np.stack(tops), rng)
    return [
        {v.name: draws[v.name][i].transpose(v.axes) for v in marginal.graph.free}
        for i in range(len(tops))
    ]


def _only_point(marginal: Marginal) -> SearchResult:
    [logp] = marginal.log_density(np.empty((1, 0)))
    mode = Mode(np.empty(0), np.empty((0, 0)), logp, frozenset(range(SEARCHES)))
    return SearchResult([[mode]] if logp != -np.inf else [])


def _check(marginal: Marginal, mode: Mode, once: bool) -> None:
    check_proper(marginal, mode)
    if marginal.dimension and condition(mode.root) > limits.MAX_CONDITION:
        raise np.linalg.LinAlgError("a ridge with no end")
    beside = mode.centre + mode.root @ np.random.default_rng(0).standard_normal(len(mode.centre))
    points = np.stack([beside, mode.centre])
    usable = np.isfinite(marginal.log_density(points)) | [False, True]
    guard.check_marginal(marginal, points[usable][:1] if once else points[usable])


def _nowhere(part: Marginalised, rng: np.random.Generator) -> Exception:
    """Why no point with any density was found: impossible data, if one variable's is to blame."""
    marginals = (case.marginal for case in part.cases)
    blamed = set.intersection(
        *(x.impossible(scattered(x, 1, 4096 // len(part.cases) + 256, rng)[0]) for x in marginals)
    )
    if observed := [name for name in blamed if name not in part.remainder]:
        return ValueError(
            f"the data of {quoted(observed)} is impossible at every value of "
            f"{quoted(part.remainder)}"
        )
    return Refused(
        part.remainder,
        f"No value of {quoted(part.remainder)} was found at which the model has any density",
    )
