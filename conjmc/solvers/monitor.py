"""What a user sees of a running chain: its progress, and warnings if it has not converged."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator

import numpy as np
from rich.markup import escape
from rich.progress import Progress

from conjmc.arrays import Array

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


def warn_unless_converged(series: Array, what: str) -> None:
    """PyMC's thresholds, on series (quantity, chain, draw).

    They are applied to split R-hat and the mean's effective size. PyMC's rank-based ones would
    take several times as long, which a small model would notice.
    """
    from arviz_stats.base import array_stats  # slow to import

    series = series[np.ptp(series, axis=(1, 2)) > 0] if np.ptp(series) else series
    _, chains, draws = series.shape
    if draws < 100:
        _log.warning(
            "Only %d draws per chain: too few to check the convergence of %s.", draws, what
        )
        return
    if chains > 1 and not np.all(array_stats.rhat(series, method="split") <= 1.01):
        _log.warning(
            "The rhat statistic is larger than 1.01 for some of %s. Take more draws.", what
        )
    if not np.all(array_stats.ess(series, method="mean") >= 100 * chains):
        _log.warning("The effective sample size per chain is below 100 for some of %s.", what)
