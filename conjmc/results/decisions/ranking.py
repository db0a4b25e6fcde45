"""Which arm is best, in each segment."""

from typing import Any

import numpy as np
import pandas as pd
import scipy

from conjmc.families.base import Frozen
from conjmc.numerics.arrays import Array
from conjmc.results.decisions import scalar_integrals
from conjmc.results.decisions.elements import Elements
from conjmc.results.decisions.huge_draws import OVERFLOW
from conjmc.results.decisions.infinite_moments import (
    LARGEST_SHARE,
    diverges,
    infinite_losses,
    mean_of,
)

type _Ranking = tuple[Array, Array, dict[str, Any]]


def best(elements: Elements, minimize: bool) -> pd.DataFrame:
    with np.errstate(all="ignore"):  # infinite moments are results here
        probability, loss, how = _ranking(elements, -1 if minimize else 1)
        has_data = elements.has_data()
    columns = {"probability_best": probability, "expected_loss": loss, "has_data": has_data}
    table = pd.DataFrame({key: x.ravel() for key, x in columns.items()}, elements.layout.elements)
    table.attrs.update(how)
    return table


def _ranking(elements: Elements, sign: int) -> _Ranking:
    arms = np.arange(elements.count)
    exact = {"method": "exact", "probability_error": 0.0, "loss_error": 0.0}
    if elements.count == 1:
        return np.ones(elements.segment_count), np.zeros(elements.segment_count), exact
    if elements.count == 2 and (difference := elements.difference(arms)) is not None:
        return *_of_two(difference, sign), exact
    if (a := elements.dirichlet) is None:
        marginals = elements.independent(arms)
    else:  # a Dirichlet is independent Gammas over their sum, and is independent of that sum
        marginals = scipy.stats.gamma(a, scale=1 / a.sum(1, keepdims=True))
    if marginals is None:
        return _ranking_from_draws(elements, sign)
    probability, loss, errors = scalar_integrals.largest(marginals, sign)
    return probability, loss, {"method": "integration", **errors}


def _of_two(difference: Frozen, sign: int) -> tuple[Array, Array]:
    """From the Normal or t of the first arm less the second."""
    *shapes, centre, scale = (x[:, None] for x in difference.args)
    standard, lead = difference.dist(*shapes), sign * centre * [1, -1] / scale
    df = shapes[0] if shapes else np.inf
    tail = np.where(df > 1, standard.pdf(lead) * (1 + lead**2 / df) / (1 - 1 / df), np.inf)
    return standard.cdf(lead), scale * np.maximum(tail - lead * standard.sf(lead), 0)


def _ranking_from_draws(elements: Elements, sign: int) -> _Ranking:
    count = elements.draw_count
    wins, sums, squares, worst = np.zeros((4, elements.segment_count, elements.count))
    infinite = _infinite_by_tails(elements, sign, remainder=False)
    for values in elements.draws():
        top = (values := sign * values).max(-1, keepdims=True)
        tied = values == top
        wins += (tied / tied.sum(-1, keepdims=True)).sum(0)
        losses = np.where(tied, 0, top - values)
        sums, squares = sums + losses.sum(0), squares + (losses**2).sum(0)
        worst = np.maximum(worst, losses.max(0))
        infinite |= top.max(0) > OVERFLOW
    probability, loss = wins / count, sums / count
    errors = np.sqrt(np.maximum(squares / count - loss**2, 0) / count)
    infinite |= worst > OVERFLOW

    def unsettled() -> Array:
        """The segments in which one draw carries too much of the finite losses."""
        largest, total = (np.where(infinite, 0, x).max(1, keepdims=True) for x in (worst, sums))
        return np.asarray(largest > LARGEST_SHARE * total)

    if unsettled().any():
        if (marginals := elements.marginals(np.arange(elements.count))) is not None:
            infinite |= unsettled() & infinite_losses(sign * mean_of(marginals))
        else:
            infinite |= _infinite_by_tails(elements, sign, remainder=True)
            loss = np.where(unsettled(), np.nan, loss)
    loss[infinite] = np.inf
    loss_error = float(np.max(errors, initial=0, where=np.isfinite(loss)))
    return probability, loss, elements.drawn_attrs(probability) | {"loss_error": loss_error}


def _infinite_by_tails(elements: Elements, sign: int, remainder: bool) -> Array:
    """As `infinite_losses`, but a tail that all arms share costs none of them anything."""
    infinite = np.zeros((elements.segment_count, elements.count), dtype=bool)
    for values in elements.along_tails(remainder):
        steps, sizes = np.diff(sign * values, axis=0), abs(values[1:]).max(-1, keepdims=True)
        rises = steps.max(-1, keepdims=True)
        behind = diverges(rises - steps, sizes)
        infinite |= behind | (behind.any(1, keepdims=True) & diverges(rises, sizes))
    return infinite
