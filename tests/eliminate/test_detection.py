"""Spellings that must be found conjugate, and near misses that must not."""

import runpy

import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pymc.distributions import transforms
from scipy import integrate, stats

import conjmc
from conjmc.graph.evaluate.interpreter import op_name
from tests import ROOT
from tests.oracles import assert_mean, flat_draws, log_joint

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")

FLIPS, COUNTS = np.array([1, 0, 1, 1]), np.array([2, 0, 3, 1])
REALS, SIDE = np.array([0.5, 1.9, 1.2, 2.6]), np.array([True, False, True, True])
PAIRS, COV = np.array([[0.5, 1.0], [-1.0, 0.2], [0.3, 0.9]]), np.array([[2.0, 0.6], [0.6, 1.0]])
CHOLESKY = np.linalg.cholesky(COV)
inv = pm.math.matrix_inverse


def beta(**options):
    return pm.Beta("x", 2, 3, **options)


def gamma(**options):
    return pm.Gamma("x", 3, 2, **options)


def variance():
    return pm.InverseGamma("x", 5, 4)


def normal(**options):
    return pm.Normal("x", 0, 2, **options)


def dirichlet():
    return pm.Dirichlet("x", [1, 2, 3, 1])


def wishart():
    return pm.Wishart("x", nu=4, V=COV)


def flips(p, **options):
    return pm.Bernoulli("y", p, observed=FLIPS, **options)


def counts(mu):
    return pm.Poisson("y", mu, observed=COUNTS)


def reals(mu=0.0, **scale):
    return pm.Normal("y", mu, **scale, observed=REALS)


def pairs(mu=(0.0, 0.0), **scale):
    return pm.MvNormal("y", mu, **scale, observed=PAIRS)


# Each has one scalar x, so that integration is the oracle.
SCALAR_SPELLINGS = {
    "beta by mean and sd": lambda: flips(pm.Beta("x", mu=0.4, sigma=0.2)),
    "beta by mean and size": lambda: flips(pm.Beta("x", mu=0.4, nu=7)),
    "uniform by default": lambda: flips(pm.Uniform("x")),
    "no transform": lambda: flips(beta(default_transform=None)),
    "initial value": lambda: flips(beta(initval=0.3)),
    "complement twice": lambda: flips(1 - pm.Deterministic("q", -beta() + 1)),
    "either side": lambda: flips(pt.switch(SIDE, x := beta(), 1 - x)),
    "either side by arithmetic": lambda: flips((x := beta()) * SIDE + (1 - x) * ~SIDE),
    "partly fixed": lambda: flips(pt.where(SIDE, beta(), 0.25)),
    "logit and back": lambda: pm.Bernoulli("y", logit_p=pm.math.logit(beta()), observed=FLIPS),
    "two categories": lambda: pm.Categorical("y", pt.stack([1 - (x := beta()), x]), observed=FLIPS),
    "split category": lambda: pm.Multinomial(
        "y", 6, [(x := beta()) / 2, x / 2, 1 - x], observed=[1, 3, 2]
    ),
    "odds as a mean": lambda: pm.NegativeBinomial(
        "y", mu=3 * (1 - (x := beta())) / x, alpha=3, observed=COUNTS
    ),
    "several children": lambda: [
        flips(x := beta()),
        pm.Binomial("b", [3, 0, 9, 1], 1 - x, observed=COUNTS),
        pm.Geometric("g", x, observed=COUNTS + 1),
    ],
    "gamma by mean and sd": lambda: counts(pm.Gamma("x", mu=2, sigma=1)),
    "exponential by scale": lambda: counts(pm.Exponential("x", scale=2)),
    "exposure": lambda: counts(gamma() * pm.Data("t", [1.0, 0.0, 2.0, 3.0]) / 2),
    "log link": lambda: counts(pt.exp(pt.log(gamma()) + np.log(REALS))),
    "sum of itself": lambda: counts((x := gamma()) + 2 * x),
    "root times root": lambda: counts(pt.sqrt(x := gamma()) * x**0.5),
    "float32": lambda: counts(gamma().astype("float32") * np.float32(2)),
    "inverse gamma by mean and sd": lambda: pm.Exponential(
        "y", scale=pm.InverseGamma("x", mu=2, sigma=1), observed=REALS
    ),
    "gamma likelihood by its mean": lambda: pm.Gamma("y", 2, 2 / variance(), observed=REALS),
    "sd of a precision": lambda: reals(sigma=1 / pt.sqrt(gamma())),
    "precision of a variance": lambda: reals(tau=REALS / variance()),
    "half normal": lambda: pm.HalfNormal("y", variance() ** 0.5, observed=REALS),
    "log normal": lambda: pm.LogNormal("y", 1, tau=gamma(), observed=REALS),
    "scaled covariance": lambda: pairs(cov=variance() * COV),
    "scaled precision": lambda: pairs(tau=COV * gamma()),
    "scaled factor": lambda: pairs(chol=CHOLESKY / pt.sqrt(gamma())),
    "upper factor": lambda: pairs(chol=pt.linalg.cholesky(variance() * COV).T, lower=False),
    "identity": lambda: pairs(tau=pt.eye(2) * gamma()),
    "diagonal": lambda: pairs(cov=pt.diag(pt.stack([variance(), 2.0]))),
    "sandwich": lambda: pairs(cov=CHOLESKY @ (variance() * np.eye(2)) @ CHOLESKY.T),
    "observed parent": lambda: counts(gamma() * pm.HalfNormal("t", 2, observed=REALS)),
    "fixed likelihood beside": lambda: [counts(gamma()), pm.Gumbel("z", 0, 2, observed=REALS)],
    "transformed data": lambda: pm.Normal("y", normal(), observed=pt.log(pm.Data("d", REALS))),
    "pandas": lambda: pm.Poisson("y", gamma() * pd.Series(REALS), observed=pd.Series(COUNTS)),
    "shared variable": lambda: counts(gamma() * pytensor.shared(REALS)),
}


