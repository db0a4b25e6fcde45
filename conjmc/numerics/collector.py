"""Keeps Python's cycle collector out of imports and the building of graphs."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For a short step that makes many small objects that last, and no large arrays.

    Each few hundred of them would start a collection that frees nothing, and bring on the full one
    that follows a large import. That takes several times as long as solving a small model.
    """
    if was_enabled := gc.isenabled():  # else another thread may end its pause in between
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
