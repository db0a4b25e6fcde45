"""What the benchmarks share."""

import os
import tracemalloc
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import NamedTuple

import xarray as xr

QUIET = {"progressbar": False, "quiet": True}
# By default `pm.sample` uses only half the cores, where conjmc uses all.
SETTINGS = {"chains": 4, "cores": os.cpu_count(), "random_seed": 0, **QUIET}


class Result(NamedTuple):
    """A row of the table."""

    case: str
    conjmc: str
    baseline: str
    comparison: str
    target: str = ""


def target(description: str, met: bool) -> str:
    return f"{description}: {'met' if met else '**missed**'}"


def median_seconds(*calls: Callable[[], object], repeats: int) -> list[float]:
    """Time each call. They take turns, in alternating order, so that drift hits all alike."""
    seconds: list[list[float]] = [[] for _ in calls]
    turns = list(zip(calls, seconds, strict=True))
    for _ in range(repeats):
        for call, times in turns:
            start = perf_counter()
            call()
            times.append(perf_counter() - start)
        turns.reverse()
    return [median(times) for times in seconds]


def peak_bytes(call: Callable[[], object]) -> int:
    """The most memory that `call` holds at once, beyond what was allocated before it."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def smallest_ess(idata: xr.DataTree) -> float:
    """The bulk ESS of the worst element, counted as no more than the number of draws."""
    import arviz as az  # only now, as a first call must not find it loaded

    draws = idata["posterior"].sizes["chain"] * idata["posterior"].sizes["draw"]
    sizes = az.ess(idata, method="bulk").data_vars.values()
    return min(draws, *(float(ess.min()) for ess in sizes))