@pytest.mark.parametrize("name", SCALAR_SPELLINGS)
def test_scalar_spellings(name):
    with pm.Model() as model:
        SCALAR_SPELLINGS[name]()
    post = conjmc.posterior(model)
    for rv in model.free_RVs:
        model.rvs_to_initial_values[rv] = None  # the oracle cannot copy a model that has them
    joint, (low, high) = log_joint(model), post["x"].ppf([1e-12, 1 - 1e-12])
    middle = list(post["x"].ppf([0.1, 0.5, 0.9, 0.999]))
    (mass, mean), _ = integrate.quad_vec(
        lambda x: np.exp(joint({"x": x})) * np.array([1, x]),
        low,
        high,
        points=middle,
        epsrel=1e-6,
        limit=12,
    )
    assert_allclose([post.log_evidence, post["x"].mean()], [np.log(mass), mean / mass], rtol=1e-5)


INDEX = np.array([2, 0, 2, 2])
SAME_POSTERIOR = {
    "one-hot product": (
        lambda: counts(gamma(shape=3)[INDEX]),
        lambda: counts(np.eye(3)[INDEX] @ gamma(shape=3)),
    ),
    "negative index": (
        lambda: flips(beta(shape=3)[INDEX]),
        lambda: flips(pt.take(beta(shape=3), pm.Data("i", INDEX - 3))),
    ),
    "grid": (
        lambda: flips(beta(shape=(2, 3))[FLIPS, INDEX]),
        lambda: flips(beta(shape=(2, 3)).T.ravel()[2 * INDEX + FLIPS]),
    ),
    "normalised again": (
        lambda: pm.Categorical("y", dirichlet(), observed=COUNTS),
        lambda: pm.Categorical("y", (x := dirichlet()) / x.sum(), observed=COUNTS),
    ),
    "softmax of a log": (
        lambda: pm.Categorical("y", dirichlet(), observed=COUNTS),
        lambda: pm.Categorical("y", logit_p=pt.log(dirichlet()), observed=COUNTS),
    ),
    "reversed categories": (
        lambda: pm.Categorical("y", dirichlet(), observed=COUNTS[:3]),
        lambda: pm.Categorical("y", dirichlet()[::-1], observed=3 - COUNTS[:3]),
    ),
    "transition matrix": (
        lambda: pm.Multinomial(
            "y", 1, pm.Dirichlet("x", np.ones((3, 4)))[INDEX], observed=np.eye(4)[COUNTS]
        ),
        lambda: pm.Categorical("y", pm.Dirichlet("x", np.ones((3, 4)))[INDEX], observed=COUNTS),
    ),
    "wishart by its factor": (
        lambda: pairs(tau=wishart()),
        lambda: pairs(tau=pm.Wishart("x", nu=4, scale_chol=CHOLESKY).T),
    ),
    "factor of the inverse": (
        lambda: pairs(tau=wishart() / 4),
        lambda: pairs(chol=2 * pt.linalg.cholesky(inv(wishart()))),
    ),
    "inverse by solving": (
        lambda: pairs(tau=wishart()),
        lambda: pairs(cov=pt.linalg.solve(wishart(), np.eye(2))),
    ),
    "wisharts by group": (
        lambda: [
            x := pm.Wishart("x", nu=4, V=COV, shape=(3, 2, 2)),
            pm.MvNormal("a", tau=x[2], observed=PAIRS[[0, 2]]),
            pm.MvNormal("b", tau=x[0], observed=PAIRS[1]),
        ],
        lambda: pairs(tau=pm.Wishart("x", nu=4, V=COV, shape=(3, 2, 2))[INDEX[:3]]),
    ),
    "diagonal covariance": (
        lambda: pm.Normal("y", tau=gamma(shape=2), observed=PAIRS),
        lambda: pairs(chol=pt.diag(gamma(shape=2) ** -0.5)),
    ),
    "missing counts": (
        lambda: counts(gamma(shape=3)[INDEX]),
        lambda: pm.Poisson("y", gamma(shape=3)[[1, *INDEX]], observed=np.array([np.nan, *COUNTS])),
    ),
    "missing rows": (
        lambda: pairs(tau=wishart()),
        lambda: pm.MvNormal("y", tau=wishart(), observed=np.vstack([PAIRS, [np.nan] * 2])),
    ),
    "unobserved children": (
        lambda: reals(normal()),
        lambda: [
            reals(x := normal()),
            pm.StudentT("t", nu=3, mu=pm.Normal("next", x), sigma=pm.HalfCauchy("s", 1)),
            pm.NormalMixture("m", [0.5, 0.5], pt.stack([x, -x]), 1),
            pm.Censored("c", pm.Normal.dist(x), lower=0, upper=None),
            pm.Poisson("k", pt.exp(x), shape=2),
        ],
    ),
}


