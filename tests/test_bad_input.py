"""Bad input is an error that names the variable, on every route."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import conjmc

NOT_DEFINITE, LOPSIDED = np.array([[1.0, 2.0], [2.0, 1.0]]), np.array([[1.0, 0.9], [0.0, 1.0]])


def p():
    return pm.Beta("p", 1, 1)


def rate():
    return pm.Gamma("rate", 1, 1)


def mean(size=None):
    return pm.Normal("mean", size=size)


def share():
    return pm.Dirichlet("share", np.ones(3))


# The variable at fault is always `bad`.
CASES = {
    "flip of 2": (
        lambda: pm.Bernoulli("bad", p(), observed=[0, 2]),
        "0 or 1, but holds 2 at index 1",
    ),
    "more than n": (lambda: pm.Binomial("bad", [3, 3], p(), observed=[0, 4]), "at most `n`"),
    "negative n": (lambda: pm.Binomial("bad", -3, p(), observed=[0]), "n >= 0"),
    "geometric zero": (lambda: pm.Geometric("bad", p(), observed=[0]), "at least 1"),
    "negative count": (lambda: pm.Poisson("bad", rate(), observed=[-1]), "at least 0"),
    "fractional count": (lambda: pm.Poisson("bad", rate(), observed=pm.Data("d", [2.7])), "whole"),
    "count with no exposure": (
        lambda: pm.Poisson("bad", rate() * [1, 0], observed=[1, 1]),
        "impossible",
    ),
    "negative exposure": (lambda: pm.Poisson("bad", rate() * [1, -1], observed=[1, 1]), "negative"),
    "no such category": (lambda: pm.Categorical("bad", share(), observed=[3]), "categories"),
    "negative category": (lambda: pm.Categorical("bad", share(), observed=[-1]), "at least 0"),
    "counts off n": (lambda: pm.Multinomial("bad", 5, share(), observed=[1, 1, 1]), "sum to `n`"),
    "negative wait": (lambda: pm.Exponential("bad", rate(), observed=[-1.0]), "at least 0"),
    "log of zero": (lambda: pm.LogNormal("bad", mean(), observed=[0.0]), "above 0"),
    "below the bound": (lambda: pm.Pareto("bad", rate(), 2, observed=[1.0]), "at least `m`"),
    "infinite data": (lambda: pm.Normal("bad", mean(), observed=[np.inf]), "finite"),
    "infinite covariate": (
        lambda: pm.Normal("bad", mean() * np.array([np.inf]), observed=[1.0]),
        "finite",
    ),
    "missing covariate": (
        lambda: pm.Normal("bad", np.array([[np.nan, 1]]) @ mean(2), observed=[1.0]),
        "finite",
    ),
    "index out of range": (
        lambda: pm.Normal("bad", mean(2)[pm.Data("i", [2])], observed=[1.0]),
        "bounds",
    ),
    "lengths differ": (
        lambda: pm.Normal("bad", mean() * pm.Data("x", [1.0, 2]), observed=np.ones(3)),
        "shape",
    ),
    "zero sd": (lambda: pm.Normal("bad", mean(), 0, observed=[1.0]), "sigma > 0"),
    "negative precision": (lambda: pm.Normal("bad", tau=-rate(), observed=[1.0]), "negative"),
    "beta of zero": (lambda: pm.Bernoulli("y", pm.Beta("bad", 0, 1), observed=[1]), "alpha > 0"),
    "beta too wide": (lambda: pm.Beta("bad", mu=0.5, sigma=0.9), "alpha > 0"),
    "negative rate": (lambda: pm.Poisson("y", pm.Gamma("bad", 1, -1), observed=[1]), "beta > 0"),
    "zero rate": (lambda: pm.Poisson("y", pm.Exponential("bad", 0), observed=[1]), "finite"),
    "zero scale": (
        lambda: pm.Poisson("y", pm.Exponential("bad", scale=0), observed=[1]),
        "invalid",
    ),
    "infinite sd": (lambda: pm.Normal("bad", 0, np.inf), "finite"),
    "dirichlet of zero": (lambda: pm.Dirichlet("bad", [1, 0]), "a > 0"),
    "few degrees": (lambda: pm.Wishart("bad", nu=1, V=np.eye(2)), "nu > p - 1"),
    "wishart not definite": (lambda: pm.Wishart("bad", nu=3, V=NOT_DEFINITE), "positive definite"),
    "covariance not definite": (
        lambda: pm.MvNormal("bad", [0, 0], NOT_DEFINITE),
        "positive definite",
    ),
    "covariance lopsided": (lambda: pm.MvNormal("bad", [0, 0], LOPSIDED), "positive definite"),
    "singular precision": (lambda: pm.MvNormal("bad", [0, 0], tau=np.ones((2, 2))), "Singular"),
    "scaled and not definite": (
        lambda: pm.MvNormal("bad", tau=rate() * NOT_DEFINITE, observed=[1.0, 2]),
        "positive definite",
    ),
    "flat with no data": (lambda: pm.Flat("bad"), "improper"),
    "flat empty group": (
        lambda: pm.Normal("y", pm.Flat("bad", shape=2)[[0, 0]], observed=[1.0, 2]),
        "improper",
    ),
    "flat and collinear": (
        lambda: pm.Normal(
            "y",
            np.array([[0.1, 0.3], [0.7, 2.1], [1, 3]]) @ pm.Flat("bad", shape=2),
            observed=[1.0, 2, 3],
        ),
        "improper",
    ),
    "flat rate never spent": (
        lambda: pm.Normal("y", tau=pm.HalfFlat("bad"), observed=[0.0]),
        "improper",
    ),
    "bad data under MCMC": (
        lambda: pm.Poisson("bad", pm.math.exp(mean()), observed=[-1]),
        "at least 0",
    ),
    "bad prior under MCMC": (
        lambda: pm.Laplace("y", pm.Gumbel("bad", 0, -1), 1, observed=[1.0]),
        "beta > 0",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_bad_input(name):
    build, cause = CASES[name]
    with pm.Model():
        build()
        for call in (conjmc.sample, conjmc.posterior):
            with pytest.raises(ValueError, match=f"`bad`.*{cause}") as caught:
                call()
            assert not isinstance(caught.value, conjmc.NotConjugateError)


def test_an_improper_prior_has_no_evidence():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), observed=[1.0, 2.0])
        assert_allclose(conjmc.posterior()["mu"].stats(), [1.5, 0.5])
        with pytest.raises(ValueError, match="`mu` is improper"):
            conjmc.log_evidence()


@pytest.mark.parametrize("observed", [None, np.empty(0)], ids=["unobserved", "no rows"])
def test_no_data_gives_the_prior(observed):
    with pm.Model():
        tau = pm.Gamma("tau", 3, 2)
        pm.Normal(
            "y", pm.Normal("mu", 1, tau=4 * tau), pm.HalfNormal("sigma", 2), observed=observed
        )
        post = conjmc.posterior()
    assert post.log_evidence == pytest.approx(0, abs=1e-12)
    assert_allclose(post["tau"].stats(), stats.gamma(3, scale=0.5).stats())
    assert_allclose(post["mu"].stats(), stats.t(6, 1, np.sqrt(1 / 6)).stats())
    assert_allclose(post["sigma"].stats(), stats.halfnorm(0, 2).stats())


def test_vague_priors_on_empty_groups_give_finite_draws():
    with pm.Model():
        tau = pm.Gamma("tau", 1e-3, 1e-3, shape=2)
        pm.Normal("y", pm.Normal("mu", tau=tau)[0], tau=tau[0], observed=[1.0, 2.0])
        pm.Dirichlet("share", np.full(3, 1e-4))
        draws = conjmc.sample(route="exact", random_seed=0)["posterior"]
    assert all(np.isfinite(values).all() for values in draws.data_vars.values())
    assert (draws["tau"] > 0).all()
    assert_allclose(draws["share"].mean(["chain", "draw"]), 1 / 3, atol=0.04)


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (0, 1e8), (0, 1e-8), (-1e9, 1e2)])
@pytest.mark.parametrize("width", [None, 2])
def test_a_change_of_units_changes_nothing(offset, scale, width):
    # Multiples of 1/64 stay exact at the offset, so any error is conjmc's.
    y = np.random.default_rng(0).integers(-200, 200, size=(100_000, 2)) / 64

    def fit(offset, scale):
        with pm.Model():
            if width:
                tau = pm.Wishart("tau", nu=3, V=np.eye(2) / scale**2)
                mu = pm.MvNormal("mu", np.full(2, offset), tau=tau)
                pm.MvNormal("y", mu, tau=tau, observed=offset + scale * y)
            else:
                tau = pm.Gamma("tau", 2, scale**2, shape=2)
                pm.Normal(
                    "y", pm.Normal("mu", offset, tau=tau), tau=tau, observed=offset + scale * y
                )
            return conjmc.posterior()

    post, plain = fit(offset, scale), fit(0.0, 1.0)
    assert_allclose((post["mu"].mean() - offset) / scale, plain["mu"].mean(), atol=2e-7)
    assert_allclose(post["mu"].std() / scale, plain["mu"].std(), rtol=1e-9)
    assert_allclose(post.log_evidence + y.size * np.log(scale), plain.log_evidence, rtol=1e-11)
