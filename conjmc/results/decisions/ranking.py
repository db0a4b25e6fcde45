"""Which element of a vector is best."""

from typing import Any

import numpy as np
import pandas as pd
import scipy

from conjmc.arrays import Array
from conjmc.families.base import Frozen
from conjmc.results.decisions import independent
from conjmc.results.decisions.elements import Elements
from conjmc.results.decisions.sampled import LARGEST_SHARE, is_t_without_mean, standard_error
from conjmc.results.distributions import Distributions
from conjmc.results.tree import Labels
from conjmc.solvers.solution import Solution

type _Ranking = tuple[Array, Array, dict[str, Any]]


def best(
    solution: Solution,
    distributions: Distributions,
    labels: Labels,
    name: str,
    minimize: bool,
    dim: str | None,
) -> pd.DataFrame:
    elements = Elements(solution, distributions, labels, name)
    with np.errstate(all="ignore"):  # infinite moments are results here
        probability, loss, how = _ranking(elements, -1 if minimize else 1)
    table = pd.DataFrame({"probability_best": probability, "expected_loss": loss}, elements.index)
    table.attrs.update(how)
    return table


def _ranking(elements: Elements, sign: int) -> _Ranking:
    places = np.arange(elements.count)
    exact = {"method": "exact", "probability_error": 0.0, "loss_error": 0.0}
    if elements.count == 1:
        return np.ones(1), np.zeros(1), exact
    if elements.count == 2 and (difference := elements.difference(places)) is not None:
        return *_of_two(difference, sign), exact
    # A Dirichlet is independent Gammas over their sum, and is independent of that sum.
    a = elements.dirichlet
    marginals = (
        elements.independent(places) if a is None else scipy.stats.gamma(a, scale=1 / a.sum())
    )
    if marginals is None:
        return _ranking_from_draws(elements, sign)
    probability, loss, errors = independent.largest(marginals, sign)
    return probability, loss, {"method": "integration", **errors}


def _of_two(difference: Frozen, sign: int) -> tuple[Array, Array]:
    """From the Normal or t of the first element less the second."""
    *shapes, centre, scale = difference.args
    standard, lead = difference.dist(*shapes), sign * np.array([centre, -centre]) / scale
    df = shapes[0] if shapes else np.inf
    tail = standard.pdf(lead) * ((1 + lead**2 / df) / (1 - 1 / df) if df > 1 else np.inf)
    return standard.cdf(lead), scale * np.maximum(tail - lead * standard.sf(lead), 0)


def _ranking_from_draws(elements: Elements, sign: int) -> _Ranking:
    count, marginals = elements.draw_count, elements.marginals(np.arange(elements.count))
    wins, sums, squares, worst = np.zeros((4, elements.count))
    for values in elements.draws():
        top = (values := sign * values).max(1, keepdims=True)
        tied = values == top
        wins += (tied / tied.sum(1, keepdims=True)).sum(0)
        losses = np.where(tied, 0, top - values)
        sums, squares = sums + losses.sum(0), squares + (losses**2).sum(0)
        worst = np.maximum(worst, losses.max(0))
    probability, loss = wins / count, sums / count
    loss_errors = np.sqrt(np.maximum(squares / count - loss**2, 0) / count)
    finite = marginals is not None and np.isfinite(marginals.mean()).all()
    if not finite and not worst.max() <= LARGEST_SHARE * sums.max():
        loss = np.where(worst <= LARGEST_SHARE * sums, loss, np.nan)
    if not finite and is_t_without_mean(elements):
        loss = np.full(elements.count, np.inf)
    return (
        probability,
        loss,
        {
            "method": "draws",
            "draws": count,
            "probability_error": standard_error(probability, count),
            "loss_error": float(np.max(loss_errors, initial=0, where=np.isfinite(loss))),
        },
    )
