"""Time and memory for many observations in many groups."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pymc as pm

import conjmc
from benchmarks.measure import QUIET, Result, median_seconds, peak_bytes, target

OBSERVATIONS = 10_000_000
GROUPS = 1_000
TIME_LIMIT = 50
MEMORY_LIMIT = 4

# Adds a model of simulated observations to the context, and returns the observations.
type Case = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def normal_means(group: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    y = rng.normal(rng.normal(size=GROUPS)[group])
    mu = pm.Normal("mu", 0, 1, shape=GROUPS)
    pm.Normal("y", mu[group], 1, observed=y)
    return y


def normal_gamma(group: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    y = rng.normal(rng.normal(size=GROUPS)[group], rng.uniform(0.5, 2, GROUPS)[group])
    tau = pm.Gamma("tau", 2, 2, shape=GROUPS)
    mu = pm.Normal("mu", 0, tau=tau, shape=GROUPS)
    pm.Normal("y", mu[group], tau=tau[group], observed=y)
    return y


def poisson(group: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    y = rng.poisson(rng.gamma(2, size=GROUPS)[group])
    rate = pm.Gamma("rate", 2, 1, shape=GROUPS)
    pm.Poisson("y", rate[group], observed=y)
    return y


def bernoulli(group: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    y = rng.binomial(1, rng.beta(2, 2, GROUPS)[group])
    p = pm.Beta("p", 2, 2, shape=GROUPS)
    pm.Bernoulli("y", p[group], observed=y)
    return y


CASES: dict[str, Case] = {
    "Normal means": normal_means,
    "Normal-Gamma": normal_gamma,
    "Poisson": poisson,
    "Bernoulli": bernoulli,
}


def run(repeats: int) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    group = rng.integers(GROUPS, size=OBSERVATIONS)
    for name, case in CASES.items():
        with pm.Model() as model:
            y = case(group, rng)
        sample = partial(conjmc.sample, model=model, route="exact", random_seed=0, **QUIET)
        bincount = partial(np.bincount, group, weights=y.astype(float), minlength=GROUPS)

        # Tracing slows the call, so it has a run of its own, which also serves as the warm-up.
        peak, data = peak_bytes(sample), y.nbytes + group.nbytes
        seconds, baseline = median_seconds(sample, bincount, repeats=repeats)
        yield Result(
            f"{name}, time",
            f"{seconds:.2f} s",
            f"`np.bincount` {baseline:.3f} s",
            f"{seconds / baseline:.0f}x",
            target(f"within {TIME_LIMIT}x", seconds <= TIME_LIMIT * baseline),
        )
        yield Result(
            f"{name}, memory",
            f"{peak / 1e6:,.0f} MB",
            f"data {data / 1e6:,.0f} MB",
            f"{peak / data:.1f}x",
            target(f"under {MEMORY_LIMIT}x", peak < MEMORY_LIMIT * data),
        )
