"""What conjmc adds to `pm.sample` on a model that it cannot solve."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pymc as pm
from scipy.special import expit

import conjmc
from benchmarks.measure import QUIET, Result, median_seconds, target

ROWS = 1_000
PREDICTORS = 10
LIMIT = 0.05


def logistic_regression(rng: np.random.Generator) -> pm.Model:
    x = rng.normal(size=(ROWS, PREDICTORS))
    y = rng.binomial(1, expit(x @ rng.normal(0, 0.5, PREDICTORS)))
    with pm.Model() as model:
        intercept = pm.Normal("intercept", 0, 2)
        w = pm.Normal("w", 0, 1, shape=PREDICTORS)
        pm.Bernoulli("y", logit_p=intercept + x @ w, observed=y)
    return model


def logistic_hierarchy(rng: np.random.Generator) -> pm.Model:
    group = rng.integers(30, size=ROWS)
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mu"), pm.HalfNormal("spread"), shape=30)
        pm.Bernoulli("y", logit_p=effect[group], observed=rng.logistic(np.sin(group)) > 0)
    return model


def lasso(rng: np.random.Generator) -> pm.Model:
    """Its funnel shows only in the search for a mode."""
    x = rng.normal(size=(100, PREDICTORS))
    with pm.Model() as model:
        w = pm.Laplace("w", 0, pm.HalfCauchy("spread", 1), shape=PREDICTORS)
        mean = pm.Normal("intercept") + x @ w
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=rng.normal(size=100))
    return model


CASES = {
    "Logistic regression": logistic_regression,
    "Logistic hierarchy": logistic_hierarchy,
    "Centred lasso on noise": lasso,
}


def run(repeats: int) -> Iterator[Result]:
    for name, build in CASES.items():
        model = build(np.random.default_rng(0))
        settings = {"model": model, "chains": 4, "random_seed": 0, **QUIET}
        # No `route=`, which could skip the analysis whose cost is being measured.
        ours, theirs = partial(conjmc.sample, **settings), partial(pm.sample, **settings)
        if (route := ours().posterior.attrs["conjmc_route"]) != "mcmc":
            raise RuntimeError(f"{name} takes the {route} route")

        seconds, baseline = median_seconds(ours, theirs, repeats=repeats)
        overhead = seconds / baseline - 1
        yield Result(
            name,
            f"{seconds:.2f} s",
            f"`pm.sample` {baseline:.2f} s",
            f"{overhead:+.1%}",
            target(f"within {LIMIT:.0%}", overhead <= LIMIT),
        )
