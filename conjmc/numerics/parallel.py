"""Runs chunks of array work side by side. NumPy releases the interpreter's lock."""

import contextlib
import contextvars
import functools
import importlib.machinery
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import scipy.linalg  # noqa: F401  Its BLAS is not NumPy's, and is found only if loaded.
import threadpoolctl
from threadpoolctl import LibController

# Without the plain ".so" that any library has.
_EXTENSIONS = tuple(x for x in importlib.machinery.EXTENSION_SUFFIXES if x != ".so")

_lock = threading.Lock()
_is_limited = contextvars.ContextVar("is_limited", default=False)
_callers = 0
_shared: dict[LibController, int] = {}  # the numbers of threads that the last caller restores


def in_chunks[Chunk, Result](
    function: Callable[[Chunk], Result], chunks: Sequence[Chunk]
) -> list[Result]:
    if len(chunks) == 1 and _is_limited.get():  # asking BLAS again costs as much as a small chunk
        return [function(chunks[0])]
    with one_blas_thread():
        if len(chunks) < 2:
            return [function(chunk) for chunk in chunks]
        pool = ThreadPoolExecutor(min(_cores(), 4))
        try:
            return list(pool.map(one_blas_thread()(function), chunks))
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread: more compete with ours, and stall on a busy machine.

    A setting that threads share is restored by the last caller to leave, and any other by the
    caller that changed it. A limit that the user holds in another thread stays in force.
    """
    global _callers
    libraries, private = _blas().lib_controllers, dict[LibController, int]()
    token = _is_limited.set(True)
    try:
        with _lock:
            _callers += 1
            for library in libraries:
                threads = library.get_num_threads()
                if threads != 1 and _set_threads(library, 1):
                    (_shared if _is_shared(library) else private)[library] = threads
        yield
    finally:
        _is_limited.reset(token)
        with _lock:
            _callers -= 1
            if not _callers:
                private |= _shared
                _shared.clear()
            for library, threads in private.items():
                if library.get_num_threads() == 1:  # or else the user has set it since
                    _set_threads(library, threads)


def _set_threads(library: LibController, threads: int) -> bool:
    """Set the number of threads, and say whether threadpoolctl allowed it."""
    # threadpoolctl reserves OpenBLAS for the thread that sets it, until that thread's outermost
    # `with` block ends. A block over no library ends the reservation and keeps the setting.
    with _blas().select(user_api=[]).limit():
        library.set_num_threads(threads)
    return bool(library.get_num_threads() == threads)


def _is_shared(library: LibController) -> bool:
    """Whether another thread could restore what this one sets."""
    layer = library.internal_api, getattr(library, "threading_layer", None)
    is_per_thread = library.internal_api == "mkl" or layer == ("openblas", "openmp")
    # The number of the user's `with` blocks around this thread.
    blocks = getattr(threadpoolctl.CONTROLLING_THREAD_OWNERSHIP, "count", 0)
    return not is_per_thread and not blocks


def _cores() -> int:
    """The number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Controller(threadpoolctl.ThreadpoolController):  # type: ignore[misc]
    """Passes over Python's extension modules: none is a BLAS, and to resolve them all is slow."""

    def _make_controller_from_path(self, filepath: str) -> None:
        if not filepath.endswith(_EXTENSIONS):
            super()._make_controller_from_path(filepath)


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    return _Controller().select(user_api="blas")
