"""The collapsed route, against quadrature and against long runs of PyMC's sampler."""

import contextlib
import logging

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less
from scipy import special, stats

import conjmc
from conjmc import limits
from conjmc.mcmc.proposal import Proposal
from conjmc.routes.collapsed import adaptation
from conjmc.routes.collapsed import sampler as collapsed
from tests.oracles import LEAST_P, assert_mean, flat_draws

RNG = np.random.default_rng(2)
GROUP, X = RNG.integers(12, size=120), np.column_stack([np.ones(120), RNG.normal(size=(120, 2))])
Y = RNG.normal(np.vecdot(X, RNG.normal(0.5, 0.7, (12, 3))[GROUP]))
QUIET = {"progressbar": False, "random_seed": 0}


def one_way():
    effect = pm.Normal("effect", pm.Normal("mu"), pm.HalfNormal("tau"), shape=12)
    pm.Normal("y", effect[GROUP], pm.HalfNormal("sigma", 2), observed=Y)


def correlated(centred=False):
    chol, *_ = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Exponential.dist(1, shape=3))
    mu = pm.Normal("mu", shape=3)
    if centred:
        effect = pm.MvNormal("effect", mu, chol=chol, shape=(12, 3))
    else:
        effect = pm.Deterministic("effect", mu + (chol @ pm.Normal("z", shape=(3, 12))).T)
    pm.Normal("y", (effect[GROUP] * X).sum(1), pm.HalfNormal("sigma"), observed=Y)


