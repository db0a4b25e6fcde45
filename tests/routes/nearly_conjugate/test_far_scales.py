"""A few groups with hardly any events, whose spread has a tail that the first guide misses."""

import contextlib

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import conjmc
from tests.random_models.links import oracle, recipes

EVENTS = np.zeros((4, 5), dtype=int)
EVENTS[0, 1] = EVENTS[3, 0] = 1
SPREADS = np.arange(0.125, 40, 0.25)
PRIORS = {
    "spread": lambda: pm.Uniform("spread", 0, 40),
    # The tail is at the lower end of this one.
    "inverse": lambda: pm.Deterministic("spread", 1 / pm.Pareto("inverse", 1, 1 / 40)),
}


def few_events(prior):
    with pm.Model() as model:
        effect = PRIORS[prior]() * pm.Normal("z", shape=(4, 1))
        mean = pm.math.exp(pm.Normal("level", 0, 5) + effect)
        pm.NegativeBinomial("y", mu=mean, alpha=1.0, observed=EVENTS)
    return model


@pytest.fixture(scope="module")
def masses():
    """Of each cell of `SPREADS` and the data, by summing over the level and each group's mean."""
    levels, step = np.linspace(-25, 20, 61, retstep=True)
    edges = np.r_[-np.inf, np.linspace(-15, 10, 126), np.inf]
    means = np.exp(np.r_[-30, (edges[2:-1] + edges[1:-2]) / 2, 30])
    groups = stats.nbinom.pmf(EVENTS, 1, 1 / (1 + means[:, None, None])).prod(2)
    cells = np.diff(special.ndtr((edges - levels[:, None]) / SPREADS[:, None, None]))
    return (cells @ groups).prod(2) @ stats.norm.pdf(levels, 0, 5) * step / len(SPREADS)


def accepted(call, count):
    """So many results. A run that may have missed the tail is refused, and the next seed tried."""
    results = []
    for seed in range(count + 4):
        with contextlib.suppress(conjmc.NotConjugateError):
            results.append(call(seed))
        if len(results) == count:
            return results
    pytest.fail("most runs are refused")


@pytest.mark.parametrize("prior", PRIORS)
def test_the_draws_reach_the_tail(prior, masses):
    options = {"model": few_events(prior), "route": "nearly_conjugate", "progressbar": False}
    runs = accepted(lambda seed: conjmc.sample(random_seed=seed, **options), 3)
    share = np.mean([run.posterior["spread"] > 15 for run in runs])
    assert share == pytest.approx(masses[SPREADS > 15].sum() / masses.sum(), abs=0.03)


def test_the_evidence_counts_the_tail(masses):
    model = few_events("spread")
    [value] = accepted(lambda seed: conjmc.log_evidence(model=model, random_seed=seed), 1)
    assert value == pytest.approx(np.log(masses.sum()), abs=0.06)


def test_groups_of_one_binary_row_keep_their_tail():
    """Under one guide, a tenth of the mass is beyond the largest draw."""
    drawn = recipes.generate(30808)
    with np.errstate(all="ignore"):
        truth = oracle.solve(drawn, np.random.default_rng(0))
    options = {"model": drawn.model, "route": "nearly_conjugate", "progressbar": False}
    runs = accepted(lambda seed: conjmc.sample(random_seed=seed, **options), 2)
    far = np.quantile(truth.draws[truth.names == "s"], 0.9)
    assert np.mean([run.posterior["s"] > far for run in runs]) == pytest.approx(0.1, abs=0.035)


@pytest.mark.parametrize("seed", range(3))
def test_a_spread_that_no_data_bounds_is_refused(seed):
    """Every row is censored, and over half of the mass has a spread above 1,000."""
    with pm.Model():
        effect = pm.Gamma("precision", 0.01, 0.01) ** -0.5 * pm.Normal("z", shape=(4, 1))
        rows = pm.Normal.dist(pm.Normal("level", 0, 5) + effect + np.zeros(2))
        pm.Censored("y", rows, 0, None, observed=np.zeros((4, 2)))
        with pytest.raises(conjmc.NotConjugateError, match=r"cannot enter|stick|poor guide"):
            conjmc.sample(route="nearly_conjugate", random_seed=seed, progressbar=False)
