"""Ctrl-C ends a check, which has no use for the few draws that a sampler would return."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from conjmc.mcmc.interrupts import all_or_nothing


@contextlib.contextmanager
def ended_by_interrupt() -> Iterator[None]:
    """Raise a `KeyboardInterrupt` that happens within, even if `pm.sample` catches it."""
    handler, interrupted = signal.getsignal(signal.SIGINT), False

    def take_note(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        assert callable(handler)
        try:
            handler(number, frame)
        except KeyboardInterrupt:
            interrupted = True
            raise

    # Only the main thread gets signals.
    can_handle = callable(handler) and threading.current_thread() is threading.main_thread()
    if can_handle:
        signal.signal(signal.SIGINT, take_note)
    try:
        with all_or_nothing():
            yield
    finally:
        if can_handle:
            signal.signal(signal.SIGINT, handler)
        if interrupted:
            raise KeyboardInterrupt from None
