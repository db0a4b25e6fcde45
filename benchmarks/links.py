"""Large models with a link beside nutpie, in effective draws per second."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter

import numpy as np
import pymc as pm
import scipy
import threadpoolctl

import conjmc
from benchmarks.measure import QUIET, SETTINGS, Result, peak_bytes, smallest_ess, target

GAIN, MEMORY_LIMIT, MOST_GROWTH = 20, 2e9, 1.2


def regression(rows: int) -> pm.Model:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 20))
    y = rng.logistic(x @ rng.normal(0, 0.3, 20) - 1) > 0
    with pm.Model() as model:
        logit = pm.Normal("intercept", 0, 2.5) + x @ pm.Normal("slopes", 0, 2.5, shape=20)
        pm.Bernoulli("y", logit_p=logit, observed=y)
    return model


def hierarchy(rows: int) -> pm.Model:
    """Non-centred, which is the form that suits NUTS at 20 binary rows a group."""
    rng, groups = np.random.default_rng(0), rows // 20
    group, x = rng.integers(groups, size=rows), rng.normal(size=(rows, 3))
    y = rng.logistic(x @ [0.5, -0.3, 0.1] + rng.normal(-0.5, 0.7, groups)[group]) > 0
    with pm.Model() as model:
        effect = pm.HalfNormal("spread") * pm.Normal("z", shape=groups)
        logit = pm.Normal("intercept", 0, 2.5) + x @ pm.Normal("slopes", 0, 2.5, shape=3)
        pm.Bernoulli("y", logit_p=logit + effect[group], observed=y)
    return model


def poisson_map(areas: int) -> pm.Model:
    """BYM2, with the priors of PyMC's example of traffic accidents, on a random planar map."""
    rng = np.random.default_rng(0)
    corners = scipy.spatial.Delaunay(rng.random((areas, 2))).simplices
    neighbours = np.zeros((areas, areas), dtype=int)
    neighbours[corners, np.roll(corners, 1, axis=1)] = 1
    neighbours |= neighbours.T
    values, vectors = np.linalg.eigh(scipy.sparse.csgraph.laplacian(neighbours))
    root = vectors[:, 1:] / np.sqrt(values[1:])
    scaling = np.exp(np.log(np.sum(root**2, axis=1)).mean())
    smooth, rough = root @ rng.normal(size=areas - 1) / np.sqrt(scaling), rng.normal(size=areas)
    exposure, x = rng.gamma(4, 1, areas), rng.normal(size=areas)
    y = rng.poisson(exposure * np.exp(0.2 * x + 0.8 * (smooth + rough) / np.sqrt(2)))
    with pm.Model() as model:
        fixed = pm.Normal("intercept", 0, 5) + pm.Normal("slope", 0, 1) * x
        theta, phi = pm.Normal("theta", shape=areas), pm.ICAR("phi", W=neighbours)
        sigma, rho = pm.HalfNormal("sigma"), pm.Beta("rho", 0.5, 0.5)
        mixture = pm.math.sqrt(1 - rho) * theta + pm.math.sqrt(rho / scaling) * phi
        pm.Poisson("y", pm.math.exp(np.log(exposure) + fixed + sigma * mixture), observed=y)
    return model


# name: (the model, its rows, how many times fewer rows nutpie gets)
CASES: dict[str, tuple[Callable[[int], pm.Model], int, int]] = {
    "Logistic regression, 1,000,000 x 20": (regression, 1_000_000, 20),
    "Logistic hierarchy, 200,000 rows in 10,000 groups": (hierarchy, 200_000, 10),
    "Poisson map, 1,921 areas": (poisson_map, 1921, 1),
}


def with_conjmc(model: pm.Model) -> tuple[float, float]:
    """The seconds and the least ESS."""
    start = perf_counter()
    idata = conjmc.sample(model=model, random_seed=0, **QUIET)
    seconds = perf_counter() - start
    if (route := idata["posterior"].attrs["conjmc_route"]) != "nearly_conjugate":
        raise RuntimeError(f"the model takes the {route} route")
    return seconds, smallest_ess(idata)


def with_nutpie(model: pm.Model, factor: int) -> tuple[float, float]:
    """The same for `factor` times the model's rows, if sampling is linear in them.

    That favours nutpie, whose paths lengthen with the number of groups.
    """
    settings = {"model": model, "compute_convergence_checks": False, **SETTINGS}
    nutpie = partial(pm.sample, nuts_sampler="nutpie", **settings)
    for _ in range(2):  # the first fills the compile cache
        start = perf_counter()
        nutpie(draws=4, tune=1, nuts={"maxdepth": 1})
        fixed = perf_counter() - start
    start = perf_counter()
    with threadpoolctl.threadpool_limits(1, "blas"):  # more only stall its chains
        idata = nutpie()
    return fixed + (perf_counter() - start - fixed) * factor, smallest_ess(idata)


def run(repeats: int) -> Iterator[Result]:
    """The runs are long, so each is made once, whatever `repeats` is."""
    with_conjmc(hierarchy(200))  # a first call imports
    for name, (build, rows, factor) in CASES.items():
        model = build(rows)
        memory = peak_bytes(partial(conjmc.sample, model=model, random_seed=0, **QUIET))
        seconds, ess = with_conjmc(model)
        peer_seconds, peer_ess = with_nutpie(build(rows // factor), factor)
        remark = f", extrapolated from {rows // factor:,} rows" * (factor > 1)
        ratio = (ess / seconds) / (peer_ess / peer_seconds)
        yield Result(
            name,
            f"{seconds:.1f} s, ESS {ess:,.0f}, {memory / 1e9:.2f} GB",
            f"nutpie {peer_seconds:.1f} s, ESS {peer_ess:,.0f}{remark}",
            f"{ratio:.0f}x",
            target(f"{GAIN}x, under 2 GB", ratio >= GAIN and memory < MEMORY_LIMIT),
        )
        tenth, third = (with_conjmc(build(rows // part))[0] for part in (10, 3))
        yield Result(
            f"{name}, growth",
            f"{seconds:.1f} s",
            f"a tenth of the rows {tenth:.1f} s, a third {third:.1f} s",
            f"{seconds / tenth:.1f}x and {seconds / third:.1f}x",
            target("at most linear", seconds <= MOST_GROWTH * min(10 * tenth, 3 * third)),
        )
