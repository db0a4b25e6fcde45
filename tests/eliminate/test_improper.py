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
from conjmc.graph.read.pymc_model import read_model
from conjmc.plan import Planner
from tests.oracles import grid_posterior, midpoints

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


def two_means(d, effects, likelihood=pm.Poisson):
    """An intercept beside the mean of the groups' `effects`, which is Flat too."""
    eta = pm.Flat("a") + effects(pm.Flat("bad"), pm.HalfNormal("spread"))[d.rows(GROUP)]
    likelihood("y", eta if likelihood is pm.Normal else pt.exp(eta), observed=d.rows(FLIPS + GROUP))


def centred(mean, spread):
    return pm.Normal("effects", mean, spread, shape=4)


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


def lkj(d, y, sd=None, mu=None, floor=0):
    sd = pm.Exponential.dist(1 / d.unit, shape=3) if sd is None else sd
    chol, *_ = pm.LKJCholeskyCov("bad", n=3, eta=2, sd_dist=sd)
    cov = chol @ chol.T + floor * d.unit**2 * np.eye(3)
    pm.MvNormal("y", mean(d, 3) if mu is None else mu, cov, observed=d(y))


def wishart(d, y, nu=5):
    pm.MvNormal("y", mean(d, 3), pm.Wishart("bad", nu, d.unit**2 * np.eye(3)), observed=d(y))


def vectors(d, cov, y):
    pm.MvNormal("y", mean(d, 3), cov, observed=d(y))


def size(d, *shape):
    return pm.LogNormal("mu", np.log(d.unit), 1, shape=shape)


def heavy(name="bad", **options):
    return pm.HalfCauchy(name, 1, **options)


def share(d, value):
    return Data(d.seed, 1, d.ulps)(value)


