"""Runs pieces of array work side by side. NumPy releases the interpreter's lock."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import threadpoolctl

_libraries = functools.cache(threadpoolctl.ThreadpoolController)


def in_chunks[Chunk, Result](
    function: Callable[[Chunk], Result], chunks: Sequence[Chunk]
) -> list[Result]:
    if len(chunks) < 2:
        return [function(chunk) for chunk in chunks]
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
    try:
        with _libraries().limit(limits=1, user_api="blas"):  # else the two kinds of thread compete
            return list(pool.map(function, chunks))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest
