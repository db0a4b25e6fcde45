"""Modes that Gibbs sweeps seldom pass between get their true weight, or a warning."""

import logging

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import conjmc
from conjmc.routes.mixture.jumps import Jumps
from tests.oracles import midpoints
from tests.routes.mixture.spellings import COUNTS, REAL, flags, labels, means, weights
from tests.routes.mixture.test_enumerated import (
    assert_mean,
    dirichlet,
    labellings,
    normal_mean,
    poisson_fits,
    sampled,
)

THREE_CLUSTERS = np.array([0, 1, 0, 2, 20, 19, 23, 21, 66, 62, 69, 64])


@pytest.fixture
def warnings(caplog):
    with caplog.at_level(logging.WARNING, "conjmc"):
        yield caplog


def test_an_empty_component_against_one_on_two_outliers(warnings):
    bulk = stats.norm.ppf(np.linspace(0.005, 0.995, 100))
    y = np.append(bulk, [4.2, 4.3])
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.full(2, 0.1)), shape=len(y))
        pm.Normal("y", pm.Normal("mu", 0, 1e4, shape=2)[z], 1, observed=y)
    # With the weight and the bulk's mean on grids, only the far mean needs a wide one.
    w, near = np.exp(midpoints(-14, np.log(0.5), 60)), midpoints(-0.5, 0.6, 22)
    far = midpoints(-6, 10, 80)
    first, second = (stats.norm.pdf(y, x[:, None]) for x in (near, far))
    logps = np.array([np.log((1 - x) * first[:, None] + x * second).sum(2) for x in w])
    alone = np.log(first).sum(1)[:, None] + len(y) * np.log1p(-w)[:, None, None]
    prior = w * np.log(w[1] / w[0]) * stats.beta.pdf(w, 0.1, 0.1)
    used = prior @ (np.exp(logps) - np.exp(alone)).sum((1, 2)) * 0.2 * stats.norm.pdf(0, 0, 1e4)
    empty = first.prod(1).sum() * np.exp(special.betaln(0.1, 102.1) - special.betaln(0.1, 0.1))
    share = used / (used + empty)
    assert 0.05 < share < 0.95
    assert_mean(np.ptp(sampled(model)["z"].values, axis=2), share)
    assert not warnings.records


def three_clusters():
    y = THREE_CLUSTERS
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 1, 0.05, shape=2)[labels(shape=len(y))], observed=y)
    return model


def test_too_few_components_share_the_clusters_out_in_either_way(warnings):
    members, y = labellings(12, 2), THREE_CLUSTERS
    shares = special.softmax(poisson_fits(members, y, 1, 0.05)[0] + dirichlet(members, 1))
    share = shares @ (members[:, 0, 0] == members[:, 0, 5])
    assert 0.05 < share < 0.95
    z = sampled(three_clusters())["z"].values
    assert_mean(z[..., 0] == z[..., 5], share)
    assert not warnings.records


@pytest.mark.parametrize("chains", [1, 4])
def test_modes_that_cannot_be_weighed_are_named(chains, warnings, monkeypatch):
    monkeypatch.setattr(Jumps, "jump", lambda _, state, rng: (state, np.zeros(len(state.roots))))
    monkeypatch.setattr("conjmc.routes.mixture.warm_up.WARM_UP_WORK", 0)
    conjmc.sample(model=three_clusters(), chains=chains, random_seed=1, progressbar=False)
    assert "seldom pass between the modes" in warnings.text


def test_labellings_that_differ_only_through_each_components_hyperparameter():
    y, centres = np.array([-3.1, -2.8, -3.3, -2.6, 2.9, 3.2, 2.7, 3.4]), np.array([0, 1.0])
    with pm.Model() as model:
        mu = pm.Normal("mu", pm.Normal("centre", centres, 3), 0.1)
        pm.NormalMixture("y", weights(), mu, 0.5, observed=y)
    members = labellings(8, 2)
    fits, expected, _ = normal_mean(members, y, centres, np.hypot(3, 0.1), 0.5)
    shares = special.softmax(fits.sum(1) + dirichlet(members, 1))
    assert_mean(sampled(model)["mu"], shares @ expected)


def test_a_weight_that_rounds_to_one():
    y = np.array([-0.9, -0.2, -1.0, -0.4, 0.6, 0.3, 0.4, 2.9, 3.4])
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("w", 0.01, 0.03), shape=9)
        pm.Normal("y", means()[z], 1, observed=y)
    members = labellings(9, 2)
    logps = normal_mean(members, y, 0, 5, 1)[0].sum(1) + dirichlet(members, np.array([0.03, 0.01]))
    assert_mean(sampled(model)["z"], special.softmax(logps) @ members[:, 1])


def test_a_rate_that_may_be_negative_while_no_row_has_its_label_is_refused():
    with pm.Model() as model:
        rate = pt.switch(flags(), pm.Normal("a", 3, 3), pm.Gamma("b", 1, 0.1))
        pm.Poisson("y", rate, observed=COUNTS)
    with pytest.raises(conjmc.NotConjugateError, match="parameters invalid"):
        conjmc.sample(model=model, route="mixture")


def test_a_symmetry_that_fails_only_in_a_tail_is_not_imposed():
    y, grid = REAL[:8], midpoints(-15, 15, 300)
    with pm.Model() as model:
        mu = means()
        pm.Mixture("y", [0.5, 0.5], pm.StudentT.dist(4, mu=pt.minimum(mu, [99, 3.5])), observed=y)
    first, second = (stats.t.pdf(y, 4, np.minimum(grid, top)[:, None]) for top in (99, 3.5))
    prior = stats.norm.logpdf(grid, 0, 5)
    shares = special.softmax(np.log(first[:, None] + second).sum(2) + prior + prior[:, None])
    expected = [shares.sum(1) @ grid, shares.sum(0) @ grid]
    assert_mean(sampled(model, "collapsed")["mu"], expected)


@pytest.mark.parametrize("share", [lambda w: w[0], lambda w: 1 - w[1]], ids=["pair", "opaque"])
def test_the_long_tail_of_an_empty_components_weight(share):
    y = np.array([0, 1, 0, 2, 1, 0, 0, 1, 5, 6])
    with pm.Model() as model:
        z = pm.Bernoulli("z", share(pm.Dirichlet("w", np.array([0.2, 0.5]))), shape=10)
        pm.Poisson("y", pm.Gamma("rate", 0.1, 0.02, shape=2)[z], observed=y)
    members, a = labellings(10, 2), np.array([0.5, 0.2])
    shares = special.softmax(poisson_fits(members, y, 0.1, 0.02)[0] + dirichlet(members, a))
    tails = stats.beta.cdf(1e-4, *(members.sum(2) + a).T[::-1])
    assert_mean(sampled(model)["w"][..., 0] < 1e-4, shares @ tails)


@pytest.mark.parametrize("seed", range(3))
def test_rounded_data_is_not_searched_for_a_component_on_equal_values(seed, warnings):
    with pm.Model():
        sigma = pm.HalfNormal("sigma", 10, shape=2)
        mu = pm.Normal("mu", 0, 30, shape=2)
        pm.NormalMixture("y", weights(), mu, sigma, observed=np.round(5 * REAL))
        tree = conjmc.sample(route="mixture", random_seed=seed, progressbar=False)
    assert tree.posterior["sigma"].min() > 1
    assert not warnings.records
