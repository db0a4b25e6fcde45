"""How well a sample has mixed, for draws laid out as (element, chain, draw)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from conjmc.checks.ranks import Draws, Scores, comparable, pooled_ranks, spread_scores
from conjmc.mcmc.convergence import mean_ess, rank_diagnostics, varies

type Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Mixing:
    """Each element's worse diagnostic of location and of spread; NaN where it is constant."""

    ess: Vector
    r_hat: Vector


def measure_mixing(draws: Draws) -> Mixing:
    (ranks,) = pooled_ranks([draws])
    # The ranks tell which elements differ by more than rounding.
    r_hat, ess = rank_diagnostics(comparable(draws.astype(float)) * varies(ranks)[:, None, None])
    return Mixing(np.fmin(ess, effective_size(spread_scores(ranks))), r_hat)


def effective_size(scores: Scores) -> Vector:
    """The effective sample size of each row's mean; NaN where the row is constant.

    It is capped at the number of draws: the gain of antithetic chains is estimated too noisily
    to build a test on.
    """
    return mean_ess(scores).clip(max=scores.shape[1] * scores.shape[2])
