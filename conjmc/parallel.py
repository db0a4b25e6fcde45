"""Runs pieces of array work side by side. NumPy releases the interpreter's lock."""

import contextlib
import functools
import importlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import threadpoolctl

_lock = threading.Lock()
_found: list[list[int]] = []  # the numbers of threads that each caller found


def in_chunks[Chunk, Result](
    function: Callable[[Chunk], Result], chunks: Sequence[Chunk]
) -> list[Result]:
    with one_blas_thread():
        if len(chunks) < 2:
            return [function(chunk) for chunk in chunks]
        pool = ThreadPoolExecutor(min(_cores(), 4))
        try:
            return list(pool.map(function, chunks))
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS's threads compete with ours, and stall small products on a busy machine.

    The setting belongs to the process, so it is the last caller to leave that restores it.
    """
    libraries = _libraries()
    with _lock:
        _found.append([library.get_num_threads() for library in libraries])
        for library in libraries:
            library.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            for library, threads in zip(libraries, _found.pop(), strict=True):
                library.set_num_threads(threads)


def _cores() -> int:
    """Those that this process may run on, where the system tells."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _libraries() -> list[threadpoolctl.LibController]:
    importlib.import_module("scipy.linalg")  # its BLAS is not NumPy's, and is found only if loaded
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)
