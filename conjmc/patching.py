"""Puts conjmc's functions in the place of PyMC's, for code that calls those itself."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from conjmc.api import sample
from conjmc.routes.pymc.handover import is_in_pymc, modules_with
from conjmc.workflow.log_density import compute_log_likelihood, compute_log_prior
from conjmc.workflow.predictive import draw, sample_posterior_predictive, sample_prior_predictive

type _Function = Callable[..., Any]

_STAND_INS: tuple[_Function, ...] = (
    sample,
    sample_posterior_predictive,
    sample_prior_predictive,
    draw,
    compute_log_likelihood,
    compute_log_prior,
)


class _Thread(threading.local):
    blocks = 0


_thread, _lock = _Thread(), threading.Lock()
_blocks = 0  # that are open in any thread
_replaced: list[tuple[ModuleType, str, _Function]] = []


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Make PyMC's sampling functions conjmc's, for a library such as Bambi that calls them.

    Inside the block, `pm.sample`, `pm.sample_posterior_predictive`, `pm.sample_prior_predictive`,
    `pm.draw`, `pm.compute_log_likelihood` and `pm.stats.compute_log_prior` are conjmc's, also under
    their names in `pm.sampling` and `pm.stats`. It nests, ends on an exception, and leaves other
    threads' calls alone. It does not reach a name bound earlier by `from pymc import sample`.

    Examples
    --------
    >>> import pymc as pm
    >>> with patched(), pm.Model():
    ...     y = pm.Binomial("y", 20, pm.Beta("p", 2, 5), observed=7)
    ...     idata = pm.sample(quiet=True)
    >>> idata["posterior"].attrs["conjmc_route"]
    'exact'
    """
    global _blocks
    with _lock:
        for ours in () if _blocks else _STAND_INS:
            for module in modules_with(name := ours.__name__):
                _replaced.append((module, name, theirs := getattr(module, name)))
                setattr(module, name, _by_thread(ours, theirs))
        _blocks += 1
    _thread.blocks += 1
    try:
        yield
    finally:
        _thread.blocks -= 1
        with _lock:
            _blocks -= 1
            while _replaced and not _blocks:
                setattr(*_replaced.pop())


def _by_thread(ours: _Function, theirs: _Function) -> _Function:
    @functools.wraps(theirs)  # libraries read the signature to sort their keywords
    def call(*args: Any, **kwargs: Any) -> Any:
        return (ours if _thread.blocks and not is_in_pymc() else theirs)(*args, **kwargs)

    return call
