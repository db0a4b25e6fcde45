"""Effective draws a second on small conjugate models, against nutpie."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pymc as pm

import conjmc
from benchmarks.measure import QUIET, Result, median_seconds, smallest_ess


def beta_binomial(rng: np.random.Generator) -> None:
    p = pm.Beta("p", 2, 5, shape=20)
    pm.Binomial("y", 50, p, observed=rng.binomial(50, rng.beta(2, 5, 20)))


def dirichlet_multinomial(rng: np.random.Generator) -> None:
    p = pm.Dirichlet("p", np.ones(10))
    pm.Multinomial("y", 100, p, observed=rng.multinomial(100, rng.dirichlet(np.ones(10)), 5))


def linear_regression(rng: np.random.Generator) -> None:
    x = rng.normal(size=(200, 10))
    tau = pm.Gamma("tau", 2, 2)
    w = pm.Normal("w", 0, tau=0.1 * tau, shape=10)
    pm.Normal("y", x @ w, tau=tau, observed=rng.normal(x @ rng.normal(size=10)))


CASES: dict[str, Callable[[np.random.Generator], None]] = {
    "Beta-Binomial, 20 groups": beta_binomial,
    "Dirichlet-Multinomial, 10 categories": dirichlet_multinomial,
    "Linear regression, 200 x 10": linear_regression,
}


def run(repeats: int) -> Iterator[Result]:
    for name, case in CASES.items():
        with pm.Model() as model:
            case(np.random.default_rng(0))
        settings = {"model": model, "chains": 4, "random_seed": 0, **QUIET}
        exact = partial(conjmc.sample, route="exact", **settings)
        nutpie = partial(
            pm.sample, nuts_sampler="nutpie", compute_convergence_checks=False, **settings
        )

        # The seed is fixed, so the warm-up's draws are those of the timed runs.
        exact_ess, nutpie_ess = smallest_ess(exact()), smallest_ess(nutpie())
        exact_seconds, nutpie_seconds = median_seconds(exact, nutpie, repeats=repeats)
        exact_rate, nutpie_rate = exact_ess / exact_seconds, nutpie_ess / nutpie_seconds
        yield Result(
            name,
            f"{exact_rate:,.0f} ESS/s ({exact_seconds:.3f} s)",
            f"nutpie {nutpie_rate:,.0f} ESS/s ({nutpie_seconds:.2f} s)",
            f"{exact_rate / nutpie_rate:.0f}x",
        )
