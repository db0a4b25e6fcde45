"""The latent models beside scikit-learn and nutpie: time and memory."""

from collections.abc import Iterator
from functools import partial
from time import perf_counter

import numpy as np
import pymc as pm
import xarray as xr
from sklearn import decomposition

import conjmc
from benchmarks.measure import (
    SETTINGS,
    Result,
    median_seconds,
    peak_bytes,
    smallest_ess,
    target,
)
from conjmc import models

LONG_SHAPE = (1_000_000, 100)
GAPPY_SHAPE = (5_000, 50)
# nutpie runs this many warm-up and kept draws a chain, where its default is 1,000 of each.
NUTPIE_DRAWS = 100


def simulate(shape: tuple[int, int], n_components: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    table = rng.normal(size=shape)
    table += rng.normal(size=(shape[0], n_components)) @ rng.normal(size=(n_components, shape[1]))
    return table


def with_gaps(table: np.ndarray) -> np.ndarray:
    return np.where(np.random.default_rng(0).random(table.shape) < 0.2, np.nan, table)


def long_table(repeats: int) -> Iterator[Result]:
    table = simulate(LONG_SHAPE, 10)
    case = "`PPCA(10).fit`, {:,} x {}".format(*LONG_SHAPE)
    ours = partial(models.PPCA(10, random_state=0).fit, table)
    theirs = partial(decomposition.FactorAnalysis(10).fit, table)
    peak = peak_bytes(ours)
    seconds, baseline = median_seconds(ours, theirs, repeats=repeats)
    yield Result(
        f"{case}, time",
        f"{seconds:.1f} s",
        f"`FactorAnalysis` {baseline:.1f} s",
        f"{seconds / baseline:.2f}x",
        target("within 0.5x", seconds <= baseline / 2),
    )
    yield Result(
        f"{case}, memory",
        f"{peak / 1e6:,.0f} MB",
        f"data {table.nbytes / 1e6:,.0f} MB",
        f"{peak / table.nbytes:.1f}x",
        target("under 3x", peak < 3 * table.nbytes),
    )


def invariants(idata: xr.DataTree) -> xr.DataTree:
    """The offsets, the noise and every entry of W Wᵀ, none of which a rotation changes."""
    draws = idata["posterior"].to_dataset()
    products = xr.dot(draws["w"], draws["w"].rename(feature="other"), dim="component")
    return xr.DataTree.from_dict({"posterior": draws[["mu", "sigma"]].assign(products=products)})


def gappy_table() -> Iterator[Result]:
    model = models.ppca(with_gaps(simulate(GAPPY_SHAPE, 5)), 5)
    names = ["w", "mu", "sigma"]
    settings = {"model": model, "var_names": names, **SETTINGS}
    nutpie = partial(pm.sample, nuts_sampler="nutpie", compute_convergence_checks=False, **settings)
    nutpie(draws=2, tune=2)  # fills the compile cache
    start = perf_counter()
    idata = conjmc.sample(route="gibbs", **settings)
    middle = perf_counter()
    nutpie(draws=NUTPIE_DRAWS, tune=NUTPIE_DRAWS)
    seconds = middle - start, perf_counter() - middle
    # So short a run does not converge, so every draw of nutpie's is counted as effective.
    rates = smallest_ess(invariants(idata)) / seconds[0], 4 * NUTPIE_DRAWS / seconds[1]
    texts = [f"{r:,.1f} ESS/s ({t:.1f} s)" for r, t in zip(rates, seconds, strict=True)]
    yield Result(
        "`ppca`, {:,} x {}, 20% of cells missing".format(*GAPPY_SHAPE),
        texts[0],
        f"nutpie {texts[1]}, shortened to {NUTPIE_DRAWS} draws",
        f"{rates[0] / rates[1]:.0f}x",
        target("5x", rates[0] >= 5 * rates[1]),
    )


def run(repeats: int) -> Iterator[Result]:
    """Only the long table is fitted `repeats` times."""
    yield from long_table(repeats)
    yield from gappy_table()
