"""Calls PyMC's own functions, whatever of conjmc's has been put in their place."""

import functools
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import pymc as pm


class _Thread(threading.local):
    is_in_pymc = False


_thread = _Thread()
# PyTensor's compiler changes the process's configuration, so threads take turns.
_turn = threading.RLock()


def modules_with(name: str) -> list[ModuleType]:
    """Where callers look the function up. A deprecated name in `pm` is looked up in these too."""
    return [module for module in (pm, pm.sampling, pm.stats) if name in vars(module)]


def call_pymc(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call PyMC's function, with any wrapper that a logger or a test has put around it."""
    before, _thread.is_in_pymc = _thread.is_in_pymc, True
    try:
        with _turn:
            return getattr(modules_with(name)[0], name)(*args, **kwargs)
    finally:
        _thread.is_in_pymc = before


def is_in_pymc() -> bool:
    """Whether this thread is inside `call_pymc`."""
    return _thread.is_in_pymc


def stands_for[**Args, Result](
    original: Callable[..., Any],
) -> Callable[[Callable[Args, Result]], Callable[Args, Result]]:
    """Let a function be assigned over PyMC's `original`: a call that it hands over gets there."""

    def decorate(function: Callable[Args, Result]) -> Callable[Args, Result]:
        @functools.wraps(function)
        def stand_in(*args: Args.args, **kwargs: Args.kwargs) -> Result:
            return (original if is_in_pymc() else function)(*args, **kwargs)

        return stand_in

    return decorate
