"""The warnings that PyMC's limits on R-hat and the effective sample size call for.

Series are laid out as (quantity, chain, draw).
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.mcmc.diagnostics import mean_ess, rank_diagnostics, varies
from conjmc.numerics.arrays import Array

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