def noise_by_group():
    mean = X @ pm.Normal("slope", shape=3)
    pm.Normal("y", mean, pm.HalfCauchy("sigma", 1, shape=6)[GROUP // 2], observed=Y)


def overdispersed_counts():
    shape = pm.Gamma("shape", 3, 1)
    rate = pm.Gamma("frailty", shape, shape, shape=12)[GROUP] * pt.exp(X @ pm.Normal("b", shape=3))
    pm.Poisson("y", rate, observed=np.floor(np.abs(Y)))


def assert_same_posterior(first, second, names):
    """Means and two quantiles agree, at a level of `LEAST_P` over all the comparisons."""
    trees = [tree["posterior"].to_dataset()[names] for tree in (first, second)]
    limit = stats.norm.isf(LEAST_P / 2 / (3 * sum(trees[0][name][0, 0].size for name in names)))
    for prob in (None, 0.1, 0.9):
        if prob is None:
            values = [tree.mean(("chain", "draw")) for tree in trees]
            errors = [az.mcse(tree) for tree in trees]
        else:
            values = [tree.quantile(prob, ("chain", "draw")) for tree in trees]
            errors = [az.mcse(tree, method="quantile", prob=prob) for tree in trees]
        for name in names:
            error = np.hypot(errors[0][name], errors[1][name])
            assert_array_less(np.abs(values[0][name] - values[1][name]), limit * error + 1e-9)


def long_mcmc():
    return pm.sample(3000, chains=2, cores=1, target_accept=0.9, **QUIET)


@pytest.mark.parametrize("build", [noise_by_group, overdispersed_counts])
def test_agrees_with_long_mcmc(build):
    with pm.Model() as model:
        build()
        ours = conjmc.sample(2500, route="collapsed", **QUIET)
        assert_same_posterior(ours, long_mcmc(), [rv.name for rv in model.free_RVs])


def test_correlated_effects_agree_with_long_mcmc_in_both_spellings():
    with pm.Model():
        correlated()
        reference = long_mcmc()
    for centred in (False, True):
        with pm.Model():
            correlated(centred)
            ours = conjmc.sample(2500, route="collapsed", **QUIET)
        assert_same_posterior(ours, reference, ["chol", "mu", "effect", "sigma"])
        assert az.ess(ours, var_names=["chol"])["chol"].min() > 2000


@pytest.mark.parametrize("expensive", [False, True])
def test_agrees_with_quadrature(expensive, monkeypatch):
    if expensive:  # as for a large model, where the proposal is fitted by regression
        monkeypatch.setattr(collapsed, "_EXPENSIVE_WORK", 0)
        monkeypatch.setattr(adaptation, "_ROUND_WORK", 1)
    with pm.Model():
        one_way()
        sampled = conjmc.sample(6000, route="collapsed", **QUIET)
        integrated = conjmc.sample(6000, route="quadrature", **QUIET)
    assert_same_posterior(sampled, integrated, ["mu", "tau", "sigma", "effect"])
    assert set(sampled["sample_stats"]) == {"diverging", "lp", "acceptance_rate"}
    assert set(integrated["sample_stats"]) == {"diverging"}


def test_proposal_density_is_that_of_its_draws():
    """Then importance weights average to one, for a target in its bulk or out along one axis."""
    rng = np.random.default_rng(0)
    cloud = rng.gamma(3, size=(4000, 3)) @ [[1, 0.8, 0], [0, 1, 0.5], [0, 0, 2]]
    points, log_density = Proposal.fitted(cloud, np.full(4000, 1 / 4000), rng).draw(rng, 650_000)
    for shift in (0, 9):
        target = stats.multivariate_normal(
            cloud.mean(0) + np.array([shift, 0, 0]), np.cov(cloud.T) / 4
        )
        assert_mean(np.exp(target.logpdf(points) - log_density), 1)


def test_takes_over_from_quadrature_and_says_so(caplog):
    counts, time = np.array([5, 4, 6, 3, 1, 2, 0, 1]), np.arange(8)
    with pm.Model(), caplog.at_level(logging.INFO, "conjmc"):
        rates = pm.Exponential("early", 1), pm.Exponential("late", 1)
        pm.Poisson("y", pt.switch(time < pm.Uniform("k", 0, 7), *rates), observed=counts)
        tree = conjmc.sample(**QUIET)
    assert tree["posterior"].attrs["conjmc_route"] == "collapsed"
    assert "Quadrature over `early`, `k`, `late` does not converge" in caplog.text
    before, steps = np.cumsum(counts)[:-1], time[1:]
    sides = (before, steps), (counts.sum() - before, 8 - steps)
    logs = sum(special.gammaln(total + 1) - (total + 1) * np.log1p(n) for total, n in sides)
    assert_mean(flat_draws(tree, "k"), special.softmax(logs) @ (steps - 0.5), errors=6)


def test_a_chain_that_would_not_mix_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MIN_PROPOSAL_EFFICIENCY", 0.99)
    with pm.Model():
        noise_by_group()
        with pytest.raises(conjmc.NotConjugateError, match="does not mix on `sigma`"):
            conjmc.sample(route="collapsed", **QUIET)


def test_seed_progress_bar_and_warnings(capsys, caplog):
    with pm.Model():
        noise_by_group()
        quiet = conjmc.sample(50, **QUIET)
        assert not capsys.readouterr().out
        shown = conjmc.sample(50, random_seed=0)
    assert "Sampling" in capsys.readouterr().out
    assert "too few to check convergence" in caplog.text
    assert_array_equal(quiet["posterior"]["slope"], shown["posterior"]["slope"])


def test_has_no_closed_form_and_is_not_exact():
    with pm.Model():
        noise_by_group()
        assert conjmc.explain().treatments["sigma"].startswith("MCMC.")
        for call in (conjmc.posterior, lambda: conjmc.sample(route="exact")):
            with pytest.raises(conjmc.NotConjugateError, match="takes the collapsed route"):
                call()


def test_pymc_samples_only_the_part_without_structure():
    with pm.Model(coords={"arm": list("abcd")}):
        p = pm.Beta("p", 1, 1, dims="arm")
        pm.Binomial("wins", 8, p, observed=np.arange(4), dims="arm")
        b = pm.Normal("b", dims="arm", initval=np.ones(4))
        bent = pt.tanh(b[GROUP % 4] + pm.Gumbel("u", 0, 1, shape=40)[np.arange(120) % 40])
        pm.Logistic("z", bent, 1, observed=Y)
        pm.Deterministic("both", p * b, dims="arm")
        noise_by_group()
        starts = {"p": np.full(4, 0.3), "b": np.zeros(4)}
        tree = conjmc.sample(500, tune=300, chains=2, cores=1, initvals=starts, **QUIET)
    posterior = tree["posterior"]
    assert posterior.attrs["conjmc_route"] == "collapsed"
    assert {"diverging", "collapsed_lp"} <= set(tree["sample_stats"])
    assert posterior["both"].equals(posterior["p"] * posterior["b"])
    assert list(posterior["both"]["arm"]) == list("abcd")
    assert_mean(flat_draws(tree, "p"), (1 + np.arange(4)) / 10)


def test_the_tail_of_a_curved_ridge_is_not_missed():
    """The data says nothing of a and b, so the mean of b is the prior variance of a.

    A twentieth of that mean comes from 0.2% of the mass, and one run's has an sd of 3%.
    """
    with pm.Model() as model:
        a, others = pm.Logistic("a", 0, 0.5), pm.Logistic("others", 0, 1, shape=2)
        b = pm.Logistic("b", a**2, 0.15)
        pm.Normal("y", pm.Normal("mu", 0 * (b + others.sum()), 1), 1, observed=[0.0])
    means = []
    for seed in range(10):
        with contextlib.suppress(conjmc.NotConjugateError):
            tree = conjmc.sample(4000, model=model, route="collapsed", random_seed=seed, quiet=True)
            means.append(flat_draws(tree, "b").mean())
    assert len(means) >= 8
    assert_allclose(np.median(means), stats.logistic(0, 0.5).var(), rtol=0.05)
    assert min(means) > 0.85 * stats.logistic(0, 0.5).var()


def test_a_funnel_with_no_mode_is_refused_before_any_run():
    x = np.random.default_rng(0).normal(size=(100, 10))
    with pm.Model() as model:
        w = pm.Laplace("w", 0, pm.HalfCauchy("scale", 1), shape=10)
        pm.Normal("y", pm.Normal("intercept") + x @ w, 1, observed=np.zeros(100))
    with pytest.raises(conjmc.NotConjugateError, match="is a funnel"):
        conjmc.sample(model=model, route="collapsed", random_seed=0)
