"""What conjmc adds to `pm.sample` on a model that it cannot solve."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pymc as pm

import conjmc
from benchmarks.measure import SETTINGS, Result, median_seconds, target

ROWS = 1_000
PREDICTORS, GROUPS = 10, 50
LIMIT = 0.05


def saturating_effects(rng: np.random.Generator) -> pm.Model:
    """Too many unknowns to propose at once, with neither a Gaussian prior nor a linear mean."""
    group = rng.integers(GROUPS, size=ROWS)
    with pm.Model() as model:
        mean = pm.math.tanh(pm.Gumbel("effect", 0, 1, shape=GROUPS))[group]
        pm.Logistic("y", mean, pm.HalfNormal("sigma"), observed=rng.logistic(np.sin(group) / 2))
    return model


def lasso(rng: np.random.Generator) -> pm.Model:
    """Its funnel shows only in the search for a mode."""
    x = rng.normal(size=(100, PREDICTORS))
    with pm.Model() as model:
        w = pm.Laplace("w", 0, pm.HalfCauchy("spread", 1), shape=PREDICTORS)
        mean = pm.Normal("intercept") + x @ w
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=rng.normal(size=100))
    return model


CASES = {"Saturating effects": saturating_effects, "Centred lasso on noise": lasso}


def run(repeats: int) -> Iterator[Result]:
    for name, build in CASES.items():
        model = build(np.random.default_rng(0))
        settings = {"model": model, **SETTINGS}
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
