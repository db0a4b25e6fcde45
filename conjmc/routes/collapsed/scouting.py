"""Looks for mass where a proposal seldom goes, as along a curved ridge, and adds a part there.

A chain of independent proposals cannot show such mass: it mixes well on all the rest. Local moves
can follow it, so some particles climb towards where the posterior most exceeds the proposal.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.mcmc.search.modes import LogDensity
from conjmc.mcmc.search.tempering import differential_evolution, known_or_zero, resampled
from conjmc.numerics.arrays import Array
from conjmc.routes.collapsed.proposal import Blend, Proposal

_ROUNDS, _MOVES = 10, 8
_SELDOM = 10.0  # the posterior's density over the proposal's
_LITTLE, MUCH = 0.002, 0.02  # of the mass
_HARDLY_EVER, _VERY_LITTLE = 40.0, 1e-4  # a far tail can still sway a mean
_DETAIL = 4.0  # times the usual number of components, to follow a thin tail
_PULL = 2  # the power of that ratio by which the particles are drawn on
_MOST_PULL = 300.0  # beyond this ratio, a tail with no mass would draw all the particles
_SHARES = np.array([0.1, 0.2, 0.35, 0.5, 0.7])  # that a new part may get


@dataclass(frozen=True)
class Scouted:
    """A proposal, and what a weighted sample of the posterior says of it.

    Attributes
    ----------
    efficiency
        The share of effective draws.
    hidden
        The share of the mass that is seldom tried.
    worst_ratio
        The posterior's density over the proposal's is below this, but for a little of the mass.
    """

    proposal: Blend
    efficiency: float
    hidden: float
    worst_ratio: float
    points: Array
    weights: Array


def scout(
    log_density: LogDensity,
    proposal: Blend,
    points: Array,
    logps: Array,
    rng: np.random.Generator,
) -> Scouted:
    """`points` are from the proposal."""
    count, dimension = points.shape
    pool = _Pool(log_density, proposal, points, logps)
    pool.add(proposal.widened(1 + 2.5 / np.sqrt(dimension)), count // 2, rng)
    hidden, covered = list[float](), list[bool]()
    for _ in range(_ROUNDS):
        tail = Blend.of(_fitted_to_excess(pool, proposal, count // 4, rng))
        pool.add(tail, count, rng)
        # A part flatters itself on its own points, so the figures are of the proposal without it.
        weights, ratios = pool.weights, pool.ratios(proposal)
        hidden.append(weights[ratios > _SELDOM].sum())
        proposal = _improved(pool, proposal, tail)
        far = float(weights[ratios > _HARDLY_EVER].sum())
        covered.append(hidden[-1] < _LITTLE and far < _VERY_LITTLE)
        # Once a tail has shown, one round that finds no more of it may be chance.
        if all(covered[-2:]) or (len(hidden) > 3 and min(hidden) > 4 * MUCH):
            break
        if hidden[-1] > MUCH:  # more than a tail is amiss
            emphasis = weights * np.sqrt(np.clip(ratios, 1, 100))
            whole = Blend.of(Proposal.fitted(pool.points, emphasis / emphasis.sum(), rng))
            pool.add(whole, count, rng)
            proposal = _improved(pool, proposal, whole)
    worst = np.quantile(ratios, 1 - _LITTLE, weights=weights, method="inverted_cdf")
    efficiency = 1 / max(float(weights @ ratios), 1.0)
    left = hidden[-1] if hidden[-1] < _LITTLE else np.mean(hidden[-2:])  # one estimate is rough
    return Scouted(proposal, efficiency, float(left), float(worst), pool.points, pool.weights)


def _improved(pool: "_Pool", proposal: Blend, part: Blend) -> Blend:
    """With the share of the new part that makes the weights most even."""
    old, new = (1 / pool.ratios(own) for own in (proposal, part))
    blended = 1 / (np.outer(1 - _SHARES, old) + np.outer(_SHARES, new))
    return proposal.joined(part, _SHARES[np.argmin(blended**2 @ pool.weights)])


class _Pool:
    """Points from several proposals, weighted as one sample from their mixture."""

    def __init__(self, log_density: LogDensity, source: Blend, points: Array, logps: Array) -> None:
        self.log_density, self.points, self.logps = log_density, points, known_or_zero(logps)
        self._sources = [(source, len(points))]
        self._known: dict[int, Array] = {}
        self.weights, self.level = np.empty(0), 0.0

    def add(self, source: Blend, count: int, rng: np.random.Generator) -> None:
        more = source.draw_points(rng, count)
        self.points = np.concatenate([self.points, more])
        self.logps = np.append(self.logps, known_or_zero(self.log_density(more)))
        self._sources.append((source, count))
        tried = np.logaddexp.reduce([self._at(own) + np.log(n) for own, n in self._sources])
        self.level = float(scipy.special.logsumexp(self.logps - tried))
        self.weights = np.exp(self.logps - tried - self.level)

    def ratios(self, proposal: Blend) -> Array:
        """The posterior's density over the proposal's."""
        return np.asarray(np.exp(np.clip(self.logps - self.level - self._at(proposal), -50, 50)))

    def _at(self, proposal: Blend) -> Array:
        return proposal.mixed([self._of_part(part) for part in proposal.parts])

    def _of_part(self, part: Proposal) -> Array:
        done = self._known.get(id(part), np.empty(0))
        if len(done) < len(self.points):
            self._known[id(part)] = np.append(done, part.log_density(self.points[len(done) :]))
        return self._known[id(part)]


def _fitted_to_excess(
    pool: _Pool, proposal: Blend, count: int, rng: np.random.Generator
) -> Proposal:
    """To the posterior times a power of its ratio to the proposal."""

    def pulled(points: Array, logps: Array) -> Array:
        log_ratios = logps - pool.level - proposal.log_density(points)
        return np.asarray(logps + _PULL * np.minimum(log_ratios, np.log(_MOST_PULL)))

    pulls = pool.weights * np.minimum(pool.ratios(proposal), _MOST_PULL) ** _PULL
    # A few points may have most of the pull, and differences of their copies would go nowhere.
    chosen = resampled(np.log(np.minimum(pulls, 4 * pulls.sum() / count) + 1e-300), count, rng)
    points = pool.points[chosen]
    targets, path = pulled(points, pool.logps[chosen]), []
    for _ in range(_MOVES):
        [tried] = differential_evolution(points[None], rng)
        found = pulled(tried, known_or_zero(pool.log_density(tried)))
        accept = found > targets - rng.standard_exponential(count)
        points, targets = np.where(accept[:, None], tried, points), np.where(accept, found, targets)
        path.append(points)
    late = np.concatenate([path[_MOVES // 2 - 1], path[-1]])
    return Proposal.fitted(late, np.full(len(late), 1 / len(late)), rng, _DETAIL)
