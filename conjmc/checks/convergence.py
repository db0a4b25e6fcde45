"""How well a sample has mixed, for draws laid out as (element, chain, draw)."""

import numpy as np
from numpy.typing import NDArray

from conjmc.checks.ranks import Draws, Scores, comparable, pooled_ranks, spread_scores
from conjmc.mcmc.convergence import mean_ess, rank_diagnostics, varies

type Vector = NDArray[np.float64]


def measure_mixing(draws: Draws) -> tuple[Vector, Vector]:
    """Each element's R-hat and ESS, the worse of location and spread; NaN where it is constant."""
    (ranks,) = pooled_ranks([draws])
    # The ranks tell which elements differ by more than rounding.
    r_hat, ess = rank_diagnostics(comparable(draws.astype(float)) * varies(ranks)[:, None, None])
    return r_hat, np.fmin(ess, effective_size(spread_scores(ranks)))


def effective_size(scores: Scores) -> Vector:
    """The effective sample size of each row's mean; NaN where the row is constant.

    It is capped at the number of draws: the gain of antithetic chains is estimated too noisily
    to build a test on.
    """
    return mean_ess(scores).clip(max=scores.shape[1] * scores.shape[2])
