"""A fit, a posterior predictive and `az.loo`, as the first calls of a new process."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import arviz as az
import numpy as np
import pymc as pm

import conjmc
from benchmarks.import_time import compile_conjmc
from benchmarks.measure import QUIET, Result, target

GOAL = 20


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
    """The seconds of the fit, the predictive, the log likelihood and `az.loo`, after imports."""
    library, times = {"conjmc": conjmc, "pymc": pm}[name], []
    with CASES[case](np.random.default_rng(0)):
        times.append(perf_counter())
        idata = library.sample(chains=4, cores=2, random_seed=0, **QUIET)
        times.append(perf_counter())
        library.sample_posterior_predictive(
            idata, extend_inferencedata=True, random_seed=0, progressbar=False
        )
        times.append(perf_counter())
        library.compute_log_likelihood(idata, progressbar=False)
        times.append(perf_counter())
        az.loo(idata)
    return np.diff([*times, perf_counter()]).tolist()


def in_new_process(case: str, name: str) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.workflow", case, name]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return list(map(float, done.stdout.splitlines()[-1].split()))


def run(repeats: int) -> Iterator[Result]:
    compile_conjmc()
    for case in CASES:
        in_new_process(case, "pymc")  # fills the compile cache on disk
        runs = [[in_new_process(case, x) for x in ("conjmc", "pymc")] for _ in range(repeats)]
        steps, totals = np.median(runs, axis=0), np.median(np.sum(runs, axis=2), axis=0)
        ours, theirs = (
            f"{total:.2f} s ({' + '.join(f'{x:.2f}' for x in each)})"
            for total, each in zip(totals, steps, strict=True)
        )
        ratio = totals[1] / totals[0]
        yield Result(
            case, ours, f"PyMC {theirs}", f"{ratio:.0f}x", target(f"{GOAL}x", ratio >= GOAL)
        )


if __name__ == "__main__":
    print(*time_steps(*sys.argv[1:]))
