"""Every public call at three sizes, cold and warm, beside its fastest peer."""

import gc
import logging
import multiprocessing
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from statistics import geometric_mean
from time import perf_counter
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

import conjmc
from benchmarks import calls, cases, jags
from benchmarks.calls import Call
from benchmarks.measure import (
    QUIET,
    SETTINGS,
    Result,
    median_seconds,
    peak_bytes,
    smallest_ess,
    target,
)

LONG = 1.0  # seconds: such a call is repeated just once
MOST_GROWTH = 12  # "about ten times"
FIRST_CALL = 0.03  # seconds, on these:
SMALL_CONJUGATE = (
    ("Beta-Bernoulli, {} rows", cases.coin, 200),
    ("Beta-Binomial, {} arms", cases.arms, 2),
    ("Gamma-Poisson, {} rates", cases.rates, 10),
    ("Dirichlet-Multinomial, {} categories", cases.poll, 3),
    ("Normal-Gamma, {} rows", cases.normal_gamma, 66),
    ("Normal-Wishart, {} rows", cases.normal_wishart, 100),
    ("Regression, {} rows", cases.regression, 30),
)


@dataclass(frozen=True)
class Timing:
    """Seconds and bytes. `ratios` has conjmc's speed over each peer's."""

    cold: float
    warm: float
    peak: int
    ratios: dict[str, float] = field(default_factory=dict)


def _time(call: Call, repeats: int) -> tuple[Timing, Any]:
    start = perf_counter()
    result = call()
    cold = perf_counter() - start
    return Timing(cold, _warm(call, repeats if cold < LONG else 1), peak_bytes(call)), result


def _warm(call: Call, repeats: int) -> float:
    return median_seconds(call, repeats=repeats)[0]


def _ess(idata: xr.DataTree, names: Sequence[str]) -> float:
    return smallest_ess(
        xr.DataTree.from_dict({"posterior": idata["posterior"].dataset[list(names)]})
    )


def _sampling(route: str, build: cases.Builder, nutpie: bool, size: int, repeats: int) -> Timing:
    case = build(size)
    settings = {"model": case.model, **SETTINGS}
    timing, idata = _time(partial(conjmc.sample, **settings), repeats)
    if (taken := idata["posterior"].attrs["conjmc_route"]) != route:
        raise RuntimeError(f"the model took the {taken} route, not {route}")
    rate = _ess(idata, case.watched) / timing.warm
    if nutpie:
        peer = partial(
            pm.sample, nuts_sampler="nutpie", compute_convergence_checks=False, **settings
        )
        peer(draws=5, tune=5)  # fills the compile cache
        start = perf_counter()
        idata = peer()
        timing.ratios["nutpie"] = rate * (perf_counter() - start) / _ess(idata, case.watched)
    if jags.is_installed():
        runs = [jags.sample(case.bugs, case.data, case.watched)]
        runs += [
            jags.sample(case.bugs, case.data, case.watched)
            for _ in range(repeats - 1)
            if runs[0][0] < LONG
        ]
        timing.ratios["JAGS"] = rate * np.median([s for s, _ in runs]) / smallest_ess(runs[0][1])
    return timing


def _calling(table: str, name: str, size: int, repeats: int) -> Timing:
    """Each timed call is prepared anew, and none is repeated for longer than `LONG` in all."""
    with tempfile.TemporaryDirectory() as folder:
        prepare = partial(getattr(calls, table)[name], calls.Setting(size, folder))
        seconds, start = list[float](), perf_counter()
        while len(seconds) < 2 or (len(seconds) <= repeats and perf_counter() - start < LONG):
            seconds.append(_warm(prepare(), 1))
        peak = peak_bytes(prepare()) if seconds[-1] < LONG else 0  # tracing slows it severalfold
    return Timing(seconds[0], float(np.median(seconds[1:])), peak)


def _estimating(name: str, rows: int, repeats: int) -> dict[str, Timing]:
    from sklearn import cross_decomposition, decomposition, impute

    rng = np.random.default_rng(0)
    table = rng.normal(rng.normal(size=(rows, 3)) @ rng.normal(size=(3, 13)), 0.5)
    X, y = table[:, :10], None if name in ("PPCA", "CategoricalPCA") else table[:, 10:]
    X = np.digitize(X, [-1, 1]).astype(float) if name == "CategoricalPCA" else X
    gappy = np.where(rng.random(X.shape) < 0.1, np.nan, X)
    counts, peer = {
        "PPCA": ((3,), decomposition.FactorAnalysis(3)),
        "SupervisedPCA": ((3,), cross_decomposition.PLSRegression(3)),
        "PLS": ((2, 1), cross_decomposition.PLSRegression(3)),
        "CCA": ((2, 1), cross_decomposition.CCA(2)),
        "CategoricalPCA": ((2,), None),
    }[name]
    quiet = {"progressbar": False} if name == "CategoricalPCA" else {}
    own = getattr(conjmc.models, name)(*counts, random_state=0, **quiet)
    arguments = {
        "fit": (X, y),
        "transform": (X,),
        "predict": (X,),
        "predict_proba": (X,),
        "impute": (gappy,),
    }
    timings = {}
    for method in (method for method in arguments if hasattr(own, method)):
        timings[method], _ = _time(partial(getattr(own, method), *arguments[method]), repeats)
        other = impute.IterativeImputer().fit(X) if peer and method == "impute" else peer
        if call := getattr(other, "transform" if method == "impute" else method, None):
            seconds = _warm(partial(call, *arguments[method]), repeats + 1)
            timings[method].ratios[type(other).__name__] = seconds / timings[method].warm
    return timings


