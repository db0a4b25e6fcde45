"""MCMC on the remainder alone: Metropolis-Hastings with a fitted independent proposal.

Proposals do not depend on the chain's state, so all their densities are computed in batches.
"""

import logging
import math
from collections.abc import Sequence

import numpy as np

from conjmc import limits
from conjmc.eliminate.remainder import Marginalised
from conjmc.errors import Refused, quoted
from conjmc.mcmc.monitor import Quantity
from conjmc.mcmc.search.multistart import SearchResult
from conjmc.mcmc.stream import Chunk, Request, Stream, by_chain, lengths
from conjmc.numerics.arrays import Array
from conjmc.routes.collapsed.adaptation import adapt
from conjmc.routes.collapsed.proposal import PoorFit

_DEAR_WORK = 2e9
_PIECE_WORK, _POINT_WORK = 2e8, 500  # the most that an interrupt loses, and the overhead of a step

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
    try:
        groups = [
            _Chains(part, own, count, request, rng)
            for own, count in zip(searches, counts, strict=True)
        ]
    except (PoorFit, np.linalg.LinAlgError):  # the latter, if fitted to too few distinct points
        raise _poor_fit(part) from None
    if not found.settled:
        _log.warning(
            "Independent searches found different modes of %s, so each chain keeps to its own. "
            "The draws do not give the modes their true weights.",
            quoted(part.remainder),
        )

    def review(series: Array) -> tuple[Array, list[Quantity]]:
        for group in groups:
            group.check()
        return series, request.names.coordinates(part.cases[0].marginal.coordinates)

    steps = request.chains * max(group.thin for group in groups)
    work = steps * (part.cases[0].marginal.work + _POINT_WORK)
    step = int(np.clip(_PIECE_WORK // work, 1, request.step))
    pieces = (
        _side_by_side([group.advance(length) for group in groups])
        for length in lengths(request.draws, step)
    )
    return Stream(pieces, review)


def _side_by_side(pieces: Sequence[Chunk]) -> Chunk:
    if len(pieces) == 1:
        return pieces[0]
    draws = {name: np.concatenate([x.draws[name] for x in pieces]) for name in pieces[0].draws}
    stats = {name: np.concatenate([x.stats[name] for x in pieces]) for name in pieces[0].stats}
    return Chunk(draws, stats, np.concatenate([x.watched for x in pieces if x.watched is not None]))


class _Chains:
    def __init__(
        self,
        part: Marginalised,
        found: SearchResult,
        chains: int,
        request: Request,
        rng: np.random.Generator,
    ) -> None:
        self._part, self._rng = part, rng
        self._marginal = marginal = part.cases[0].marginal
        adapted = adapt(marginal, found, chains, rng)
        self._proposal, self._efficiency = adapted.proposal, adapted.efficiency
        self._points = adapted.starts
        self._log_proposal = self._proposal.log_density(self._points)
        # Cheap steps are taken until the chain has likely moved. After a dear one, the other
        # variables are drawn at once, so that nothing is factored twice.
        self._dear = (
            marginal.work * request.draws * request.chains > _DEAR_WORK
            and adapted.steps <= 5
            and not marginal.conjugate.priors  # a family cannot be drawn at an invalid point
        )
        self.thin = 1 if self._dear else adapted.steps
        self._values, self._logps = self._evaluate(self._points)
        self._tried, self._lost, self._largest, self._log_total = 0, 0, -np.inf, -np.inf

    def advance(self, draws: int) -> Chunk:
        chains, rng = len(self._points), self._rng
        points = self._proposal.draw_points(rng, chains * draws * self.thin)
        log_proposal = self._proposal.log_density(points)
        values, logps = self._evaluate(points)
        points = np.concatenate([self._points, points])
        log_proposal = np.concatenate([self._log_proposal, log_proposal])
        logps = np.concatenate([self._logps, logps])
        log_ratios = np.nan_to_num(logps - log_proposal, nan=-np.inf, neginf=-np.inf)
        self._tally(logps[chains:], log_ratios[chains:])

        states = _run_chains(log_ratios, chains, rng).reshape(chains, draws, self.thin)
        moved = (states == chains + np.arange(states.size).reshape(states.shape)).mean(-1)
        kept, last = states[..., -1], states[:, -1, -1]
        self._points, self._log_proposal = points[last], log_proposal[last]
        self._logps = logps[last]
        if self._dear:
            drawn = {k: np.concatenate([x, values.pop(k)])[kept] for k, x in self._values.items()}
            self._values = {name: x[:, -1].copy() for name, x in drawn.items()}
        elif self._part.integrated:
            drawn = by_chain(self._marginal.draw(points[kept.ravel()], rng)[0], chains)
        else:
            drawn = by_chain(self._marginal.coordinates.values(points[kept.ravel()]), chains)
        return Chunk(drawn, {"lp": logps[kept], "acceptance_rate": moved}, points[kept])

    def check(self) -> None:
        remainder = self._part.remainder
        if self._lost > limits.MAX_UNDEFINED_SHARE * self._tried:
            raise Refused(
                remainder,
                f"Rounding hides the density of {quoted(remainder)} where it may have mass",
            )
        share = math.exp(self._largest - self._log_total) if self._log_total > -np.inf else 1.0
        if share > max(0.01, 20 / (self._efficiency * self._tried)):
            raise _poor_fit(self._part)

    def _evaluate(self, points: Array) -> tuple[dict[str, Array], Array]:
        if self._dear:
            return self._marginal.draw(points, self._rng)
        return {}, self._marginal.log_density(points)

    def _tally(self, logps: Array, log_ratios: Array) -> None:
        self._tried += len(logps)
        self._lost += int(np.isnan(logps).sum())
        self._log_total = float(np.logaddexp.reduce(log_ratios, initial=self._log_total))
        self._largest = max(self._largest, log_ratios.max())


def _run_chains(log_ratios: Array, chains: int, rng: np.random.Generator) -> Array:
    """The state after each proposal. The first `chains` entries are the starts."""
    ratios = log_ratios.tolist()
    states = []
    for state, proposals in enumerate(np.arange(chains, len(ratios)).reshape(chains, -1)):
        for proposal, slack in zip(
            proposals.tolist(), rng.standard_exponential(len(proposals)).tolist(), strict=True
        ):
            if ratios[proposal] + slack > ratios[state]:
                state = proposal
            states.append(state)
    return np.array(states)


def _poor_fit(part: Marginalised) -> Refused:
    return Refused(
        part.remainder, f"The collapsed sampler does not mix on {quoted(part.remainder)}"
    )
