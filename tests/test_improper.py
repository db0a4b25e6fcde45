"""Whether a posterior is improper is decided by algebra, and never by the data's last bits."""

import contextlib
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import conjmc
from conjmc.errors import ImproperError
from conjmc.graph.reading import read_model
from conjmc.planning.improper import check_algebraically
from conjmc.planning.plan import make_plan

X, GROUP = np.random.default_rng(0).normal(size=(40, 8)), np.arange(40) % 4
FLIPS = np.random.default_rng(1).random(40) < 0.5
STEPS = np.arange(40.0) - 7  # one of them is 0


@dataclass
class Data:
    """The same 40 rows in another order, in other units, and a few ulps off."""

    seed: int
    unit: float = 1.0
    ulps: int = 0

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)
        self.order = self.rng.permutation(40)

    def rows(self, values):
        return np.broadcast_to(values, (40, *np.shape(values)[1:]))[self.order]

    def __call__(self, values):
        values = self.unit * self.rows(values)
        ulps = self.rng.integers(-self.ulps, self.ulps + 1, values.shape)
        return values + np.spacing(values) * ulps * (values != 0)


def mean(d, *shape, name="mu"):
    return pm.Normal(name, 0, 10 * d.unit, shape=shape)


def bad(d, **options):
    return pm.HalfNormal("bad", d.unit, **options)


def line(d, scale, y, x=X[:, 0], likelihood=pm.Normal):
    likelihood("y", mean(d) + pm.Normal("b", 0, 10) * d(x), scale, observed=d(y))


def logistic(d, design, flips=FLIPS):
    coefficients = pm.Flat("bad", shape=design.shape[1])
    pm.Bernoulli("y", logit_p=d(design) @ coefficients, observed=d.rows(flips))


def tied(d, name, count):
    """As s falls the likelihood grows as s^(1 - count + 3 (40 - count))."""
    y = d(np.where(np.arange(40) < count, 2.7, X[:, 0]))
    pm.StudentT("y", 3, mu=mean(d), sigma=pm.HalfNormal(name, d.unit), observed=y)


def two_outcomes(d, name, second):
    mu, sigma = mean(d), pm.HalfNormal(name, d.unit)
    pm.Normal("y", mu, sigma, observed=d(0.3))
    pm.Normal("z", mu, sigma, observed=d(second))


def walk(d, y):
    start = pm.Normal.dist(0, 1e4 * d.unit)
    pm.GaussianRandomWalk("y", mean(d), bad(d), init_dist=start, observed=np.sort(d(y)))


def weighted(d, log_prior):
    pm.Normal("y", pm.Flat("mu"), sigma := pm.HalfFlat("bad"), observed=d(0.3))
    pm.Potential("prior", log_prior(sigma))


