"""Runs pieces of array work side by side. NumPy releases the interpreter's lock while it computes."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor


def in_chunks[Chunk, Result](
    function: Callable[[Chunk], Result], chunks: Sequence[Chunk]
) -> list[Result]:
    if len(chunks) < 2:
        return [function(chunk) for chunk in chunks]
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 4))
    try:
        return list(pool.map(function, chunks))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest
