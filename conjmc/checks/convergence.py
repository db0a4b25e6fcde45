"""ArviZ's chain diagnostics, on arrays laid out as (element, chain, draw)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from conjmc.checks.ranks import Draws, Scores, pooled_ranks, spread_scores

type Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Mixing:
    """Each element's worse diagnostic of location and of spread; NaN where it is constant."""

    ess: Vector
    r_hat: Vector


def measure_mixing(draws: Draws) -> Mixing:
    """Diagnose one sample by its own ranks."""
    (ranks,) = pooled_ranks([draws])
    spread = spread_scores(ranks)
    return Mixing(
        ess=np.fmin(effective_size(ranks), effective_size(spread)),
        r_hat=np.fmax(_split_r_hat(ranks), _split_r_hat(spread)),
    )


def effective_size(scores: Scores) -> Vector:
    """Estimate the effective sample size of each row's mean; NaN where the row is constant.

    It is capped at the number of draws: the gain of antithetic chains is estimated too noisily
    to build a test on.
    """
    from arviz_stats.base import array_stats  # slow to import

    sizes = np.full(len(scores), np.nan)
    if (varies := _varies(scores)).any():
        sizes[varies] = np.minimum(array_stats.ess(scores[varies], method="mean"), scores[0].size)
    return sizes


def _split_r_hat(scores: Scores) -> Vector:
    from arviz_stats.base import array_stats  # slow to import

    # Split here, because ArviZ declines to split a single chain.
    half = scores.shape[2] // 2
    halves = np.concatenate([scores[..., :half], scores[..., -half:]], axis=1)
    r_hat = np.full(len(scores), np.nan)
    if (varies := _varies(halves)).any():
        with np.errstate(divide="ignore"):  # chains stuck at different values
            r_hat[varies] = array_stats.rhat(halves[varies], method="identity")
    return r_hat


def _varies(scores: Scores) -> NDArray[np.bool_]:
    return np.asarray(np.ptp(scores, axis=(1, 2)) > 0)
