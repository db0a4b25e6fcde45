"""Switchpoints with too many values to enumerate quickly, against sums and grids in NumPy."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import conjmc
from conjmc.graph.read.pymc_model import read_model
from conjmc.graph.read.switchpoints import switchpoint_of
from tests.oracles import assert_mean, flat_draws, midpoints

QUIET = {"progressbar": False, "quiet": True}
FIRST, TIME = 1900, np.arange(90)
RATES = {
    "one change": np.where(TIME < 30, 4, 1),
    "none": np.full(90, 2),
    "two rival changes": np.where(abs(TIME - 44.5) < 15, 4, 1),
    "at the end": np.where(TIME < 88, 1, 7),
}


def counts_model(y):
    with pm.Model() as model:
        early = FIRST + TIME[: len(y)] < pm.DiscreteUniform("year", FIRST, FIRST + len(y) - 1)
        pm.Poisson("y", pt.switch(early, *pm.HalfNormal("rate", 3, shape=2)), observed=y)
    return model


def summed(y):
    """The log joint density of the data and each value, and the early rate's mean given it."""
    rate = midpoints(0, 16, 4000)
    log_prior = stats.halfnorm(0, 3).logpdf(rate) + np.log(rate[1] - rate[0])
    rows = stats.poisson.logpmf(y[:, None], rate)
    early = np.cumsum(rows, axis=0) - rows
    sides = special.logsumexp([early + log_prior, rows.sum(0) - early + log_prior], axis=-1)
    return sides.sum(0) - np.log(len(y)), special.softmax(early + log_prior, axis=1) @ rate


@pytest.mark.parametrize("name", RATES)
def test_the_draws_follow_the_sum_over_all_values(name):
    y = np.random.default_rng(1).poisson(RATES[name])
    tree = conjmc.sample(model=counts_model(y), random_seed=0, **QUIET)
    assert tree["posterior"].attrs["conjmc_route"] == "collapsed"
    assert tree["posterior"]["year"].dtype.kind == "i"
    log_joint, means = summed(y)
    shares, place = special.softmax(log_joint), flat_draws(tree, "year") - FIRST
    found = np.bincount(place, minlength=len(y)) / len(place)
    assert np.abs(np.cumsum(found - shares)).max() < 0.045
    assert_mean(flat_draws(tree, "rate")[:, 0], shares @ means, errors=6)


def test_a_posterior_and_a_short_series_are_still_enumerated():
    y = np.random.default_rng(1).poisson(RATES["one change"])
    assert conjmc.explain(counts_model(y[:12])).route == "quadrature"
    exact = special.logsumexp(summed(y[:62])[0])
    assert conjmc.log_evidence(counts_model(y[:62])) == pytest.approx(exact, abs=1e-3)


def test_more_unknowns_than_a_grid_takes_are_sampled_and_have_an_evidence():
    y, edges = np.random.default_rng(2).poisson(RATES["one change"][20:44]), np.arange(24)
    with pm.Model() as model:
        early = edges < pm.DiscreteUniform("year", 0, 23)
        rates = pm.HalfNormal("rate", 3, shape=(2, 2))  # for two series that change together
        pm.Poisson("y", pt.switch(early, rates[:, :1], rates[:, 1:]), observed=[y, y])
    assert conjmc.explain(model).route == "collapsed"
    exact = special.logsumexp(2 * summed(y)[0]) + np.log(24)
    assert conjmc.log_evidence(model) == pytest.approx(exact, abs=0.05)


def test_a_side_that_may_be_all_but_empty_is_left_to_enumeration():
    time = np.arange(62)
    with pm.Model():
        early = time < pm.DiscreteUniform("switch", 0, 61)
        mean, sigma = pm.Normal("mean", 0, 5, shape=2), pm.HalfNormal("sigma", 3, shape=2)
        y = np.random.default_rng(0).normal(size=62)
        pm.Normal("y", pt.switch(early, *mean), pt.switch(early, *sigma), observed=y)
        tree = conjmc.sample(100, random_seed=0, **QUIET)
    assert tree["posterior"].attrs["conjmc_route"] == "quadrature"


@pytest.mark.parametrize(
    ("mask", "is_switchpoint"),
    [
        (lambda k: k > TIME, True),
        (lambda k: (k >= TIME) + 2 * (k < TIME), True),
        (lambda k: (k <= TIME) & (k > TIME - 3), False),
        (lambda k: pt.eq(TIME, k), False),
        (lambda k: TIME % (k + 1) < 1, False),
        (lambda k: pt.as_tensor(np.eye(90))[k], False),
        (lambda k: k > TIME * pm.HalfNormal("pace"), False),
    ],
    ids=["before", "both sides", "window", "spike", "period", "index", "unknown times"],
)
def test_only_a_cut_in_one_series_is_a_switchpoint(mask, is_switchpoint):
    with pm.Model() as model:
        mean = pm.Normal("size") * mask(pm.DiscreteUniform("k", 0, 89))
        pm.Normal("y", mean, observed=np.zeros(90))
    assert (switchpoint_of(read_model(model)) is not None) == is_switchpoint


def timed_model(times, last):
    y = np.random.default_rng(0).poisson(np.where(np.arange(len(times)) < len(times) // 2, 10, 15))
    with pm.Model() as model:
        early = times < pm.DiscreteUniform("time", 0, last)
        pm.Poisson("y", pt.switch(early, *pm.Gamma("rate", 1, 0.1, shape=2)), observed=y)
    return model, y


@pytest.mark.parametrize("others", [0, 20], ids=["a wide range", "sparse rows around it"])
def test_a_change_within_a_burst_of_rows_is_not_left_to_a_search(others):
    times = np.append(np.linspace(0, 3e6, others), 2_500_000 + np.arange(80) // 8)
    with pytest.raises(conjmc.NotConjugateError, match="may hide a narrow peak"):
        conjmc.sample(model=timed_model(np.sort(times), 3_000_000)[0], route="collapsed", **QUIET)


def test_a_range_of_more_values_than_memory_holds():
    step = 10**10
    model, y = timed_model(step * np.arange(100), 100 * step - 1)
    tree = conjmc.sample(model=model, route="collapsed", random_seed=0, **QUIET)
    rows, early = np.arange(1, 101), np.cumsum(y)
    sides = (early, rows), (y.sum() - early, 100 - rows)
    logps = sum(special.gammaln(1 + total) - (1 + total) * np.log(0.1 + n) for total, n in sides)
    assert_mean(flat_draws(tree, "time") / step, special.softmax(logps) @ (rows - 0.5), errors=7)
