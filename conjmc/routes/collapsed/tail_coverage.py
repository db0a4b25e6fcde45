"""Adaptive multiple importance sampling, which extends a proposal to the tails that it misses.

A chain of independent proposals cannot show such mass, as along a curved ridge: it mixes well on
all the rest. So Metropolis moves take particles to where the posterior most exceeds the proposal,
and a new member of the mixture is fitted to them. Where they lie far out, another follows the
ridge to its end.
"""

import itertools
import math

import numpy as np
import scipy

from conjmc import limits
from conjmc.mcmc.proposal import Adapted, Blend, PoorFit, Proposal
from conjmc.mcmc.search.modes import LogDensity, Mode, log_mass_of, stacked
from conjmc.mcmc.search.tempering import computable, metropolis_moves, resampled
from conjmc.numerics.arrays import Array
from conjmc.routes.collapsed.ridges import along_ridge

_ROUNDS, _MOVES = 10, 8
_SELDOM = 10.0  # an importance ratio: the posterior's density over the proposal's
_LITTLE, _HOPELESS = 0.002, 0.25  # of the mass
_HARDLY_EVER, _VERY_LITTLE = 40.0, 1e-4  # a far tail can still sway a mean
_DETAIL = 4.0  # times the usual number of components, to follow a thin tail
_PULL = 2  # the power of that ratio by which the particles are drawn on
_MOST_PULL = 300.0  # beyond this ratio, a tail with no mass would draw all the particles
_SHARES = np.array([0.1, 0.2, 0.35, 0.5, 0.7])  # that a new member may get
_MOST_STEPS = 64
_RIDGE_WORK = 4000  # ridges times the dimension squared, beyond which NUTS is the quicker
_FAR, _TRACE = 5.0, 1e-5  # standard deviations, and the hidden mass beyond that hints at a ridge