IMPROPER = {
    "constant data": lambda d: pm.Normal("y", mean(d), bad(d), observed=d(0.3)),
    "constant data under a precision": lambda d: pm.Normal(
        "y", mean(d), tau=pm.HalfCauchy("bad", d.unit**-2), observed=d(3.0)
    ),
    "a flat precision in closed form": lambda d: pm.Normal(
        "y",
        pm.Flat("a") + pm.Flat("b") * d(X[:, 0]),
        tau=pm.HalfFlat("bad"),
        observed=d(1 + X[:, 0]),
    ),
    "constant data at a bound": lambda d: pm.Normal(
        "y", pm.Uniform("mu", 0, 3 * d.unit), bad(d), observed=d(3.0)
    ),
    "all zeros": lambda d: pm.Normal("y", mean(d), bad(d), observed=d(0.0)),
    "a line": lambda d: line(d, bad(d), 1 + 2 * X[:, 0]),
    "a line through a zero": lambda d: line(d, bad(d), 0.3 * STEPS, STEPS),
    "a line in a timestamp": lambda d: line(d, bad(d), 1e-3 * STEPS, 1e6 + STEPS / 3),
    "a line under Laplace noise": lambda d: line(d, bad(d), 1 - X[:, 0], likelihood=pm.Laplace),
    "a line under a vague LogNormal": lambda d: line(
        d, pm.LogNormal("bad", np.log(d.unit), 3), 1 + X[:, 0]
    ),
    "a line beside an offset": lambda d: pm.Normal(
        "y", d(1e5 * X[:, 0]) + mean(d), bad(d), observed=d(1e5 * X[:, 0] + 0.1)
    ),
    "constant lifetimes": lambda d: pm.LogNormal(
        "y", pm.Normal("mu", 0, 30), pm.HalfNormal("bad"), observed=d(1.0)
    ),
    "one constant group": lambda d: pm.Normal(
        "y",
        mean(d, 4)[d.rows(GROUP)],
        bad(d, shape=4)[d.rows(GROUP)],
        observed=d(0.7 + X[:, 0] * GROUP),
    ),
    "constant groups, non-centred": lambda d: pm.Normal(
        "y", (pm.HalfNormal("tau") * mean(d, 4))[d.rows(GROUP)], bad(d), observed=d(GROUP / 3)
    ),
    "constant groups, centred": lambda d: pm.Normal(
        "y",
        pm.Normal("effect", mean(d), pm.HalfNormal("tau", d.unit), shape=4)[d.rows(GROUP)],
        bad(d),
        observed=d(GROUP / 3),
    ),
    "constant groups that sum to zero": lambda d: pm.Normal(
        "y",
        mean(d) + d.unit * pm.ZeroSumNormal("z", shape=4)[d.rows(GROUP)],
        bad(d),
        observed=d(GROUP / 3),
    ),
    "a walk of equal steps": lambda d: walk(d, 1e4 + STEPS / 3),
    "an autoregression with no noise": lambda d: pm.AR(
        "y", pm.Normal("rho"), bad(d), init_dist=pm.Flat.dist(), observed=np.sort(d(1.1**STEPS))
    ),
    "Jeffreys's prior as a Potential": lambda d: weighted(d, lambda s: -pt.log(s)),
    "two constant outcomes": lambda d: two_outcomes(d, "bad", 0.3),
    "ties under heavy tails": lambda d: tied(d, "bad", 31),
    "a ridge": lambda d: pm.Bernoulli(
        "y", logit_p=pm.Flat("a") + pm.Flat("bad"), observed=d.rows(FLIPS)
    ),
    "every dummy and an intercept": lambda d: logistic(d, np.c_[np.eye(4)[GROUP], np.ones(40)]),
    "a repeated column": lambda d: logistic(d, np.c_[X, 0.1 * X[:, 0]]),
    "a repeated column in closed form": lambda d: pm.Normal(
        "y", d(np.c_[X, 0.1 * X[:, 0]]) @ pm.Flat("bad", shape=9), d.unit, observed=d(X[:, 0] ** 2)
    ),
    "a repeated column and unknown noise": lambda d: pm.Normal(
        "y",
        d(np.c_[X[:, :2], X[:, 0] - X[:, 1]]) @ pm.Flat("bad", shape=3),
        pm.HalfNormal("s", d.unit),
        observed=d(X[:, 2]),
    ),
    "separation": lambda d: logistic(d, X, X.sum(1) > 0),
    "separation with ties": lambda d: logistic(
        d, np.c_[np.ones(40), GROUP / 3], np.where(GROUP == 1, FLIPS, GROUP > 1)
    ),
    "a group of no counts": lambda d: pm.Poisson(
        "y", pt.exp(pm.Flat("a") + pm.Flat("bad") * d(GROUP > 0)), observed=d.rows(GROUP)
    ),
    "a group of all successes": lambda d: pm.Binomial(
        "y", 4, logit_p=pm.Flat("bad", shape=4)[d.rows(GROUP)], observed=d.rows(GROUP + 1)
    ),
}
PROPER = {
    "points near a line": lambda d: line(d, bad(d), 1 + 2 * X[:, 0] + 1e-11 * X[:, 1]),
    "noise at an offset": lambda d: line(d, bad(d), 1e10 + X[:, 1]),
    "one point off a line": lambda d: line(d, bad(d), X[:, 0] + 1e-9 * (STEPS == 0)),
    "a floor under the scale": lambda d: line(d, bad(d) + 1e-6 * d.unit, X[:, 0]),
    "a prior bounded away from zero": lambda d: line(
        d, pm.Uniform("s", 1e-9 * d.unit, d.unit), X[:, 0]
    ),
    "a prior that vanishes at zero": lambda d: line(d, pm.InverseGamma("s", 2, d.unit), X[:, 0]),
    "a narrow LogNormal": lambda d: line(d, pm.LogNormal("s", np.log(d.unit), 0.3), X[:, 0]),
    "a fit out of bounds": lambda d: pm.Normal(
        "y", pm.Uniform("mu", 0, d.unit), bad(d), observed=d(3.0)
    ),
    "a prior that shrinks with the noise": lambda d: pm.Normal(
        "y", pm.Normal("mu", 0, sigma := bad(d)), sigma, observed=d(3.0)
    ),
    "as many values as means": lambda d: pm.Normal("y", mean(d, 40), bad(d), observed=d(X[:, 0])),
    "two outcomes that disagree": lambda d: two_outcomes(d, "s", 0.4),
    "a walk of unequal steps": lambda d: walk(d, X[:, 0]),
    "groups that do not sum to zero": lambda d: pm.Normal(
        "y", d.unit * pm.ZeroSumNormal("z", shape=4)[d.rows(GROUP)], bad(d), observed=d(GROUP / 3)
    ),
    "a Potential that keeps off zero": lambda d: weighted(d, lambda s: -d.unit / s - s / d.unit),
    "too few ties": lambda d: tied(d, "s", 30),
    "a timestamp and an intercept": lambda d: logistic(
        d, np.c_[X[:, :5], 1e10 + GROUP, np.ones(40)]
    ),
    "a ridge with a Potential": lambda d: (
        pm.Bernoulli("y", logit_p=pm.Flat("a") + (b := pm.Flat("b")), observed=d.rows(FLIPS)),
        pm.Potential("prior", -(b**2)),
    ),
    "a ridge with a proper prior": lambda d: pm.Bernoulli(
        "y", logit_p=pm.Flat("a") + pm.Normal("b", shape=4)[d.rows(GROUP)], observed=d.rows(FLIPS)
    ),
    "zero counts on both sides": lambda d: pm.Poisson(
        "y", pt.exp(pm.Flat("a") + pm.Flat("b") * d(GROUP)), observed=d.rows(GROUP == 1)
    ),
}
DATA = st.builds(
    Data, st.integers(0, 2**32), st.floats(-9, 9).map(lambda x: 10**x), st.integers(0, 4)
)