CONSTANT = np.tile([0.3, 1.1, -2], (40, 1))
ONE_CONSTANT = np.c_[X[:, 0], np.full(40, 0.3), X[:, 1]]
COLLINEAR = np.c_[X[:, :2], 1 + 0.3 * X[:, 0] - 7 * X[:, 1]]
REPEATED = np.c_[X[:, :2], 100 * X[:, 0]]
IMPROPER = {
    "constant vectors under a scalar scale": lambda d: vectors(
        d, bad(d) ** 2 * (np.eye(3) + 1), CONSTANT
    ),
    "a constant column under a diagonal": lambda d: vectors(
        d, pt.diag(bad(d, shape=3) ** 2), ONE_CONSTANT
    ),
    "constant vectors under LKJ": lambda d: lkj(d, CONSTANT),
    "a constant column under LKJ": lambda d: lkj(d, ONE_CONSTANT),
    "a constant column with bounded sds": lambda d: lkj(
        d, ONE_CONSTANT, pm.Uniform.dist(0, d.unit)
    ),
    "collinear columns under LKJ": lambda d: lkj(d, COLLINEAR),
    "collinear columns with no mean": lambda d: lkj(d, REPEATED, mu=np.zeros(3)),
    "collinear columns with bounded sds": lambda d: lkj(d, REPEATED, pm.Uniform.dist(0, d.unit)),
    "collinear residuals": lambda d: lkj(
        d,
        COLLINEAR + X[:, 3:6] @ CONSTANT[:3],
        mu=mean(d, 3) + d.rows(X[:, 3:6]) @ mean(d, 3, 3, name="b"),
    ),
    "a constant column under a Wishart": lambda d: wishart(d, ONE_CONSTANT),
    "collinear columns under a Wishart": lambda d: wishart(d, COLLINEAR),
    "a Gamma by mean and sd": lambda d: pm.Gamma("y", mu=size(d), sigma=bad(d), observed=d(0.3)),
    "a Gamma by shape and mean": lambda d: pm.Gamma(
        "y", a := heavy(), a / size(d), observed=d(0.3)
    ),
    "a Gamma by shape and rate": lambda d: pm.Gamma(
        "y", heavy("a"), heavy() / d.unit, observed=d(0.3)
    ),
    "a Gamma by vague logs": lambda d: pm.Gamma(
        "y", pt.exp(pm.Normal("a", 0, 10)), pt.exp(pm.Normal("bad", 0, 10)), observed=d(0.3)
    ),
    "one constant group of a Gamma": lambda d: pm.Gamma(
        "y",
        heavy("a", shape=4)[d.rows(GROUP)],
        heavy(shape=4)[d.rows(GROUP)],
        observed=d(np.exp(X[:, 0] * GROUP)),
    ),
    "an InverseGamma": lambda d: pm.InverseGamma("y", mu=size(d), sigma=bad(d), observed=d(0.3)),
    "a Weibull": lambda d: pm.Weibull("y", heavy(), size(d), observed=d(0.3)),
    "a Beta by its shapes": lambda d: pm.Beta("y", heavy("a"), heavy(), observed=share(d, 0.3)),
    "a Beta by mean and sd": lambda d: pm.Beta(
        "y", mu=pm.Beta("mu", 2, 2), sigma=pm.HalfNormal("bad"), observed=share(d, 0.3)
    ),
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
    "two means of Normal data": lambda d: two_means(d, centred, pm.Normal),
    "two means of counts": lambda d: two_means(d, centred),
    "two means, not centred": lambda d: two_means(d, lambda m, s: m + s * pm.Normal("z", shape=4)),
    "two means, two levels apart": lambda d: two_means(
        d, lambda m, s: pm.Laplace("effects", pm.Normal("upper", m, shape=2)[[0, 0, 1, 1]], s)
    ),
    "two means of vectors": lambda d: two_means(
        d, lambda m, s: pm.MvNormal("effects", m * np.ones(4), s * (1 + np.eye(4)))
    ),
    "groups of all successes about a Flat mean": lambda d: pm.Bernoulli(
        "y", logit_p=centred(pm.Flat("bad"), 1)[d.rows(GROUP)], observed=np.ones(40)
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
    "a constant column under a scalar scale": lambda d: vectors(
        d, bad(d) ** 2 * np.eye(3), ONE_CONSTANT
    ),
    "collinear columns under a diagonal": lambda d: vectors(
        d, pt.diag(bad(d, shape=3) ** 2), COLLINEAR
    ),
    "a constant column whose sd keeps off zero": lambda d: lkj(
        d, ONE_CONSTANT, pm.InverseGamma.dist(2, d.unit)
    ),
    "nearly collinear columns": lambda d: lkj(d, COLLINEAR + 1e-10 * X[:, 3:6]),
    "collinear columns and a floor": lambda d: lkj(d, COLLINEAR, floor=1e-6),
    "collinear columns that the sds cannot match": lambda d: lkj(
        d, REPEATED, pm.Uniform.dist(d.unit, 2 * d.unit)
    ),
    "a difference that a shared mean cannot fit": lambda d: lkj(
        d, X[:, [0, 1, 0]] + [0, 0, 1], mu=mean(d) * np.ones(3)
    ),
    "a shape with a light tail": lambda d: pm.Gamma(
        "y", pm.Exponential("a", 1), heavy() / d.unit, observed=d(0.3)
    ),
    "a rate with a light tail": lambda d: pm.Gamma(
        "y", heavy(), pm.Exponential("b", d.unit), observed=d(0.3)
    ),
    "a Gamma whose mean is out of bounds": lambda d: pm.Gamma(
        "y", mu=pm.Uniform("mu", 0, d.unit), sigma=bad(d), observed=d(3.0)
    ),
    "a Weibull of a known scale": lambda d: pm.Weibull("y", heavy(), d.unit, observed=d(0.3)),
    "a Weibull with two values": lambda d: pm.Weibull(
        "y", heavy(), size(d), observed=d(1 + 1e-9 * FLIPS)
    ),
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
    "two means, and a group without one": lambda d: two_means(
        d, lambda m, s: centred(m * np.array([0, 1, 1, 1]), s)
    ),
    "a mean that sets the spread too": lambda d: two_means(
        d, lambda m, _: centred(m, pt.exp(m**2))
    ),
    "a mean with data of its own": lambda d: two_means(
        d, lambda m, s: (effects := centred(m, s), pm.Normal("x", effects, observed=X[0, :4]))[0]
    ),
    "effects that are scaled unequally": lambda d: two_means(
        d, lambda m, s: pm.Normal("effects", m + np.zeros(4)) * (1 + s * np.arange(4))
    ),
    "zero counts on both sides": lambda d: pm.Poisson(
        "y", pt.exp(pm.Flat("a") + pm.Flat("b") * d(GROUP)), observed=d.rows(GROUP == 1)
    ),
}
DATA = st.builds(
    Data, st.integers(0, 2**32), st.floats(-9, 9).map(lambda x: 10**x), st.integers(0, 4)
)


def check(model):
    Planner(read_model(model)).check_proper()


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


def test_a_floor_counts_however_far_it_is_below_the_priors_scale():
    with pm.Model() as model:
        PROPER["collinear columns and a floor"](Data(0, unit=1e-5))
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


def collinear(cov, count):
    pm.MvNormal("y", pm.Normal("mu", shape=3), cov, observed=COLLINEAR[:count])


def lkj_cov(eta):
    chol, *_ = pm.LKJCholeskyCov("bad", n=3, eta=eta, sd_dist=pm.Exponential.dist(1))
    return chol @ chol.T


# With the mean integrated out, a Wishart's marginal likelihood is a Bessel function of the scatter
# of order (nu - n + 1) / 2, which is finite at a singular one only if that order is positive.
# LKJ(eta) has the correlations of a Wishart with nu = 2 eta + 2. A shape's likelihood grows as
# its power (n - 1) / 2 for a Gamma, and n - 1 for a Weibull, against the Pareto's tail.
FIRST_IMPROPER = {
    "Wishart": (lambda n: collinear(pm.Wishart("bad", 6, np.eye(3)), n), 7),
    "LKJ": (lambda n: collinear(lkj_cov(3), n), 9),
    "a Wishart's variance": (
        lambda n: pm.MvNormal(
            "y",
            pm.Normal("mu", shape=3),
            pm.Wishart("bad", 6, np.eye(3)),
            observed=ONE_CONSTANT[:n],
        ),
        7,
    ),
    "Gamma": (
        lambda n: pm.Gamma(
            "y", a := pm.Pareto("bad", 3, 1), a / pm.LogNormal("mu"), observed=np.full(n, 0.3)
        ),
        7,
    ),
    "Weibull": (
        lambda n: pm.Weibull(
            "y", pm.Pareto("bad", 3, 1), pm.LogNormal("mu"), observed=np.full(n, 0.3)
        ),
        4,
    ),
}


@pytest.mark.parametrize("name", FIRST_IMPROPER)
def test_degenerate_data_is_improper_from_the_first_row_too_many(name):
    build, count = FIRST_IMPROPER[name]
    with pm.Model() as model:
        build(count - 1)
    check(model)
    with pm.Model() as model:
        build(count)
    with pytest.raises(ImproperError, match="`bad` is improper"):
        check(model)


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


@pytest.mark.parametrize("noise", [1e-9, 1e-10, 1e-11])
@settings(max_examples=5)
@given(d=DATA)
def test_a_nearly_exact_fit_is_always_solved(noise, d):
    """The priors are flat on so small a scale, which leaves the variance an inverse gamma."""
    with pm.Model():
        line(d, bad(d), 1 + 2 * X[:, 0] + noise * X[:, 1])
        median = conjmc.posterior()["bad"].median() / (noise * d.unit)
    [scatter] = np.linalg.lstsq(np.c_[np.ones(40), X[:, 0]], X[:, 1])[1]
    assert median**2 == pytest.approx(stats.invgamma(37 / 2, scale=scatter / 2).median(), rel=1e-3)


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


@pytest.mark.parametrize("unit", [0.01, 1, 100])
def test_a_tie_under_a_scale_that_follows_a_covariate_is_proper(unit):
    """As the slope falls, so do the scales of the untied rows, which cannot be fitted."""
    dose = np.repeat([0, 0.03, 0.06, 0.2], [2, 2, 2, 1])
    y = np.array([1.1, 1.1, 0.4, 1.6, 0.8, 1.9, 2.4])
    with pm.Model():
        slope = pm.StudentT("slope", nu=3, sigma=2.5 / unit)
        pm.Normal("y", pm.Normal("mu"), pt.exp(slope * (unit * dose)), observed=y)
        found = conjmc.log_evidence()

    def log_density(mu, slope):
        rows = (
            stats.norm.logpdf(row, mu, np.exp(slope * x)) for row, x in zip(y, dose, strict=True)
        )
        return stats.norm.logpdf(mu) + stats.t.logpdf(slope, 3, 0, 2.5) + sum(rows)

    expected, _ = grid_posterior(log_density, midpoints(-4, 5, 300), midpoints(-60, 60, 1200))
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("seed", [1, 20, 21])
def test_a_flat_prior_on_the_log_of_a_centred_spread_never_gives_a_posterior(seed):
    """The likelihood stays positive as the spread goes to 0, where rounding hides that."""
    rng = np.random.default_rng(seed)
    group, other = rng.integers(30, size=300), rng.integers(30, size=300)
    y = rng.normal(1 + rng.normal(0, 0.8, 30)[group] + rng.normal(0, 0.6, 30)[other])
    with pm.Model():
        spread = pt.exp(pm.Flat("log_spread"))
        effect = pm.Normal("effect", pm.Normal("mu", 0, 3), spread, shape=30)
        pm.Normal("y", effect[group], pm.HalfNormal("sigma"), observed=y)
        with pytest.raises((ImproperError, conjmc.NotConjugateError), match="`log_spread`"):
            conjmc.sample(10, route="quadrature", random_seed=seed)
