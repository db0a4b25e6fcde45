"""Losses and uplifts whose moments are infinite, or finite only but for a negligible tail."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from conjmc.results.decisions import elements
from tests.results.test_decisions import assert_describes, assert_ranks_like, solved

COUNT = 200_000


@pytest.fixture(autouse=True, scope="module")
def _few_draws():
    """As for a large model, where draws show least of a tail."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(elements, "_MOST_DRAWS", elements._FEWEST_DRAWS)
        yield


def revenue(buyers, prior=2.0):
    """Revenue per visitor under Normal-Gamma, and SciPy's draws of its log."""
    rng, buyers = np.random.default_rng(0), np.array(buyers)
    arm = np.repeat(np.arange(len(buyers)), buyers)
    logs = rng.normal(3, 1.2, len(arm))

    def build():
        p, tau = pm.Beta("p", 1, 1, shape=3), pm.Gamma("tau", prior, prior, shape=3)
        mu = pm.Normal("mu", 3, tau=tau)
        pm.Binomial("buyers", 10 * buyers, p, observed=buyers)
        pm.LogNormal("spent", mu[arm], tau=tau[arm], observed=np.exp(logs))
        pm.Deterministic("x", p * pt.exp(mu + 1 / (2 * tau)))

    sums, squares = (np.bincount(arm, (logs - 3) ** k, len(buyers)) for k in (1, 2))
    rate, shape = prior + (squares - sums**2 / (1 + buyers)) / 2, (COUNT, len(buyers))
    with np.errstate(all="ignore"):
        tau = stats.gamma(prior + buyers / 2, scale=1 / rate).rvs(shape, rng).clip(1e-300)
        mu = rng.normal(3 + sums / (1 + buyers), ((1 + buyers) * tau) ** -0.5)
        draws = np.log(stats.beta(1 + buyers, 1 + 9 * buyers).rvs(shape, rng)) + mu + 0.5 / tau
    return solved(build), draws


@pytest.mark.parametrize(("buyers", "prior"), [(0, 2.0), (0, 1e-3), (0, 5.0), (6, 2.0)])
def test_revenue_with_an_arm_of_few_buyers(buyers, prior):
    post, draws = revenue([2000, 2000, buyers], prior)
    table = post.best("x")
    assert np.isposinf(table.expected_loss).all()
    assert_allclose(table.probability_best, np.bincount(draws.argmax(1)) / COUNT, atol=0.018)
    assert table.has_data.tolist() == [True, True, buyers > 0]
    assert post.uplift("x", 2, 0)[["mean", "sd"]].tolist() == [np.inf, np.inf]
    assert post.uplift("x", 0, 2)["mean"] == -np.inf
    assert_allclose(post.uplift("x", 1, 0)["sd"], np.diff(np.exp(draws[:, :2])).std(), 0.03)
    assert np.isinf(post.best("x", minimize=True).expected_loss).tolist() == [False, False, True]


def test_revenue_with_many_buyers(monkeypatch):
    monkeypatch.setattr(elements, "_MOST_DRAWS", COUNT)
    post, draws = revenue([2000, 2000, 150])
    assert_ranks_like(post.best("x"), np.exp(draws))
    assert_describes(post.uplift("x", 2, 0, relative=True), np.expm1(draws[:, 2] - draws[:, 0]))


def test_draws_beyond_the_floats_keep_their_order():
    post, draws = revenue([2000, 1, 0], prior=1e-3)
    wins = np.bincount(draws.argmax(1)) / COUNT
    assert_allclose(post.best("x").probability_best, wins, atol=0.005)
    for relative in (False, True):
        positive = post.uplift("x", 2, 1, relative=relative)["probability_positive"]
        assert_allclose(positive, np.mean(draws[:, 2] > draws[:, 1]), atol=0.005)


