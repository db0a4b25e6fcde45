"""The forty models beside nutpie. A gain is a ratio of effective draws per second.

conjmc's first call and its second are both set against nutpie with a warm compile cache. Where
nutpie cannot run, for a discrete unknown, PyMC's own samplers do.

`python -m benchmarks.gallery.comparison NAME ...` runs some of the models.
"""

import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median
from time import perf_counter
from types import ModuleType
from unittest.mock import patch

import arviz as az
import numpy as np
import pymc as pm
import threadpoolctl
import xarray as xr

from benchmarks.gallery.fresh import Timed, timed
from benchmarks.gallery.registry import Writer, build, writers
from benchmarks.measure import SETTINGS, Result, smallest_ess, target

SHARE = 0.85
MOST_ERRORS = 5  # between two means, of which the models have about a thousand
LEAST_ESS = 40  # below it a standard error means nothing


def with_conjmc(write: Writer) -> Timed:
    """The server has run nothing, so is safe to fork."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pymc", "conjmc"])
    # A new process would first import the main module, and with it ArviZ, which conjmc may need.
    with (
        patch.dict(sys.modules, __main__=ModuleType("__main__")),
        ProcessPoolExecutor(1, context) as pool,
    ):
        return pool.submit(timed, write).result()


def with_pymc(write: Writer) -> tuple[str, float, xr.Dataset]:
    """The sampler's name, its seconds, and its draws of the free variables."""
    model, var_names = build(write)
    settings = {"var_names": var_names, "compute_convergence_checks": False, **SETTINGS}
    name = "PyMC" if model.discrete_value_vars else "nutpie"
    sample = partial(pm.sample, model=model, nuts_sampler=name.lower(), **settings)
    sample(draws=4, tune=1)  # fills the compile cache
    start = perf_counter()
    with threadpoolctl.threadpool_limits(1, "blas"):  # more only stall its chains
        posterior = sample()["posterior"].to_dataset()
    return name, perf_counter() - start, posterior[[x.name for x in model.free_RVs]]


def largest_gap(ours: xr.Dataset, theirs: xr.Dataset) -> tuple[float, str]:
    """Between two posterior means, in Monte Carlo standard errors, and the variable that has it."""
    gaps = {}
    for name in map(str, ours):
        pair = [x[name].astype(float) for x in (ours, theirs)]
        first, second = (x.mean(("chain", "draw")).values for x in pair)
        error = np.hypot(*(az.mcse(x.to_dataset())[name].values for x in pair))
        gaps[name] = float(np.max(np.abs(first - second) / np.fmax(error, 1e-12)))
    return max((gap, name) for name, gap in gaps.items())


def _ess(draws: xr.Dataset) -> float:
    return smallest_ess(xr.DataTree.from_dict({"posterior": draws}))


def run(repeats: int, names: Sequence[str] = ()) -> Iterator[Result]:
    """Each run is made once, whatever `repeats` is. A model on the `mcmc` route counts as 1x."""
    models = writers()
    gains, ratios = [], []  # of each model on a fast route: on a first call, and warm
    for name in (names := names or list(models)):
        route, first, warm, draws = with_conjmc(models[name])
        if draws is None:
            yield Result(name, f"mcmc, decided in {first:.2f} s", "the same sampler", "1x")
            continue
        peer, seconds, peer_draws = with_pymc(models[name])
        ess, peer_ess = _ess(draws), _ess(peer_draws)
        ratios.append((seconds / first, seconds / warm))
        gains.append([ratio * ess / peer_ess for ratio in ratios[-1]])
        gap, variable = largest_gap(draws, peer_draws)
        verdict = target(f"means agree ({gap:.1f} errors in `{variable}`)", gap < MOST_ERRORS)
        yield Result(
            name,
            f"{route}: {first:.2f} s first, {warm:.2f} s warm, ESS {ess:,.0f}",
            f"{peer} {seconds:.1f} s, ESS {peer_ess:,.0f}",
            "{:,.1f}x first, {:,.1f}x warm".format(*gains[-1]),
            verdict if peer_ess > LEAST_ESS else f"not compared, as {peer} did not converge",
        )
    share, rest = len(gains) / len(names), [(1.0, 1.0)] * (len(names) - len(gains))
    met = target(f"{SHARE:.0%}", share >= SHARE)
    yield Result("On a fast route", f"{len(gains)} of {len(names)}", "", f"{share:.1%}", met)
    for case, pairs in {
        "Median gain, all models": gains + rest,
        "Median gain, those on a fast route": gains,
        "Median gain by the clock alone, all models": ratios + rest,
    }.items():
        if pairs:
            medians = map(median, zip(*pairs, strict=True))
            yield Result(case, "", "", "{:,.1f}x first, {:,.1f}x warm".format(*medians))
    quicker = [sum(pair[k] > 1 for pair in ratios) for k in range(2)]
    yield Result("Quicker by the clock", "", "", "{} first, {} warm".format(*quicker))


if __name__ == "__main__":
    for result in run(1, sys.argv[1:]):
        print(" | ".join(result), flush=True)
