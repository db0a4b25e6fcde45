"""Runs pieces of array work side by side. NumPy releases the interpreter's lock."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import threadpoolctl

_libraries = functools.cache(threadpoolctl.ThreadpoolController)
_lock = threading.Lock()
_limits: list[contextlib.ExitStack] = []


def in_chunks[Chunk, Result](
    function: Callable[[Chunk], Result], chunks: Sequence[Chunk]
) -> list[Result]:
    with one_blas_thread():
        if len(chunks) < 2:
            return [function(chunk) for chunk in chunks]
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
        try:
            return list(pool.map(function, chunks))
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS's threads compete with ours, and stall small products on a busy machine.

    The setting belongs to the process, so it is the last caller to leave that restores it.
    """
    with _lock:
        _limits.append(stack := contextlib.ExitStack())
        if len(_limits) == 1:
            stack.enter_context(_libraries().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:
            _limits.pop().close()
