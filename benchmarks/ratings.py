"""A sparse table of ratings, with a shared offset, biases and unknown scales: time and memory."""

from collections.abc import Iterator
from functools import partial
from time import perf_counter

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr

import conjmc
from benchmarks.measure import QUIET, Result, peak_bytes, target

PEOPLE, FILMS, RATINGS = 1000, 1700, 90_000
_PREDICTIONS = 100


def simulate(n_components: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each rating's person, film and value. A film has from none to over 500 of them."""
    rng = np.random.default_rng(0)
    log_odds = rng.normal(0, 0.9, (PEOPLE, 1)) + rng.normal(0, 1.4, FILMS)
    cells = np.argsort(rng.logistic(size=log_odds.shape) - log_odds, axis=None)[:RATINGS]
    person, film = np.divmod(np.sort(cells), FILMS)
    tastes, traits = (rng.normal(size=(n, n_components)) for n in (PEOPLE, FILMS))
    mean = 3.5 + rng.normal(0, 0.4, PEOPLE)[person] + rng.normal(0, 0.5, FILMS)[film]
    mean += 0.6 / np.sqrt(n_components) * np.vecdot(tastes[person], traits[film])
    return person, film, rng.normal(mean, 0.8)


def build(person: np.ndarray, film: np.ndarray, stars: np.ndarray, n_components: int) -> pm.Model:
    def effects(name: str, *shape: int) -> pm.Normal:
        return pm.Normal(name, 0, pm.HalfNormal(f"sd_{name}"), shape=shape)

    with pm.Model() as model:
        tastes = effects("tastes", PEOPLE, n_components)
        traits = effects("traits", FILMS, n_components)
        mean = pm.Normal("mu", 3, 1) + effects("leniency", PEOPLE)[person]
        mean += effects("quality", FILMS)[film] + (tastes[person] * traits[film]).sum(-1)
        pm.Normal("stars", mean, pm.HalfNormal("sigma"), observed=stars)
    return model


def invariants(idata: xr.DataTree) -> xr.Dataset:
    """Every scalar, and the mean ratings of some pairs of a person and a film."""
    draws = idata["posterior"].to_dataset()
    tastes, traits, leniency, quality = (
        draws[name].to_numpy()[:, :, :_PREDICTIONS]
        for name in ("tastes", "traits", "leniency", "quality")
    )
    means = draws["mu"].to_numpy()[..., None] + leniency + quality + np.vecdot(tastes, traits)
    scalars = draws[[name for name in draws if draws[name].ndim == 2]]
    return scalars.assign(means=(("chain", "draw", "pair"), means))


def run(repeats: int) -> Iterator[Result]:
    """Each model is sampled once for its time, and once for its memory."""
    for n_components in (5, 10):
        model = build(*simulate(n_components), n_components)
        sample = partial(conjmc.sample, model=model, random_seed=0, **QUIET)
        start = perf_counter()
        idata = sample()
        seconds, found = perf_counter() - start, invariants(idata)
        del idata
        ess = min(float(x.min()) for x in az.ess(found).data_vars.values())
        r_hat = max(float(x.max()) for x in az.rhat(found).data_vars.values())
        case = f"{RATINGS:,} ratings of {PEOPLE:,} x {FILMS:,}, {n_components} components"
        yield Result(
            f"{case}, time",
            f"{seconds:.0f} s, least ESS {ess:,.0f}, largest R-hat {r_hat:.3f}",
            "",
            "",
            target("converged in under 60 s", seconds < 60 and ess >= 400 and r_hat <= 1.01),
        )
        peak = peak_bytes(sample)
        yield Result(
            f"{case}, memory", f"{peak / 1e6:,.0f} MB", "", "", target("under 2 GB", peak < 2e9)
        )