@pytest.mark.parametrize("name", SAME_POSTERIOR)
def test_spellings_that_mean_the_same(name):
    posts = []
    for build in SAME_POSTERIOR[name]:
        with pm.Model():
            build()
            posts.append(conjmc.posterior())
    assert_allclose(posts[1]["x"].stats(), posts[0]["x"].stats())
    assert_allclose(posts[1].log_evidence, posts[0].log_evidence)


# name: (the model, words that the explanation must hold)
NEAR_MISSES = {
    "wide uniform": (lambda: flips(pm.Uniform("x", 0, 0.9)), "Uniform"),
    "scaled probability": (lambda: flips(0.9 * beta()), "scaled or shifted"),
    "nearly the complement": (lambda: flips(0.999999 - 0.999999 * beta()), "scaled or shifted"),
    "squared probability": (lambda: flips(beta() ** 2), "power"),
    "probability as a logit": (
        lambda: pm.Bernoulli("y", logit_p=beta(), observed=FLIPS),
        "sigmoid",
    ),
    "clip far in the tail": (lambda: flips(pt.clip(beta(), 1e-9, 1)), "clip"),
    "two probabilities": (lambda: flips(beta() * pm.Beta("z", 1, 1)), "product"),
    "one share": (lambda: flips(dirichlet()[0]), "Dirichlet prior is not conjugate"),
    "some shares": (
        lambda: pm.Categorical("y", (x := dirichlet()[:2]) / x.sum(), observed=FLIPS),
        "sum",
    ),
    "smoothed shares": (
        lambda: pm.Categorical("y", 0.6 * dirichlet() + 0.1, observed=FLIPS),
        "shifted",
    ),
    "shares as logits": (
        lambda: pm.Categorical("y", logit_p=dirichlet(), observed=FLIPS),
        "softmax",
    ),
    "unknown trials": (lambda: pm.Binomial("y", pm.Poisson("x", 9), 0.3, observed=COUNTS), "`n`"),
    "background rate": (lambda: counts(gamma() + 1e-9), "constant added"),
    "two rates": (lambda: counts(gamma(shape=2).sum()), "sum"),
    "inverse gamma rate": (lambda: counts(variance()), "InverseGamma prior is not conjugate"),
    "beta rate": (lambda: counts(beta()), "Beta prior is not conjugate"),
    "gamma scale": (
        lambda: pm.Exponential("y", scale=gamma(), observed=REALS),
        "`scale` of `y` (Exponential) in a form",
    ),
    "gamma shape": (lambda: pm.Gamma("y", gamma(), 1, observed=REALS), "`alpha`"),
    "inverse gamma shape": (lambda: pm.InverseGamma("y", gamma(), 1, observed=REALS), "`alpha`"),
    "variance as sd": (lambda: reals(sigma=variance()), "`sigma` of `y` (Normal) in a form"),
    "half normal sd": (
        lambda: pm.HalfNormal("y", gamma(), observed=REALS),
        "`sigma` of `y` (HalfNormal) in a form",
    ),
    "laplace location": (lambda: pm.Laplace("y", normal(), 1, observed=REALS), "`mu`"),
    "weibull power": (
        lambda: pm.Weibull("y", 3, gamma() ** -0.333, observed=REALS),
        "`beta` of `y` (Weibull) in a form",
    ),
    "pareto bound": (lambda: pm.Pareto("y", 2, gamma(), observed=REALS), "`m`"),
    "mean and precision apart": (lambda: reals(normal(), tau=pm.Gamma("z", 1, 1)), "scale with"),
    "one variable for both": (lambda: reals(x := gamma(), tau=x), "not Normal"),
    "curved mean": (lambda: reals((x := normal()) + 1e-9 * x**2), "pow"),
    "kink": (lambda: reals(pt.maximum(normal(), -50)), "maximum"),
    "switch on itself": (lambda: reals(pt.switch((x := normal()) > -50, x, 0)), "gt"),
    "rounded": (lambda: reals(normal().astype("int64")), op_name(ps.convert_to_int64)),
    "count of a mask": (lambda: reals((x := normal(shape=2))[0] * x[x > -50].shape[0]), "gt"),
    "sorted": (lambda: reals(pt.sort(normal(shape=4))), "sort"),
    "running product": (lambda: reals(pt.cumprod(normal(shape=4))), "cum"),
    "unknown op": (
        lambda: reals(pytensor.wrap_py([pt.dscalar], [pt.dscalar])(np.positive)(normal())),
        "through",
    ),
    "stray distribution": (lambda: reals(normal() + pm.Normal.dist()), "random"),
    "wishart covariance": (lambda: pairs(cov=wishart()), "precision"),
    "wishart with jitter": (lambda: pairs(tau=wishart() + 1e-9 * np.eye(2)), "sum"),
    "tapered wishart": (lambda: pairs(tau=wishart() * COV), "part of the matrix"),
    "wishart entry": (lambda: reals(tau=wishart()[0, 0]), "through"),
    "mean apart from the wishart": (
        lambda: pairs(pm.MvNormal("m", [0, 0], COV), tau=wishart()),
        "scale with",
    ),
    "swapped coordinates": (
        lambda: pairs(pm.MvNormal("m", [0, 0], tau=(x := wishart()))[::-1], tau=x),
        "scale with",
    ),
    "missing cell under a wishart": (
        lambda: pm.MvNormal("y", tau=wishart(), observed=np.vstack([PAIRS, [1, np.nan]])),
        "scale with",
    ),
    "correlated with free scales": (
        lambda: pairs(cov=COV * pt.outer(x := gamma(shape=2) ** -0.5, x)),
        "through",
    ),
    "hyperprior": (lambda: flips(pm.Beta("p", gamma(), 1)), "`alpha`"),
    "potential": (lambda: [flips(x := beta()), pm.Potential("wall", pt.log(x < 0.9999))], "wall"),
    "potential on a child": (
        lambda: [flips(x := beta()), pm.Potential("pull", -(pm.Normal("z", x) ** 2))],
        "pull",
    ),
    "ordered": (lambda: reals(normal(shape=4, transform=transforms.ordered)), "ordered"),
    "log transform": (lambda: reals(normal(transform=transforms.log)), "`log`"),
    "own interval": (
        lambda: flips(pm.Uniform("x", default_transform=transforms.Interval(0, 0.9999))),
        "interval",
    ),
    "ordered with no data": (lambda: normal(shape=2, transform=transforms.ordered), "ordered"),
    "truncated prior": (
        lambda: counts(pm.Truncated("x", pm.Gamma.dist(3, 2), upper=99)),
        "Truncated",
    ),
    "truncated data": (
        lambda: pm.TruncatedNormal("y", normal(), lower=0, observed=REALS),
        "Truncated",
    ),
    "censored": (
        lambda: pm.Censored("y", pm.Poisson.dist(gamma()), None, 3, observed=COUNTS),
        "Censored",
    ),
    "total size": (lambda: flips(beta(), total_size=40), "total_size"),
    "minibatch": (
        lambda: pm.Normal("y", normal(), observed=pm.Minibatch(REALS, batch_size=2), total_size=4),
        "total_size",
    ),
    "own density": (
        lambda: [flips(x := beta()), pm.CustomDist("z", x, logp=lambda z, x: -x * z**2)],
        "Custom",
    ),
    "child that cuts the support": (
        lambda: [reals(x := normal()), pm.Poisson("z", x - 1.5)],
        "mu >= 0",
    ),
    "repeated data": (lambda: pm.Normal("y", normal(), shape=3, observed=[1.0]), "repeats"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    build, words = NEAR_MISSES[name]
    with pm.Model():
        build()
        explanation = conjmc.explain()
        assert explanation.route != "exact"
        assert words in " ".join(map(str, explanation.refusals))
        with pytest.raises(conjmc.NotConjugateError, match="exact"):
            conjmc.sample(route="exact")


def test_the_guard_catches_a_faulty_message(monkeypatch):
    from conjmc.families.beta import Beta

    monkeypatch.setattr(
        Beta,
        "update",
        lambda self, m: Beta(self.alpha + m.log, self.beta + 0.01 + m.log_complement),
    )
    with pm.Model():
        flips(beta())
        with pytest.raises(conjmc.NotConjugateError, match="differs from PyMC's log density"):
            conjmc.sample(route="exact")


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 1)), max_size=30))
def test_groups_count_their_own_rows(rows):
    group, y = np.array(rows, dtype=int).reshape(-1, 2).T
    with pm.Model():
        pm.Bernoulli("y", beta(shape=5)[group], observed=y)
        mean = conjmc.posterior()["x"].mean()
    assert_allclose(mean, [(2 + y[group == g].sum()) / (5 + np.sum(group == g)) for g in range(5)])


