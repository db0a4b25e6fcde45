"""Convergence diagnostics from ArviZ, and the warnings that PyMC's limits on them call for.

Series are laid out as (quantity, chain, draw).
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from conjmc import limits
from conjmc.numerics.arrays import Array, spans

MAX_R_HAT, _MIN_ESS_PER_CHAIN, MIN_CHECKED_DRAWS = 1.01, 100, 100  # as in PyMC
_MIN_TIMED_DRAWS, _TYPICAL_TIME = 40, 4.0

_log = logging.getLogger("conjmc")


@dataclass(frozen=True)
class Quantity:
    """A monitored series: its name in a sentence, and whether predictions rest on it, if known.

    If it is an `element` of a variable, that has the name and the position in the flattened array.
    """

    name: str
    predictive: bool | None = None
    element: tuple[str, int] | None = None


def varies(series: Array) -> Array:
    return np.asarray(np.ptp(series, axis=(1, 2)) != 0)


def rank_diagnostics(series: Array) -> tuple[Array, Array]:
    """The `r_hat` and `ess_bulk` of `az.summary`. NaN for a series that is constant or not finite.

    ArviZ would rank each series three times, one by one, which a small model would notice. It also
    declines a single chain, whose halves are compared here.
    """
    r_hat, ess = np.full((2, len(series)), np.nan)
    usable, half = np.flatnonzero(varies(series)), series.shape[2] // 2
    usable = usable[np.isfinite(series).all((1, 2))[usable]]
    for span in spans(len(usable) * (half > 1), max(limits.CHUNK_ELEMENTWISE // series[0].size, 1)):
        some = series[rows := usable[span]]
        halves = np.concatenate([some[..., :half], some[..., -half:]], axis=1, dtype=float)
        folded = np.abs(halves - np.median(halves, axis=(1, 2), keepdims=True))
        scores = _normal_scores(np.concatenate([halves, folded]))
        with np.errstate(all="ignore"):  # chains that are stuck, each at its own value
            r_hat[rows] = np.fmax(*_arviz().rhat(scores, method="identity").reshape(2, -1))
            ess[rows] = _arviz().ess(scores[: len(rows)], method="identity")
    return r_hat, ess


def mean_ess(series: Array) -> Array:
    """The effective sample size of each mean. NaN for a series that is constant."""
    ess = np.full(len(series), np.nan)
    if (moves := varies(series)).any():
        ess[moves] = _arviz().ess(series[moves], method="mean")
    return ess


def autocorrelation_time(series: Array) -> float:
    """That of the slowest series, in draws; a typical one if they are too short to tell."""
    if series.shape[2] < _MIN_TIMED_DRAWS:
        return _TYPICAL_TIME
    size = series.shape[1] * series.shape[2]
    return float(size / np.fmin.reduce(mean_ess(series), initial=size))


def warn_of_divergences(count: int) -> None:
    if count:
        _log.warning(
            "There %s after tuning, so the draws may miss part of the posterior. Increase "
            "`target_accept` in `conjmc.sample`, or narrow the priors.",
            "was 1 divergence" if count == 1 else f"were {count} divergences",
        )


def warn_unless_converged(series: Array, quantities: Sequence[Quantity]) -> None:
    """Log one warning if the R-hat or bulk ESS of any series misses PyMC's limits."""
    _, chains, draws = series.shape
    if draws < MIN_CHECKED_DRAWS:
        _log.warning(
            "Only %d draws per chain: too few to check convergence, which takes %d.",
            draws,
            MIN_CHECKED_DRAWS,
        )
        return
    # A quantity that the model fixes is no sign of trouble, unless nothing else moves either.
    moves = varies(series)
    if not moves.any():
        _log.warning("The chains have not converged: %s never moved.", quantities[0].name)
        return
    series, quantities = series[moves], [x for x, y in zip(quantities, moves, strict=True) if y]
    r_hat, ess = rank_diagnostics(series)
    r_hat = np.fmin(r_hat, np.inf) if chains > 1 else np.ones(len(series))  # NaN fails
    least = _MIN_ESS_PER_CHAIN * chains
    failed = np.flatnonzero((r_hat > MAX_R_HAT) | ~(ess >= least)).tolist()
    if not failed:
        return
    failed.sort(key=lambda index: (-max(r_hat[index], MAX_R_HAT), ess[index]))

    def described(index: int) -> str:
        misses = []
        if r_hat[index] > MAX_R_HAT:  # rounded up, so that it never reads as the limit
            shown = np.ceil(1000 * r_hat[index]) / 1000
            misses.append(f"an R-hat of {shown:.3f} (limit {MAX_R_HAT})")
        if not ess[index] >= least:
            misses.append(f"an effective sample size of {np.floor(ess[index]):.0f} (needs {least})")
        return f"{quantities[index].name} has {' and '.join(misses)}"

    sentences = [f"The chains have not converged: {described(failed[0])}."]
    if ess[failed[0]] >= least > np.fmin.reduce(ess):
        sentences.append(f"Also, {described(int(np.nanargmin(ess)))}.")
    if len(series) > 1:
        others = len(failed) - 1
        sentences.append(f"Other quantities that fail: {others} of {len(series) - 1} monitored.")
    predictive = [index for index in failed if quantities[index].predictive]
    if predictive:
        cause = "" if predictive[0] == failed[0] else f": {described(predictive[0])}"
        sentences.append(f"Predictions are affected{cause}.")
    elif all(quantities[index].predictive is False for index in failed):
        sentences.append("Predictions are not affected: all that is monitored for them passes.")
    _log.warning("%s Take more draws.", " ".join(sentences))


def _normal_scores(series: Array) -> Array:
    """Rank-normalise each series, as in Vehtari et al., Bayesian Analysis 16, 2021."""
    flat, size = series.reshape(len(series), -1), series[0].size
    order = (flat.argsort(1) + size * np.arange(len(flat))[:, None]).ravel()
    values = flat.ravel()[order]
    is_first = np.append(True, values[1:] != values[:-1])
    is_first[::size] = True
    counts = np.diff(firsts := np.flatnonzero(is_first), append=len(order))
    of_half_ranks = scipy.special.ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4))
    values[order] = of_half_ranks[2 * (firsts % size) + counts - 1].repeat(counts)
    return np.reshape(values, series.shape)


def _arviz() -> Any:
    from arviz_stats.base import array_stats  # slow to import

    return array_stats