def check(model):
    check_algebraically(make_plan(read_model(model)))


@pytest.mark.parametrize("name", IMPROPER)
@settings(max_examples=3)
@given(d=DATA)
def test_an_improper_posterior_is_found_before_any_search(name, d):
    with pm.Model() as model:
        IMPROPER[name](d)
    with pytest.raises(ImproperError, match="`bad` is improper"):
        check(model)


@pytest.mark.parametrize("call", [conjmc.explain, conjmc.posterior, conjmc.sample])
def test_an_improper_posterior_never_goes_to_a_solver(call):
    with pm.Model():
        IMPROPER["constant data under a precision"](Data(0))
        with pytest.raises(ImproperError, match="the mean can fit 40 values of `y`"):
            call()


@pytest.mark.parametrize("count", [5, 40])
def test_a_density_that_rises_until_it_overflows_is_improper(count):
    """Integrating out the precision leaves the rate to the power of -count / 2."""
    with pm.Model():
        tau = pm.Gamma("tau", 2, pm.Exponential("bad", 1))
        pm.Normal("y", 0, tau=tau, observed=np.zeros(count))
        with pytest.raises(ImproperError, match="`bad` is improper"):
            conjmc.explain()


@settings(max_examples=8)
@given(DATA)
def test_a_curve_that_fits_exactly_is_never_solved_in_its_rounding(d):
    with pm.Model():
        curve = d.unit * pt.exp(pm.Normal("rate") * d.rows(X[:, 0]))
        pm.Normal("y", curve, bad(d), observed=d(np.exp(0.3 * X[:, 0])))
        with contextlib.suppress(ImproperError):  # if the search lands on the very fit
            assert conjmc.explain().route == "mcmc"