def test_observe_and_do():
    with pm.Model() as model:
        tau = gamma()
        pm.Normal("y", pm.Normal("mu", 0, 2), tau=tau, shape=4)
    known_mean = pm.observe(pm.do(model, {"mu": 1.0}), {"y": REALS})
    rate = 2 + np.sum((REALS - 1) ** 2) / 2
    assert_allclose(conjmc.posterior(known_mean)["x"].mean(), 5 / rate)
    both = pm.observe(model, {"y": REALS, "x": 4.0})
    expected = stats.multivariate_normal(cov=4 + np.eye(4) / 4).logpdf(REALS) + stats.gamma(
        3, scale=0.5
    ).logpdf(4)
    assert_allclose(conjmc.log_evidence(both), expected)


def test_nested_models():
    with pm.Model("outer") as outer:
        x = beta()
        with pm.Model("inner"):
            flips(x)
        tree = conjmc.sample(10)
    assert set(tree["posterior"].data_vars) == {"outer::x"}
    assert_allclose(conjmc.posterior(outer)["outer::x"].mean(), 5 / 9)


def test_a_censored_prior_with_named_dims_keeps_its_atoms():
    with pm.Model():
        pmd.Censored("z", pmd.Normal.dist(pmd.Normal("x"), 2), lower=-1, upper=3)
        explanation = conjmc.explain()
    assert explanation.route == "mcmc"
    assert "mass at single values" in str(explanation)


