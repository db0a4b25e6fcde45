"""Whether conjmc is ever slower by the clock: on models that it hands over, or solves slowly."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pymc as pm

import conjmc
from benchmarks.measure import SETTINGS, Result, median_seconds, target

SHARE, SECONDS = 0.05, 0.2  # that conjmc may add to `pm.sample`, whichever is more


def quantile_regression(rng: np.random.Generator) -> None:
    """Each row puts a kink in the density, which a grid converges on slowly."""
    x = rng.normal(size=500)
    mean = pm.Normal("intercept", 0, 10) + pm.Normal("slope", 0, 10) * x
    pm.AsymmetricLaplace("y", mu=mean, b=pm.HalfNormal("b", 5), q=0.9, observed=rng.normal(1 + x))


def normal_switchpoint(rng: np.random.Generator) -> None:
    time = np.arange(150)
    side = time < pm.DiscreteUniform("switch", 0, time[-1])
    mean, sigma = pm.Normal("mean", 0, 5, shape=2), pm.HalfNormal("sigma", 3, shape=2)
    y = rng.normal(time >= 60, 1 + (time >= 60))
    pm.Normal("y", pm.math.switch(side, *mean), pm.math.switch(side, *sigma), observed=y)


def poisson_switchpoint(rng: np.random.Generator) -> None:
    time = np.arange(1000)
    side = time < pm.DiscreteUniform("switch", 0, time[-1])
    rate = pm.math.switch(side, *pm.HalfNormal("rate", 5, shape=2))
    pm.Poisson("y", rate, observed=rng.poisson(np.where(time < 400, 3, 1)))


def triangle(rng: np.random.Generator) -> None:
    """Two scalars, on which quadrature just misses its tolerance."""
    peak, upper = pm.Uniform("peak", 0, 4), pm.Uniform("upper", 4, 10)
    pm.Triangular("y", lower=0, c=peak, upper=upper, observed=rng.triangular(0, 2, 5, 60))


def lasso(rng: np.random.Generator) -> None:
    """On noise, so a funnel."""
    x = rng.normal(size=(100, 10))
    mean = pm.Normal("intercept") + x @ pm.Laplace("w", 0, pm.HalfCauchy("spread", 1), shape=10)
    pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=rng.normal(size=100))


def saturating_effects(rng: np.random.Generator) -> None:
    """Too many unknowns to propose at once, with neither a Gaussian prior nor a linear mean."""
    group = rng.integers(50, size=1000)
    mean = pm.math.tanh(pm.Gumbel("effect", 0, 1, shape=50))[group]
    pm.Logistic("y", mean, pm.HalfNormal("sigma"), observed=rng.logistic(np.sin(group) / 2))


def sparse_factors(rng: np.random.Generator) -> None:
    """A factor model that the `gibbs` route does not take."""
    y = rng.normal(rng.normal(size=(100, 2)) @ rng.normal(size=(2, 10)))
    mean = pm.Normal("z", shape=(100, 2)) @ pm.Laplace("w", 0, 1, shape=(2, 10))
    pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)


def small_network(rng: np.random.Generator) -> None:
    x = rng.normal(size=(100, 2))
    logit = pm.math.tanh(x @ pm.Normal("inner", shape=(2, 5))) @ pm.Normal("outer", shape=5)
    pm.Bernoulli("y", logit_p=logit, observed=x[:, 0] * (1 + x[:, 1]) > 0)


CASES = {
    "Quantile regression, 500 rows": quantile_regression,
    "Switchpoint of 150 values, two means and two scales": normal_switchpoint,
    "Switchpoint of 1,000 values, two HalfNormal rates": poisson_switchpoint,
    "Triangular data, two scalars": triangle,
    "Centred lasso on noise": lasso,
    "Saturating effects": saturating_effects,
    "Two factors with Laplace loadings": sparse_factors,
    "Neural network of 15 weights": small_network,
}


def run(repeats: int) -> Iterator[Result]:
    for name, build in CASES.items():
        with pm.Model() as model:
            build(np.random.default_rng(0))
        settings = {"model": model, **SETTINGS}
        # No `route=`, which could skip the analysis whose cost is being measured.
        ours, theirs = partial(conjmc.sample, **settings), partial(pm.sample, **settings)
        if (route := ours().posterior.attrs["conjmc_route"]) != "mcmc":
            theirs(draws=10, tune=10, compute_convergence_checks=False)  # fills PyTensor's cache

        seconds, baseline = median_seconds(ours, theirs, repeats=repeats)
        is_met = seconds - baseline <= max(SHARE * baseline, SECONDS)
        yield Result(
            name,
            f"{seconds:.2f} s, `{route}`",
            f"`pm.sample` {baseline:.2f} s",
            f"{seconds - baseline:+.2f} s",
            target(f"at most {SHARE:.0%} or {SECONDS} s more", is_met),
        )