@pytest.mark.parametrize("name", PROPER)
@settings(max_examples=3)
@given(d=DATA)
def test_a_near_miss_is_not_shown_improper(name, d):
    with pm.Model() as model:
        PROPER[name](d)
    check(model)


# Each scale has P(scale < x) ~ x^a near 0, for this a.
SPELLINGS = {
    "bare": (lambda: pm.HalfCauchy("bad", 1), 1),
    "a multiple": (lambda: 3 * pm.Gamma("bad", 3, 1), 3),
    "a uniform variance": (lambda: pt.sqrt(pm.Uniform("bad", 0, 100)), 2),
    "a square": (lambda: pm.Weibull("bad", 6, 1) ** 2, 3),
    "a heavy precision": (lambda: pm.InverseGamma("bad", 2, 1) ** -0.5, 4),
    "a reciprocal": (lambda: 1 / pm.Pareto("bad", 3, 1), 3),
    "through logarithms": (lambda: pt.exp(pt.log(pm.Exponential("bad", 1)) / 2), 2),
    "a log scale": (lambda: pt.exp(pm.Laplace("bad", 0, 1 / 3)), 3),
    "a softplus": (lambda: pt.softplus(pm.Logistic("bad", 0, 0.5)), 2),
    "an absolute value": (lambda: abs(pm.Normal("bad")), 1),
    "a truncation": (lambda: pm.TruncatedNormal("bad", 1, 1, lower=0), 1),
    "a complement": (lambda: pt.sqrt(1 - pm.Beta("bad", 3, 2)), 4),
    "a product": (lambda: pm.Gamma("bad", 2, 1) * pm.LogNormal("factor"), 2),
    "a sum of squares": (lambda: pt.sqrt((pm.HalfNormal("bad", shape=2) ** 2).sum()), 2),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_any_spelling_is_improper_from_the_first_value_too_many(name):
    scale, a = SPELLINGS[name]

    def plane(count):
        with pm.Model() as model:
            x = X[:count, :3]
            pm.Normal("y", x @ pm.Normal("b", 0, 10, shape=3), scale(), observed=x @ [2, -1, 4])
        return model

    check(plane(3 + a - 1))
    with pytest.raises(ImproperError, match=f"`bad` is improper: the mean can fit {3 + a} values"):
        check(plane(3 + a))


@settings(max_examples=3)
@given(DATA)
def test_an_exact_fit_that_is_proper_has_its_evidence(d):
    with pm.Model():
        scale = pm.Gamma("s", 3, 1 / d.unit)
        pm.Normal("y", pm.Normal("mu", 0, d.unit), scale, observed=d(0.3)[:2])
        post = conjmc.posterior()

    def density(s):  # of the two values' difference and their sum
        return (
            stats.gamma.pdf(s, 3)
            * stats.norm.pdf([0, 0.3 * 2**0.5], 0, [s, np.hypot(s, 2**0.5)]).prod()
        )

    expected = np.log(integrate.quad(density, 0, np.inf)[0] / d.unit**2)
    assert (post.route, post.log_evidence) == ("quadrature", pytest.approx(expected, abs=1e-4))


@settings(max_examples=3)
@given(DATA)
def test_batches_that_fit_exactly_are_improper_until_one_does_not(d):
    with pm.Model():
        x = pm.Data("x", [0.0, 1.0, 2.0])
        pm.Normal("y", mean(d) + pm.Normal("b") * x, bad(d), observed=pm.Data("y_", d(X[:, 0])[:3]))
        post = conjmc.posterior().prior()
    for _ in range(2):
        post = post.update({"x": d(X[:, 0]), "y": d(1 + 2 * X[:, 0])})
    with pytest.raises(ImproperError, match="`bad` is improper: the mean can fit 80 values"):
        post.mean()
    assert post.update({"x": d(X[:, 0]), "y": d(X[:, 1])}).route == "quadrature"