def test_named_dims():
    y = np.arange(12.0).reshape(3, 4) % 5
    with pm.Model(coords={"row": range(3), "column": list("abcd")}) as named:
        data = pmd.Data("data", y, dims=("row", "column"))
        tau = pmd.Gamma("x", 3, 2, dims="row")
        mu = pmd.Normal("mu", 0, tau**-0.5, dims=("column", "row"))
        pmd.Deterministic("total", mu.sum("row"))
        pmd.Normal("y", mu, tau**-0.5, observed=data, dims=("column", "row"))
        effect = pmd.ZeroSumNormal("effect", core_dims="row", dims=("row", "column"))
        pmd.Normal("z", effect, observed=data)
        pmd.Poisson("k", pmd.Exponential("p", 2, dims="column"), observed=data)
    with pm.Model() as plain:
        tau = gamma(shape=3)
        pm.Normal("y", pm.Normal("mu", tau=tau, shape=(4, 3)), tau=tau, observed=y.T)
        pm.Normal("z", pm.ZeroSumNormal("effect", shape=(4, 3)), observed=y.T)
        pm.Poisson("k", pm.Exponential("p", 2, shape=4), observed=y)
    before = pytensor.dprint(named.basic_RVs, file="str")
    post, expected = conjmc.posterior(named), conjmc.posterior(plain)
    assert pytensor.dprint(named.basic_RVs, file="str") == before
    assert_allclose(post.log_evidence, expected.log_evidence)
    assert_allclose(post["mu"].mean(), expected["mu"].mean())
    assert_allclose(post.mean()["effect"], expected["effect"].mean().T, atol=1e-12)
    assert_allclose(post.predictive("y").std(), expected.predictive("y").std())
    tree = post.sample(500, random_seed=0)
    assert tree["posterior"]["mu"].dims == ("chain", "draw", "column", "row")
    assert_allclose(flat_draws(tree, "total"), flat_draws(tree, "mu").sum(-1))
    assert_mean(flat_draws(tree, "effect"), post["effect"].mean())
    assert_allclose(tree["observed_data"]["y"], y.T)


def test_the_table_in_the_docs_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "detection_table.py"))
    assert script["updated_page"]() == script["PAGE"].read_text()
