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


def run(repeats: int) -> Iterator[Result]:
    model = logistic_regression(np.random.default_rng(0))
    settings = {"model": model, "chains": 4, "random_seed": 0, **QUIET}
    # No `route=`, which could skip the analysis whose cost is being measured.
    ours, theirs = partial(conjmc.sample, **settings), partial(pm.sample, **settings)
    warm_up = ours()
    if (route := warm_up.posterior.attrs["conjmc_route"]) != "mcmc":
        raise RuntimeError(f"the fallback benchmark's model takes the {route} route")

    seconds, baseline = median_seconds(ours, theirs, repeats=repeats)
    overhead = seconds / baseline - 1
    yield Result(
        "Logistic regression",
        f"{seconds:.2f} s",
        f"`pm.sample` {baseline:.2f} s",
        f"{overhead:+.1%}",
        target(f"within {LIMIT:.0%}", overhead <= LIMIT),
    )