def _quietly(measure: Callable[[int, int], Any], size: int, repeats: int) -> Any:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    gc.get_referents(*gc.get_objects())  # copies the parent's pages, which a user's process owns
    return measure(size, repeats)


def _apart(measure: Callable[[int, int], Any], sizes: Sequence[int], repeats: int) -> list[Any]:
    """Each size in a process of its own, which has only imported PyMC and conjmc."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        return [pool.submit(_quietly, measure, size, repeats).result() for size in sizes]


def _figures(values: Sequence[float]) -> str:
    return " / ".join(f"{x:,.0f}" if x >= 10 else f"{x:.2g}" for x in values)


def _row(case: str, sizes: Sequence[int], timings: Sequence[Timing], beat: str = "") -> Result:
    """`beat` is the peer that must be slower."""
    warm, cold = (_figures([1e3 * getattr(t, key) for t in timings]) for key in ("warm", "cold"))
    ratios = {peer: [t.ratios[peer] for t in timings] for peer in timings[0].ratios}
    memory = " / ".join(_figures([t.peak / 1e6]) if t.peak else "untraced" for t in timings)
    goals = []
    if len(timings) > 1:
        before, after = timings[-2:]
        growth = {"time": after.warm / before.warm}
        if before.peak and after.peak:
            growth["memory"] = after.peak / before.peak
        grown = ", ".join(f"{what} {factor:.1f}x" for what, factor in growth.items())
        goals.append(target(grown, max(growth.values()) <= MOST_GROWTH))
    if beat:
        goals.append(
            target(f"beats {beat}", min(ratios[beat]) > 1)
            if beat in ratios
            else f"{beat} is absent: skipped"
        )
    return Result(
        case.format(" / ".join(f"{size:,}" for size in sizes)),
        f"{warm} ms; cold {cold}; {memory} MB",
        "; ".join(ratios),
        "; ".join(f"{_figures(own)}x" for own in ratios.values()),
        "; ".join(goals),
    )


def run_routes(repeats: int) -> Iterator[Result]:
    for route, case, build, sizes in (
        ("exact", "regression on {} rows", cases.regression, (30, 1000, 10_000)),
        ("quadrature", "{} groups", cases.multilevel, (8, 100, 1000)),
        ("collapsed", "4 terms in {} groups", partial(cases.multilevel, terms=4), (8, 30, 300)),
        ("gibbs", "2 factors of {} rows", cases.factors, (30, 100, 1000)),
        ("mcmc", "50 saturating effects on {} rows", cases.saturating, (50, 500, 5000)),
    ):
        timings = _apart(partial(_sampling, route, build, True), sizes, repeats)
        yield _row(f"`sample`, {route}: {case}", sizes, timings, "JAGS")


def run_calls(repeats: int) -> Iterator[Result]:
    if untimed := calls.untimed():
        raise RuntimeError(f"no benchmark calls {', '.join(sorted(untimed))}")
    for case, build, size in SMALL_CONJUGATE:
        runs = _apart(partial(_alone, build), [size] * repeats, 1)
        cold, warm = np.median([(run.cold, run.warm) for run in runs], axis=0)
        row = _row(f"`sample`, {case}", [size], [Timing(cold, warm, runs[0].peak)])
        yield row._replace(target=target(f"cold in {1e3 * FIRST_CALL:g} ms", cold <= FIRST_CALL))
    for table, unit in (("ON_GROUPS", "groups"), ("ON_ARMS", "arms")):
        for name in getattr(calls, table):
            sizes = (2, 8, 80) if name in ("calibrate", "validate") else (8, 100, 1000)
            timings = _apart(partial(_calling, table, name), sizes, repeats)
            yield _row(f"`{name}`, {{}} {unit}", sizes, timings)


def run_estimators(repeats: int) -> Iterator[Result]:
    for name in ("PPCA", "SupervisedPCA", "PLS", "CCA", "CategoricalPCA"):
        sizes = (30, 300, 3000) if name == "CategoricalPCA" else (100, 1000, 10_000)
        timings = _apart(partial(_estimating, name), sizes, repeats)
        for method in timings[0]:
            yield _row(f"`{name}.{method}`, {{}} rows", sizes, [own[method] for own in timings])


def run_jags(repeats: int) -> Iterator[Result]:
    ratios = []
    for case, build, size in SMALL_CONJUGATE:
        timings = _apart(partial(_sampling, "exact", build, False), [size], 3 * repeats)
        ratios += timings[0].ratios.values()
        yield _row(case, [size], timings, "JAGS")
    if ratios:
        mean = geometric_mean(ratios)
        yield Result("Geometric mean", "", "JAGS", f"{mean:.1f}x", target("2x", mean >= 2))


def _alone(build: Callable[[int], Any], size: int, repeats: int) -> Timing:
    model = built.model if isinstance(built := build(size), cases.Case) else built
    return _time(partial(conjmc.sample, model=model, random_seed=0, **QUIET), repeats)[0]


def run_growth(repeats: int) -> Iterator[Result]:
    for case, build, sizes in (
        ("Regression on {} rows", cases.regression, (100_000, 1_000_000)),
        ("Regression on {} columns", partial(cases.regression, 2000), (50, 500)),
        ("{} arms", cases.arms, (500, 5000)),
        ("{} groups", cases.multilevel, (1000, 10_000)),
        ("2 factors of {} columns", partial(cases.factors, 200), (20, 200)),
        ("{} separate variables", cases.separate, (30, 300)),
        ("{} variables in one sum", cases.summed, (30, 300)),
        ("{} observed variables", cases.observed_apart, (30, 300)),
    ):
        yield _row(case, sizes, _apart(partial(_alone, build), sizes, repeats))