def test_revenue_by_quadrature():
    def build():
        mu, tau = pm.Normal("mu", 3, 1, shape=2), pm.Gamma("tau", 2, 2, shape=2)
        pm.Normal("y", mu[0], tau=tau[0], observed=np.linspace(1, 5, 500))
        pm.Deterministic("x", pt.exp(mu + 1 / (2 * tau)))

    post = solved(build)
    assert post.route == "quadrature"
    assert np.isposinf(post.best("x").expected_loss).all()
    assert post.uplift("x", 1, 0)["mean"] == np.inf


# Each has moments of the orders below `index` alone.
POWER_TAILS = {
    "reciprocal": lambda index: 1 / pm.Gamma("g", index, 1),
    "odds": lambda index: (p := pm.Beta("p", 2, index)) / (1 - p),
    "pareto": lambda index: 2 * pm.Pareto("g", index, 1),
    "t": lambda index: abs(pm.Normal("m", 0, tau=pm.Gamma("g", index / 2, 1))),
    "product": lambda index: 1 / pm.Gamma("g", index, 1, shape=(2, 3)).prod(0),
}


@pytest.mark.parametrize("case", POWER_TAILS)
@settings(max_examples=4)
@given(index=st.sampled_from([1.0, 0.6, 2.0, 1.5]))
def test_power_tails(case, index):
    post = solved(lambda: pm.Deterministic("x", POWER_TAILS[case](np.array([60, index, 60.0]))))
    assert np.isposinf(post.best("x").expected_loss).tolist() == [index <= 1] * 3
    uplift = post.uplift("x", 1, 0)
    assert (uplift["mean"] == np.inf) == (index <= 1)
    assert uplift["sd"] == np.inf
    assert np.isfinite(post.uplift("x", 2, 0)).all()


def test_a_heavy_tail_that_no_draw_shows():
    post = solved(lambda: pm.Deterministic("x", [1, 1e-7] / pm.Gamma("g", [50, 0.9], 50)))
    assert np.isposinf(post.best("x").expected_loss).all()


def test_two_heavy_arms_have_no_mean_difference():
    post = solved(lambda: pm.Deterministic("x", 1 / pm.Gamma("g", 0.8, 1, shape=2)))
    assert np.isposinf(post.best("x").expected_loss).all()
    assert_allclose(post.uplift("x", 0, 1)[["mean", "sd"]], [np.nan, np.inf])


def test_a_wishart_that_leaves_no_mean():
    post = solved(lambda: pm.MvNormal("x", np.zeros(3), tau=pm.Wishart("L", 3, np.eye(3))))
    assert np.isposinf(post.best("x").expected_loss).all()


def test_a_tail_that_all_arms_share_costs_nothing():
    post = solved(lambda: pm.Deterministic("x", pm.Cauchy("c", 0, 1) + pm.Beta("p", [1, 1], 1)))
    assert_allclose(post.best("x").expected_loss, 1 / 6, atol=0.01)
    assert_allclose(post.uplift("x", 0, 1)["sd"], 6**-0.5, atol=0.01)


LIGHT_TAILS = {
    "log-odds": lambda: pm.math.logit(pm.Beta("p", 0.5, 0.5, shape=2)),
    "a kink far out": lambda: pt.maximum(pm.Exponential("g", 1, shape=2) - 25.3, 0),
    "collinear": lambda: pt.exp(_tight_sum()),
}


def _tight_sum():
    total = pm.Normal("a", 0, 100) + pm.Normal("b", 0, 100, shape=2)
    pm.Normal("y", total, 0.1, observed=[1, 1.1])
    return total


@pytest.mark.parametrize("case", LIGHT_TAILS)
def test_light_tails_are_not_taken_for_heavy(case):
    post = solved(lambda: pm.Deterministic("x", LIGHT_TAILS[case]()))
    assert np.isfinite(post.best("x").expected_loss).all()
    assert np.isfinite(post.uplift("x", 0, 1)).all()


def test_where_draws_cannot_tell_no_arm_has_a_loss():
    post = solved(lambda: pm.Deterministic("x", pm.Normal("z", [50, 0, 50]) ** -2))
    assert np.isnan(post.best("x").expected_loss).all()
    assert np.isnan(post.uplift("x", 1, 0)[["mean", "sd"]]).all()
    assert post.best("x").equals(post.best("x"))
