"""Every public call at three sizes, cold and warm, beside its fastest peer."""

import logging
import multiprocessing
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from time import perf_counter
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

import conjmc
from benchmarks import cases, jags
from benchmarks.measure import (
    QUIET,
    SETTINGS,
    Result,
    median_seconds,
    peak_bytes,
    smallest_ess,
    target,
)

type Call = Callable[[], Any]

LONG = 1.0  # seconds: such a call is repeated just once
MOST_GROWTH = 12  # "about ten times"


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
    return smallest_ess(xr.DataTree.from_dict({"posterior": idata["posterior"].ds[list(names)]}))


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


def _reading(name: str, groups: int, repeats: int) -> Timing:
    """Each timed call gets a posterior of its own, since one keeps what it has worked out."""
    case = cases.multilevel(groups)
    batch = {"y": case.data["y"], "X": case.data["X"], "g": case.data["g"] - 1}
    if name in ("explain", "posterior", "log_evidence"):
        return _time(partial(getattr(conjmc, name), case.model), repeats)[0]
    post = conjmc.posterior(case.model)
    fresh = [conjmc.posterior(case.model) for _ in range(repeats + 2)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "post.nc"
        if name == "load":
            post.save(path)
        calls = {
            "predictive": lambda: (
                fresh.pop().predictive("y", {"X": np.ones((5, 1)), "g": range(5)}).interval(0.9)
            ),
            "summary": lambda: fresh.pop().summary(),
            "update": lambda: post.update(batch),
            "save": lambda: post.save(path),
            "load": lambda: conjmc.load(path, case.model).log_evidence,
        }
        return _time(calls[name], repeats)[0]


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
    return measure(size, repeats)


def _apart(measure: Callable[[int, int], Any], sizes: Sequence[int], repeats: int) -> list[Any]:
    """Each size in a process of its own, which has done the imports and nothing else."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "conjmc.models.estimators.linear"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        return [pool.submit(_quietly, measure, size, repeats).result() for size in sizes]


def _figures(values: Sequence[float]) -> str:
    return " / ".join(f"{x:,.0f}" if x >= 10 else f"{x:.2g}" for x in values)


def _row(case: str, sizes: Sequence[int], timings: Sequence[Timing], beat: str = "") -> Result:
    """`beat` is the peer that must be slower."""
    warm, cold = (_figures([1e3 * getattr(t, key) for t in timings]) for key in ("warm", "cold"))
    ratios = {peer: [t.ratios[peer] for t in timings] for peer in timings[0].ratios}
    goals = []
    if len(timings) > 1:
        before, after = timings[-2:]
        growth = after.warm / before.warm, after.peak / before.peak
        grown = f"time {growth[0]:.1f}x, memory {growth[1]:.1f}x"
        goals.append(target(grown, max(growth) <= MOST_GROWTH))
    if beat:
        goals.append(
            target(f"beats {beat}", min(ratios[beat]) > 1)
            if beat in ratios
            else f"{beat} is absent: skipped"
        )
    return Result(
        case.format(" / ".join(f"{size:,}" for size in sizes)),
        f"{warm} ms; cold {cold}; {_figures([t.peak / 1e6 for t in timings])} MB",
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
    sizes = 8, 100, 1000
    for name in (
        "explain",
        "posterior",
        "log_evidence",
        "predictive",
        "summary",
        "update",
        "save",
        "load",
    ):
        yield _row(f"`{name}`, {{}} groups", sizes, _apart(partial(_reading, name), sizes, repeats))


def run_estimators(repeats: int) -> Iterator[Result]:
    for name in ("PPCA", "SupervisedPCA", "PLS", "CCA", "CategoricalPCA"):
        sizes = (30, 300, 3000) if name == "CategoricalPCA" else (100, 1000, 10_000)
        timings = _apart(partial(_estimating, name), sizes, repeats)
        for method in timings[0]:
            yield _row(f"`{name}.{method}`, {{}} rows", sizes, [own[method] for own in timings])


def run_jags(repeats: int) -> Iterator[Result]:
    ratios = []
    for case, build, size in (
        ("Beta-Bernoulli, {} rows", cases.coin, 200),
        ("Beta-Binomial, {} arms", cases.arms, 2),
        ("Gamma-Poisson, {} rates", cases.rates, 10),
        ("Dirichlet-Multinomial, {} categories", cases.poll, 3),
        ("Normal-Gamma, {} rows", cases.normal_gamma, 66),
        ("Normal-Wishart, {} rows", cases.normal_wishart, 100),
        ("Regression, {} rows", cases.regression, 30),
    ):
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
