"""A long chain of small updates, and a regression on Parquet files that a cluster reads."""

import gc
import resource
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
import pymc as pm

import conjmc
from benchmarks.measure import Result, median_seconds, target

UPDATES, BATCH, WINDOW = 100_000, 10, 10_000
ROWS, FILES, PREDICTORS = 100_000_000, 200, 10
GROUPS = 1_000
FEATURES = [f"x{i}" for i in range(PREDICTORS)]

type Data = dict[str, np.ndarray]


def regression(data: Data) -> pm.Model:
    with pm.Model(coords={"feature": FEATURES}) as model:
        X = pm.Data("X", data["X"], dims=("row", "feature"))
        tau = pm.Gamma("tau", 2, 2)
        a, b = pm.Normal("a", 0, tau=tau), pm.Normal("b", 0, tau=tau, dims="feature")
        pm.Normal("y", a + X @ b, tau=tau, observed=data["y"])
    return model


def multilevel(data: Data) -> pm.Model:
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu"), pm.HalfNormal("spread"), shape=GROUPS)
        pm.Normal("y", a[pm.Data("group", data["group"])], pm.HalfNormal("sd"), observed=data["y"])
    return model


def simulate_regression(count: int, rng: np.random.Generator) -> Data:
    X = rng.normal(size=(count, PREDICTORS))
    return {"X": X, "y": 1 + X @ np.linspace(-1, 1, PREDICTORS) + rng.normal(size=count)}


def simulate_groups(count: int, rng: np.random.Generator) -> Data:
    group = rng.integers(GROUPS, size=count)
    return {"group": group, "y": rng.normal(np.sin(group))}


def run_chain(repeats: int) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    yield from _chain("Regression", regression, simulate_regression(UPDATES * BATCH, rng))
    yield from _chain("1,000 groups", multilevel, simulate_groups(UPDATES * BATCH, rng))


def _chain(name: str, build: Callable[[Data], pm.Model], data: Data) -> Iterator[Result]:
    def batch(step: int) -> Data:
        return {key: x[step * BATCH : (step + 1) * BATCH] for key, x in data.items()}

    def windows(measure: Callable[[], float]) -> tuple[conjmc.Posterior, list[float]]:
        post, marks = start, [measure()]
        for step in range(1, UPDATES):
            post = post.update(batch(step))
            marks += [measure()] if (step + 1) % WINDOW == 0 else []
        return post, marks

    def memory() -> float:
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    start = conjmc.posterior(build(batch(UPDATES))).update(batch(0))
    post, times = windows(perf_counter)
    first, *_, last = each = np.diff(times) / WINDOW * 1e3
    yield Result(
        f"{name}, an update of {BATCH} rows",
        f"{last:.2f} ms in the last {WINDOW:,}",
        f"{first:.2f} ms in the first",
        f"{last / first:.2f}x",
        target("under 1 ms", each.max() < 1),
    )
    tracemalloc.start()
    held = windows(memory)[1]
    tracemalloc.stop()
    yield Result(
        f"{name}, memory held",
        f"{held[-1] / 1e3:,.0f} kB after {UPDATES:,}",
        f"{held[1] / 1e3:,.0f} kB after {WINDOW:,}",
        f"most {max(held) / 1e3:,.0f} kB",
        target("flat", max(held[6:]) < 2 * max(held[1:6])),
    )
    whole = conjmc.posterior(build(data))
    gaps = abs(post.mean() - whole.mean()) / whole.std()
    drift = max(float(gap.max()) for gap in gaps.values())
    evidence = abs(post.log_evidence / whole.log_evidence - 1)
    yield Result(
        f"{name}, drift after {UPDATES:,} updates",
        f"means {drift:.0e} sd apart",
        "one pass",
        f"log evidence {evidence:.0e} apart, relatively",
        target("none", drift < 1e-6 + 10 * whole.error and evidence < 1e-9),
    )


def run_cluster(repeats: int) -> Iterator[Result]:
    import dask.dataframe as dd
    from dask.distributed import Client, LocalCluster

    rng = np.random.default_rng(0)
    prior = conjmc.posterior(regression(simulate_regression(0, rng)))
    workers = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with tempfile.TemporaryDirectory() as folder:
        for part in range(FILES):
            data = simulate_regression(ROWS // FILES, rng)
            table = pd.DataFrame(data["X"], columns=FEATURES).assign(y=data["y"])
            table.to_parquet(Path(folder) / f"{part:03}.parquet")
        with LocalCluster(host="127.0.0.1", **workers) as cluster, Client(cluster) as client:
            frame = dd.read_parquet(folder)

            def update() -> None:
                post = prior.update({"X": frame[FEATURES], "y": frame["y"]})
                error = abs(post["b"].mean() - np.linspace(-1, 1, PREDICTORS)) / post["b"].std()
                assert error.max() < 5

            seconds, baseline = median_seconds(update, frame.sum().compute, repeats=repeats)
            peak = max(client.run(_peak_resident_bytes).values())
    case = f"{ROWS:,} x {PREDICTORS} from Parquet"
    yield Result(
        f"{case}, time",
        f"{seconds:.1f} s",
        f"reading and summing {baseline:.1f} s",
        f"{seconds / baseline:.2f}x",
        target("within 2x", seconds <= 2 * baseline),
    )
    yield Result(
        f"{case}, memory",
        f"{peak / 1e6:,.0f} MB a worker",
        "",
        "",
        target("under 1 GB", peak < 1e9),
    )


def _peak_resident_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts in kB
