"""Effective draws a second on small models, against nutpie."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pymc as pm

import conjmc
from benchmarks.measure import SETTINGS, Result, median_seconds, smallest_ess, target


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


def robust_regression(rng: np.random.Generator, known_nu: bool) -> None:
    x = rng.normal(size=(500, 10))
    y = x @ rng.normal(size=10) + rng.standard_t(4, 500)
    nu = 4 if known_nu else pm.Gamma("nu", 2, 0.1)
    mean = pm.Normal("intercept", 0, 5) + x @ pm.Normal("w", 0, 2, shape=10)
    pm.StudentT("y", nu=nu, mu=mean, sigma=pm.HalfNormal("sigma", 2), observed=y)


def robust_hierarchy(rng: np.random.Generator) -> None:
    group = rng.integers(80, size=900)
    y = rng.normal(0, 0.5, 80)[group] + rng.standard_t(4, 900)
    effect = pm.Normal("effect", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 1), shape=80)
    nu, sigma = pm.Gamma("nu", 2, 0.1), pm.HalfNormal("sigma", 2)
    pm.StudentT("y", nu=nu, mu=effect[group], sigma=sigma, observed=y)


# name: (what adds the model to the context, the ratio to reach)
CASES: dict[str, tuple[Callable[[np.random.Generator], None], int | None]] = {
    "Beta-Binomial, 20 groups": (beta_binomial, None),
    "Dirichlet-Multinomial, 10 categories": (dirichlet_multinomial, None),
    "Linear regression, 200 x 10": (linear_regression, None),
    "Student-t regression, 500 x 10": (partial(robust_regression, known_nu=True), 5),
    "The same, nu unknown": (partial(robust_regression, known_nu=False), 5),
    "Student-t hierarchy, 900 rows in 80 groups": (robust_hierarchy, 1),
}


def run(repeats: int) -> Iterator[Result]:
    for name, (case, goal) in CASES.items():
        with pm.Model() as model:
            case(np.random.default_rng(0))
        settings = {"model": model, **SETTINGS}
        ours = partial(conjmc.sample, **settings)
        nutpie = partial(
            pm.sample, nuts_sampler="nutpie", compute_convergence_checks=False, **settings
        )

        # The seed is fixed, so the warm-up's draws are those of the timed runs.
        own_ess, nutpie_ess = smallest_ess(ours()), smallest_ess(nutpie())
        own_seconds, nutpie_seconds = median_seconds(ours, nutpie, repeats=repeats)
        own_rate, nutpie_rate = own_ess / own_seconds, nutpie_ess / nutpie_seconds
        yield Result(
            name,
            f"{own_rate:,.0f} ESS/s ({own_seconds:.3f} s)",
            f"nutpie {nutpie_rate:,.0f} ESS/s ({nutpie_seconds:.2f} s)",
            f"{own_rate / nutpie_rate:,.1f}x",
            target(f"{goal}x", own_rate >= goal * nutpie_rate) if goal else "",
        )
