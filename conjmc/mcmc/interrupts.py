"""What Ctrl-C does to a chain. As in PyMC, the draws so far are kept, and none is an error."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator

_log = logging.getLogger("conjmc")
_passes = contextvars.ContextVar("interrupt_passes", default=False)


@contextlib.contextmanager
def all_or_nothing() -> Iterator[None]:
    """Within this, Ctrl-C stays a `KeyboardInterrupt`, for callers with no use for a few draws."""
    token = _passes.set(True)
    try:
        yield
    finally:
        _passes.reset(token)


def accept(kept: int, wanted: int) -> None:
    """Return if the `kept` draws of each chain are to stand for the `wanted` ones."""
    if _passes.get():
        raise KeyboardInterrupt
    if not kept:
        raise ValueError(
            "Not enough samples to build a trace: sampling was interrupted before its first draws."
        )
    _log.warning("Sampling was interrupted: each chain has %d of its %d draws.", kept, wanted)
