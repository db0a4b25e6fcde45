"""The progress bar."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

from rich.markup import escape
from rich.progress import Progress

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
