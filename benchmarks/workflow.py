"""A fit, a posterior predictive and `az.loo`, as the first calls of a new process.

The clock starts when both libraries and ArviZ are imported and the model is built. PyMC runs once
with an empty compile cache, and then with the cache that this left. The target is for the latter.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import arviz as az
import numpy as np
import pymc as pm

import conjmc
from benchmarks.import_time import compile_conjmc
from benchmarks.measure import SETTINGS, Result, target

GOAL = 20
LIBRARIES = {"conjmc": conjmc, "pymc": pm}


def regression(rng: np.random.Generator) -> pm.Model:
    x = rng.normal(size=(100, 3))
    with pm.Model() as model:
        mean = pm.Normal("intercept", 0, 5) + pm.Data("x", x) @ pm.Normal("w", 0, 2, shape=3)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=rng.normal(1 + x.sum(1)))
    return model


def logistic_regression(rng: np.random.Generator) -> pm.Model:
    x = rng.normal(size=(200, 5))
    with pm.Model() as model:
        logit = pm.Normal("intercept", 0, 2) + pm.Data("x", x) @ pm.Normal("w", shape=5)
        pm.Bernoulli("y", logit_p=logit, observed=rng.logistic(x[:, 0]) > 0)
    return model


def eight_schools(_: np.random.Generator) -> pm.Model:
    effects, errors = [28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]
    with pm.Model() as model:
        theta = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
        pm.Normal("y", theta, errors, observed=effects)
    return model


def varying_intercepts(rng: np.random.Generator) -> pm.Model:
    group, x = rng.integers(30, size=500), rng.normal(size=500)
    y = rng.normal(rng.normal(1, 0.5, 30)[group] + 0.7 * x)
    with pm.Model() as model:
        level = pm.Normal("mu", 0, 5) + pm.HalfNormal("tau", 1) * pm.Normal("z", shape=30)
        mean = level[pm.Data("group", group)] + pm.Normal("slope", 0, 2) * pm.Data("x", x)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)
    return model


CASES = {
    "Regression, 100 rows": regression,
    "Logistic regression, 200 rows": logistic_regression,
    "Eight schools": eight_schools,
    "Varying intercepts, 500 rows": varying_intercepts,
}


def time_steps(case: str, name: str) -> list[float]:
    """The seconds of the fit, the predictive, the log likelihood and `az.loo`; then the elpd."""
    library, times = LIBRARIES[name], []
    with CASES[case](np.random.default_rng(0)):
        times.append(perf_counter())
        idata = library.sample(**SETTINGS)
        times.append(perf_counter())
        library.sample_posterior_predictive(
            idata, extend_inferencedata=True, random_seed=0, progressbar=False
        )
        times.append(perf_counter())
        library.compute_log_likelihood(idata, progressbar=False)
        times.append(perf_counter())
        elpd = az.loo(idata).elpd
    return [*np.diff([*times, perf_counter()]).tolist(), float(elpd)]


def in_new_process(case: str, name: str, cache: str) -> list[float]:
    flags = f"{os.environ.get('PYTENSOR_FLAGS', '')},base_compiledir={cache}"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.workflow", case, name],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTENSOR_FLAGS": flags, "NUMBA_CACHE_DIR": cache},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    return list(map(float, done.stdout.splitlines()[-1].split()))


def run(repeats: int) -> Iterator[Result]:
    compile_conjmc()
    for case in CASES:
        with TemporaryDirectory() as cache:
            cold = sum(in_new_process(case, "pymc", cache)[:-1])
            runs = np.array(
                [[in_new_process(case, x, cache) for x in LIBRARIES] for _ in range(repeats)]
            )
        medians, totals = np.median(runs, axis=0), np.median(runs[..., :-1].sum(-1), axis=0)
        ours, theirs = (
            f"{total:.2f} s ({' + '.join(f'{x:.2f}' for x in steps)}), elpd {elpd:.1f}"
            for total, (*steps, elpd) in zip(totals, medians, strict=True)
        )
        ratio, before_loo = totals[1] / totals[0], medians[:, :-2].sum(-1)
        yield Result(
            case,
            ours,
            f"PyMC, compile cache warm: {theirs}; empty: {cold:.1f} s",
            f"{ratio:.0f}x warm ({before_loo[1] / before_loo[0]:.0f}x before `az.loo`); "
            f"{cold / totals[0]:.0f}x empty",
            target(f"{GOAL}x warm", ratio >= GOAL),
        )


if __name__ == "__main__":
    print(*time_steps(*sys.argv[1:]))
