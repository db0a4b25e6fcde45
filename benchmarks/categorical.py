"""Categorical PCA of a long table: time, memory, and their growth with the rows."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.measure import Result, median_seconds, peak_bytes, target
from conjmc import models

ROW_COUNTS = (1_000, 10_000)
N_COLUMNS, N_LEVELS, N_COMPONENTS = 30, 5, 2


def simulate(n_rows: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(N_COMPONENTS, N_COLUMNS, N_LEVELS))
    logits = np.tensordot(rng.normal(size=(n_rows, N_COMPONENTS)), loadings, axes=1)
    return np.argmax(logits + rng.gumbel(size=logits.shape), axis=2)


def run(repeats: int) -> Iterator[Result]:
    """The fits are long, so each is timed once; `transform` is timed `repeats` times."""
    short, long = ROW_COUNTS
    estimator = models.CategoricalPCA(N_COMPONENTS, progressbar=False, random_state=0)
    tables = [simulate(n_rows) for n_rows in ROW_COUNTS]
    fits = [partial(estimator.fit, table) for table in tables]
    peaks = [peak_bytes(fit) for fit in fits]  # apart from the timing, which tracing would slow
    seconds = median_seconds(*fits, repeats=1)
    shape = f"{long:,} x {N_COLUMNS} x {N_LEVELS} levels"
    yield Result(
        f"`CategoricalPCA({N_COMPONENTS}).fit`, {shape}, time",
        f"{seconds[1]:.0f} s",
        f"{short:,} rows {seconds[0]:.1f} s",
        f"{seconds[1] / seconds[0]:.1f}x for {long / short:.0f}x the rows",
        target(
            "under 2 minutes, at most linear",
            seconds[1] < 120 and seconds[1] / seconds[0] <= 1.2 * long / short,
        ),
    )
    yield Result(
        f"`CategoricalPCA({N_COMPONENTS}).fit`, {shape}, memory",
        f"{peaks[1] / 1e6:,.0f} MB",
        f"{short:,} rows {peaks[0] / 1e6:,.0f} MB",
        f"{peaks[1] / peaks[0]:.1f}x",
        target("under 2 GB", peaks[1] < 2e9),
    )
    [transform] = median_seconds(partial(estimator.transform, tables[1]), repeats=repeats)
    yield Result(
        f"`CategoricalPCA({N_COMPONENTS}).transform`, {shape}",
        f"{transform:.1f} s",
        f"`fit` {seconds[1]:.0f} s",
        f"{transform / seconds[1]:.2f}x",
    )