def cover_tails(
    log_density: LogDensity,
    mode: Mode,
    proposal: Blend,
    points: Array,
    logps: Array,
    chains: int,
    rng: np.random.Generator,
) -> Adapted:
    """Extend the proposal, which `points` are from. Raises `PoorFit` if that does not suffice."""
    count, dimension = points.shape
    pool = _Pool(log_density, proposal, points, logps)
    pool.add(proposal.widened(1 + 2.5 / np.sqrt(dimension)), count // 2, rng)
    hidden, covered = list[float](), list[bool]()
    ridges, hints = _Ridges(pool, mode), np.zeros(2 * dimension, dtype=bool)
    for _ in range(_ROUNDS):
        tail = Blend.of(_fitted_to_excess(pool, proposal, count // 4, rng))
        pool.add(tail, count, rng)
        # A member overfits its own points, so the figures are of the proposal without it.
        weights, ratios = pool.weights, pool.ratios(proposal)
        hidden.append(weights[ratios > _SELDOM].sum())
        hints |= (weights * (ratios > _SELDOM)) @ _is_far(mode, pool.points) > _TRACE
        proposal = _improved(pool, proposal, tail)
        far = float(weights[ratios > _HARDLY_EVER].sum())
        covered.append(hidden[-1] < _LITTLE and far < _VERY_LITTLE)
        if len(hidden) > 3 and min(hidden) > 4 * limits.MAX_UNCOVERED_MASS:
            break
        if hidden[-1] > limits.MAX_UNCOVERED_MASS:  # more than a tail is amiss
            emphasis = weights * np.sqrt(np.clip(ratios, 1, 100))
            whole = Blend.of(Proposal.fitted(pool.points, emphasis / emphasis.sum(), rng))
            pool.add(whole, count, rng)
            proposal = _improved(pool, proposal, whole)
        # Ridges are slow to follow, so they wait while the model is likely to be handed over.
        is_hopeful = hidden[-1] < _HOPELESS
        if is_hopeful and (member := ridges.lacking_from(proposal, hints)):
            pool.add(member, count // 2, rng)
            proposal = _improved(pool, proposal, member)
        # Once a tail has shown, one round that finds no more of it may be chance.
        if all(covered[-2:]):
            break
    # The importance ratio is below this, but for a little of the mass.
    worst = np.quantile(ratios, 1 - _LITTLE, weights=weights, method="inverted_cdf")
    efficiency = 1 / max(float(weights @ ratios), 1.0)
    left = hidden[-1] if hidden[-1] < _LITTLE else np.mean(hidden[-2:])  # one estimate is rough
    steps = math.ceil(max(1.5 / efficiency, worst / 2))
    # While the rounds still find much, there is more that they have not found.
    if (
        efficiency < limits.MIN_PROPOSAL_EFFICIENCY
        or left > limits.MAX_UNCOVERED_MASS
        or steps > 3 * _MOST_STEPS
    ):
        raise PoorFit
    starts = rng.choice(pool.points, chains, p=pool.weights)
    return Adapted(proposal, efficiency, min(steps, _MOST_STEPS), starts)


def _is_far(mode: Mode, points: Array) -> Array:
    """(point, direction), up each coordinate and then down each."""
    scores = (points - mode.centre) / np.linalg.norm(mode.root, axis=1)
    return np.hstack([scores, -scores]) > _FAR


class _Ridges:
    """Follows each direction from the mode at most once: up each coordinate, then down each."""

    def __init__(self, pool: "_Pool", mode: Mode) -> None:
        self._pool, self._mode, dimension = pool, mode, len(mode.centre)
        self._is_followed = np.full(2 * dimension, dimension == 1)
        self._affordable = _RIDGE_WORK // dimension**2

    def lacking_from(self, proposal: Blend, hints: Array) -> Blend | None:
        """A member on what the proposal lacks of the ridges in these directions."""
        pool, mode, links = self._pool, self._mode, list[Mode]()
        for direction in np.flatnonzero(hints):
            if self._is_followed[direction]:
                continue
            if not self._affordable:
                raise PoorFit
            self._is_followed[direction] = True
            self._affordable -= 1
            down, coordinate = divmod(int(direction), len(mode.centre))
            if chain := along_ridge(pool.log_density, mode, coordinate, -1 if down else 1):
                centres, _, logps = stacked(chain)
                self._is_followed |= _is_far(mode, centres).any(0)
                is_lacking = logps - pool.log_evidence > proposal.log_density(centres)
                links += itertools.compress(chain, is_lacking)
        has_mass = log_mass_of(links) > pool.log_evidence + np.log(_TRACE)
        return Blend.of(Proposal.at_modes(links)) if has_mass else None


def _improved(pool: "_Pool", proposal: Blend, member: Blend) -> Blend:
    """The proposal with the share of the new member that makes the weights most even."""
    old, new = (1 / pool.ratios(blend) for blend in (proposal, member))
    blended = 1 / (np.outer(1 - _SHARES, old) + np.outer(_SHARES, new))
    return proposal.joined(member, _SHARES[np.argmin(blended**2 @ pool.weights)])


class _Pool:
    """Points from several proposals, weighted as one sample from their mixture."""

    def __init__(self, log_density: LogDensity, source: Blend, points: Array, logps: Array) -> None:
        self.log_density, self.points, self.logps = log_density, points, computable(logps)
        self._sources = [(source, len(points))]
        self._known: dict[int, Array] = {}
        self.weights, self.log_evidence = np.empty(0), 0.0

    def add(self, source: Blend, count: int, rng: np.random.Generator) -> None:
        more = source.draw_points(rng, count)
        self.points = np.concatenate([self.points, more])
        self.logps = np.append(self.logps, computable(self.log_density(more)))
        self._sources.append((source, count))
        terms = [self._at(blend) + np.log(n) for blend, n in self._sources]
        log_ratios = self.logps - np.logaddexp.reduce(terms)
        self.log_evidence = float(scipy.special.logsumexp(log_ratios))
        self.weights = np.exp(log_ratios - self.log_evidence)

    def ratios(self, proposal: Blend) -> Array:
        """The posterior's density over the proposal's."""
        log_ratios = self.logps - self.log_evidence - self._at(proposal)
        return np.asarray(np.exp(np.clip(log_ratios, -50, 50)))

    def _at(self, proposal: Blend) -> Array:
        return proposal.mixed([self._of_member(member) for member in proposal.members])

    def _of_member(self, member: Proposal) -> Array:
        done = self._known.get(id(member), np.empty(0))
        if len(done) < len(self.points):
            self._known[id(member)] = np.append(done, member.log_density(self.points[len(done) :]))
        return self._known[id(member)]


def _fitted_to_excess(
    pool: _Pool, proposal: Blend, count: int, rng: np.random.Generator
) -> Proposal:
    """A proposal fitted to the posterior times a power of its ratio to the proposal."""

    @np.errstate(over="ignore")  # to minus infinity, far over a cliff
    def pulled(points: Array, logps: Array) -> Array:
        log_ratios = logps - pool.log_evidence - proposal.log_density(points[0])
        return np.asarray(logps + _PULL * np.minimum(log_ratios, np.log(_MOST_PULL)))

    pulls = pool.weights * np.minimum(pool.ratios(proposal), _MOST_PULL) ** _PULL
    # A few points may have most of the pull, and differences of their copies would go nowhere.
    chosen = resampled(np.log(np.minimum(pulls, 4 * pulls.sum() / count) + 1e-300), count, rng)
    population = pool.points[None, chosen], pool.logps[None, chosen]
    path = [x[0] for x, _ in metropolis_moves(pool.log_density, pulled, *population, _MOVES, rng)]
    late = np.concatenate([path[_MOVES // 2 - 1], path[-1]])
    return Proposal.fitted(late, np.full(len(late), 1 / len(late)), rng, _DETAIL)
