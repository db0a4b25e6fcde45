"""Tests that true values rank uniformly among posterior draws.

They work on *orders*, laid out as (quantity, simulation, point). Point 0 is the true value and the
rest are draws, in sequence; each is numbered by its place among the distinct values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray

from conjmc.checks.ranks import Scores, comparable
from conjmc.checks.two_sample import (
    DEPENDENCE_CHECKS,
    MARGINAL_CHECKS,
    TAIL_MASS,
    Comparison,
    Outcome,
    compare_dependence,
)
from conjmc.numerics.arrays import Array

type Orders = NDArray[np.uint8]

CHECKS = (*MARGINAL_CHECKS, "shape", *DEPENDENCE_CHECKS)
# The draws that are kept from each simulation. More would add little power, and overflow a byte.
MOST_DRAWS = 125
LEAST_DRAWS = 30
LEAST_THINNED_DRAWS = 15
# Where the distribution of the ranks is tested: in each tail, and for its shape between them.
CUTS = np.r_[TAIL_MASS, np.arange(1, 10) / 10, 1 - TAIL_MASS]
# An autocorrelation counts from this many of its standard errors. Independent draws stay below
# that, and what is left then moves a z by less than a half.
AUTOCORRELATION_LIMIT = 6.5
DRAWS_FOR_DEPENDENCE = 8


@dataclass(frozen=True)
class RankTests:
    """The tests of every quantity.

    Attributes
    ----------
    ranks : ndarray of shape (quantity, simulation)
        The true value's rank, spread at random over its ties and onto (0, 1).
    draws : int
        How many draws it was ranked among, after thinning.
    sticky : ndarray of shape (quantity,)
        Where no thinning was enough, so that a failure means nothing.
    """

    comparison: Comparison
    ranks: Array
    draws: int
    sticky: NDArray[np.bool_]


def to_orders(values: Array, tolerance: float) -> Orders:
    """Number the values along the last axis. Those within a relative `tolerance` are ties."""
    values = comparable(values)
    order = values.argsort(axis=-1)
    ordered = np.take_along_axis(values, order, axis=-1)
    apart = np.diff(ordered) > tolerance * np.abs(ordered[..., 1:])
    orders = np.zeros(values.shape, np.uint8)
    np.put_along_axis(orders, order[..., 1:], apart.cumsum(axis=-1), axis=-1)
    return orders


def check_ranks(orders: Orders, sizes: Sequence[int], rng: np.random.Generator) -> RankTests:
    """Thin and test. The first quantities form variables of these `sizes`, and are also paired."""
    steps, sticky = map(np.array, zip(*(_thinning(x[:, 1:]) for x in orders), strict=True))
    orders = orders[..., np.r_[0, 1 : orders.shape[2] : steps.max()]]
    points = orders.shape[2]
    below, tied = _places(orders, 0)
    ranks = (below + tied * rng.random(below.shape)) / points
    varies = (tied < points).any(axis=1)

    paired = orders[: sum(sizes)]
    compared = np.linspace(1, points - 1, DRAWS_FOR_DEPENDENCE).astype(int)
    # The true values and the draws are two samples of one distribution, if the sampler is right.
    dependence = compare_dependence(_scores(paired, compared), _scores(paired, [0]), sizes)
    outcomes = (*_test_uniform(ranks, varies), *dependence)
    return RankTests(Comparison(outcomes), ranks, points - 1, sticky)


def passing_shares(simulations: int, critical_z: float) -> tuple[Array, Array]:
    """The least and greatest share of the ranks that may lie below each of `CUTS`."""
    counts, tail = scipy.stats.binom(simulations, CUTS), scipy.special.ndtr(-critical_z)
    return counts.ppf(tail) / simulations, counts.isf(tail) / simulations


def _thinning(draws: Orders) -> tuple[int, bool]:
    """The least step that leaves one quantity's draws uncorrelated, and whether none does.

    It is judged from all the simulations together, and without their true values.
    """
    count = draws.shape[1]
    centred = draws - draws.mean(axis=1, keepdims=True)
    scores = np.stack([centred, np.abs(centred)])

    def variogram(lag: int) -> Array:
        return np.asarray(np.square(scores - np.roll(scores, lag, axis=2)).sum(axis=(1, 2)))

    # Against the farthest lag, because a sticky chain understates its own variance.
    far, step = variogram(count // 2), 1
    limit = AUTOCORRELATION_LIMIT * np.sqrt(3 / draws.size) * far
    while np.any(np.abs(far - variogram(step)) > limit):
        if count // (2 * step) < LEAST_THINNED_DRAWS:
            return step, True
        step *= 2
    return step, False


def _places(orders: Orders, point: int) -> tuple[Array, Array]:
    """How many points lie below this one, and how many equal it, itself included."""
    at = orders[..., point, None]
    return (orders < at).sum(axis=2, dtype=np.uint8), (orders == at).sum(axis=2, dtype=np.uint8)


def _scores(orders: Orders, points: Sequence[int] | Array) -> Scores:
    """The points' mean ranks on (-1/2, 1/2), as (quantity, point, simulation)."""
    places = (_places(orders, point) for point in points)
    ranks = np.stack([below + tied / 2 for below, tied in places], axis=1, dtype=np.float32)
    return np.asarray(ranks / orders.shape[2] - 0.5)


def _test_uniform(ranks: Array, varies: NDArray[np.bool_]) -> Iterator[Outcome]:
    """Exact tests. Signs are for the draws minus the truth: high draws give low ranks."""
    simulations = ranks.shape[1]
    normal = scipy.special.ndtri(ranks)
    counts = np.stack([(ranks < cut).sum(axis=1) for cut in CUTS], axis=1)
    binomial, chi2 = scipy.stats.binom(simulations, CUTS), scipy.stats.chi2(simulations)
    too_few = _deviate(binomial.cdf(counts), binomial.sf(counts - 1))
    squares = np.square(normal).sum(axis=1)
    tests = [
        ("location", -normal.sum(axis=1) / np.sqrt(simulations)),
        ("spread", _deviate(chi2.cdf(squares), chi2.sf(squares))),
        ("lower_tail", too_few[:, 0]),
        ("upper_tail", -too_few[:, -1]),
        *(("shape", z) for z in too_few.T[1:-1]),
    ]
    for check, scores in tests:
        for quantity, z in enumerate(np.where(varies, scores, 0.0).tolist()):
            yield Outcome(check, z, range(quantity, quantity + 1))


def _deviate(at_most: Array, at_least: Array) -> Array:
    """The normal deviate of the smaller tail probability; positive for a low statistic."""
    tail = np.minimum(at_most, at_least).clip(np.finfo(float).tiny, 0.5)
    return np.asarray(np.copysign(scipy.special.ndtri(tail), at_least - at_most))
