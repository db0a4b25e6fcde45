"""What a user sees of a running chain: its progress, and a warning if it has not converged."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from rich.markup import escape
from rich.progress import Progress

from conjmc.numerics.arrays import Array

# PyMC's limits
_MAX_R_HAT, _MIN_ESS_PER_CHAIN, _MIN_DRAWS = 1.01, 100, 100

_log = logging.getLogger("conjmc")
_display = threading.Lock()


@contextlib.contextmanager
def progress(description: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """rich has one live display, so a call shows no bar while another one does."""
    if not (shown and _display.acquire(blocking=False)):
        yield lambda _: None
        return
    try:
        # Redirections that end out of order would leave `sys.stdout` replaced.
        with Progress(redirect_stdout=False, redirect_stderr=False) as bar:
            yield functools.partial(bar.advance, bar.add_task(escape(description), total=total))
    finally:
        _display.release()


@dataclass(frozen=True)
class Quantity:
    """A watched series: its name in a sentence, and whether predictions rest on it, if known."""

    name: str
    predictive: bool | None = None


def warn_unless_converged(series: Array, quantities: Sequence[Quantity]) -> None:
    """Log one warning if any of the `series` (quantity, chain, draw) misses PyMC's limits.

    They are applied to split R-hat and the mean's effective size. PyMC's rank-based ones would
    take several times as long, which a small model would notice.
    """
    from arviz_stats.base import array_stats  # slow to import

    _, chains, draws = series.shape
    if draws < _MIN_DRAWS:
        _log.warning(
            "Only %d draws per chain: too few to check convergence, which takes %d.",
            draws,
            _MIN_DRAWS,
        )
        return
    # A quantity that the model fixes is no sign of trouble, unless nothing else moves either.
    moves = np.ptp(series, axis=(1, 2)) != 0
    if not moves.any():
        _log.warning("The chains have not converged: %s never moved.", quantities[0].name)
        return
    series, quantities = series[moves], [x for x, y in zip(quantities, moves, strict=True) if y]
    with np.errstate(all="ignore"):  # chains that are stuck, each at its own value
        r_hat = array_stats.rhat(series, method="split") if chains > 1 else np.ones(len(series))
        ess = array_stats.ess(series, method="mean")
    r_hat, least = np.where(np.isnan(r_hat), np.inf, r_hat), _MIN_ESS_PER_CHAIN * chains
    failed = np.flatnonzero((r_hat > _MAX_R_HAT) | ~(ess >= least)).tolist()
    if not failed:
        return
    failed.sort(key=lambda index: (-max(r_hat[index], _MAX_R_HAT), ess[index]))

    def described(index: int) -> str:
        misses = []
        if r_hat[index] > _MAX_R_HAT:  # rounded up, so that it never reads as the limit
            shown = np.ceil(1000 * r_hat[index]) / 1000
            misses.append(f"an R-hat of {shown:.3f} (limit {_MAX_R_HAT})")
        if not ess[index] >= least:
            misses.append(f"an effective sample size of {np.floor(ess[index]):.0f} (needs {least})")
        return f"{quantities[index].name} has {' and '.join(misses)}"

    sentences = [f"The chains have not converged: {described(failed[0])}."]
    if len(series) > 1:
        others = len(failed) - 1
        sentences.append(f"Other quantities that fail: {others} of {len(series) - 1} watched.")
    predictive = [index for index in failed if quantities[index].predictive]
    if predictive:
        cause = "" if predictive[0] == failed[0] else f": {described(predictive[0])}"
        sentences.append(f"Predictions are affected{cause}.")
    elif all(quantities[index].predictive is False for index in failed):
        sentences.append("Predictions are not affected: all that is watched for them passes.")
    _log.warning("%s Take more draws.", " ".join(sentences))
