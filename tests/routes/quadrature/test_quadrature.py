"""Quadrature of a model's own density, against closed forms and direct integration."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import conjmc
from conjmc import models
from tests.oracles import LEAST_P, assert_mean, flat_draws, grid_posterior, midpoints
from tests.versions import needs_lkj

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 9))
GROUP = np.arange(9) % 3


def uninformative(variable):
    """Data that depends on the variable in form only, and has the log density 0."""
    pm.Normal("nothing", 0 * (variable**2).sum(), (2 * np.pi) ** -0.5, observed=0.0)


def assert_follows(draws, cdf):
    assert stats.kstest(draws, cdf).pvalue > LEAST_P


def student_t():
    mu, sigma = pm.Normal("a", 0, 3), pm.HalfNormal("b", 2)
    pm.StudentT("y", nu=3, mu=mu, sigma=sigma, observed=Y)
    return lambda a, b: (
        stats.norm.logpdf(a, 0, 3)
        + stats.halfnorm.logpdf(b, 0, 2)
        + sum(stats.t.logpdf(y, 3, a, b) for y in Y)
    )


def kinked():
    pm.Laplace("y", pm.Normal("a"), pm.HalfNormal("b"), observed=Y)
    return lambda a, b: (
        stats.norm.logpdf(a)
        + stats.halfnorm.logpdf(b)
        + sum(stats.laplace.logpdf(y, a, b) for y in Y)
    )


def logistic():
    pm.Bernoulli("y", logit_p=pm.Normal("a") + pm.HalfNormal("b") * X, observed=Y > 0)
    return lambda a, b: (
        stats.norm.logpdf(a)
        + stats.halfnorm.logpdf(b)
        + sum(special.log_expit(np.sign(y) * (a + b * x)) for x, y in zip(X, Y, strict=True))
    )


def censored():
    latent = pm.Normal.dist(pm.Normal("a"), pm.HalfNormal("b"))
    pm.Censored("y", latent, lower=0, upper=None, observed=np.maximum(Y, 0))
    return lambda a, b: (
        stats.norm.logpdf(a)
        + stats.halfnorm.logpdf(b)
        + sum(stats.norm.logpdf(y, a, b) if y > 0 else stats.norm.logcdf(0, a, b) for y in Y)
    )


@pytest.mark.parametrize("build", [student_t, kinked, logistic, censored])
def test_two_scalars_match_a_fine_grid(build):
    with pm.Model():
        log_density = build()
        post = conjmc.posterior()
    axes = midpoints(-7, 7, 2800), midpoints(0, 7, 350)
    log_evidence, weights = grid_posterior(log_density, *axes)
    assert post.log_evidence == pytest.approx(log_evidence, abs=1e-4)
    assert 0 < post.error < 1e-4

    tree = post.sample(2000, random_seed=0)
    for name, x, mass in zip("ab", axes, (weights.sum(1), weights.sum(0)), strict=True):
        marginal, step, mean = post[name], x[1] - x[0], mass @ x
        assert marginal.mean() == pytest.approx(mean, abs=2e-4)
        assert marginal.std() == pytest.approx(np.sqrt(mass @ (x - mean) ** 2), abs=2e-4)
        assert_allclose(marginal.cdf(x + step / 2), mass.cumsum(), atol=5e-4)
        assert_allclose(marginal.pdf(x), mass / step, atol=0.02 * mass.max() / step)
        assert_allclose(marginal.cdf(marginal.ppf([0.01, 0.6])), [0.01, 0.6], atol=1e-6)
        assert_follows(flat_draws(tree, name), marginal.cdf)
        assert_follows(marginal.rvs(4000, random_state=0), marginal.cdf)
        assert len(np.unique(tree["posterior"][name])) == 8000


@pytest.mark.parametrize(
    "prior",
    [
        lambda: pm.Cauchy("x", 1e9, 2),
        lambda: pm.HalfCauchy("x", 1e-8),
        lambda: pm.Kumaraswamy("x", 0.7, 0.9),
        lambda: pm.Dirichlet("x", [2.0, 3.0, 4.0]),
        lambda: pm.ZeroSumNormal("x", 2, shape=(2, 3), n_zerosum_axes=2),
        lambda: pm.Wishart("x", 4, np.eye(2)),
        pytest.param(lambda: pm.LKJCorr("x", n=3, eta=3), marks=needs_lkj),
        pytest.param(
            lambda: pm.LKJCholeskyCov(
                "x", n=2, eta=2, sd_dist=pm.Exponential.dist(1, shape=2), compute_corr=False
            ),
            marks=needs_lkj,
        ),
        lambda: pm.Truncated("x", pm.Gamma.dist(2, 1), lower=0.5, upper=3),
        lambda: pm.VonMises("x", 3, 2),
    ],
)
def test_each_prior_integrates_to_one_in_its_coordinates(prior):
    with pm.Model():
        uninformative(prior())
        assert conjmc.explain().route == "quadrature"
        assert conjmc.log_evidence() == pytest.approx(0, abs=1e-4)


@given(st.floats(-300, 300), st.floats(-2, 0.5), st.floats(-2, 0.5), st.floats(0.1, 0.9))
def test_modes_of_the_prior_keep_their_shares(place, log_first, log_second, share):
    shares, places = np.array([share, 1 - share]), np.array([-20, place])
    scales = 10 ** np.array([log_first, log_second])
    with pm.Model():
        pm.Normal("y", pm.NormalMixture("x", shares, places, scales), 200, observed=0.0)
        post = conjmc.posterior()
    masses = shares * stats.norm.pdf(0, places, np.hypot(scales, 200))
    assert post.log_evidence == pytest.approx(np.log(masses.sum()), abs=1e-4)


def test_narrow_unequal_modes_of_the_likelihood():
    with pm.Model():
        pm.Normal("y", pm.Normal("x", 3, 3) ** 2, 0.001, observed=4.0)
        post = conjmc.posterior()
    masses = stats.norm.pdf([-2, 2], 3, 3) / 4
    assert post.log_evidence == pytest.approx(np.log(masses.sum()), abs=1e-5)
    assert post["x"].cdf(0) == pytest.approx(masses[0] / masses.sum(), abs=1e-5)
    assert_mean(flat_draws(post.sample(random_seed=0), "x") < 0, masses[0] / masses.sum())


def test_a_jump_at_the_largest_observation():
    with pm.Model():
        pm.Uniform("y", 0, pm.Pareto("theta", 2, 1), observed=[1.2, 3.1, 2.2])
        post = conjmc.posterior()
    exact = stats.pareto(5, scale=3.1)
    assert post.log_evidence == pytest.approx(np.log(0.4 / 3.1**5), abs=1e-4)
    assert_allclose(post["theta"].interval(0.9), exact.interval(0.9), rtol=1e-3)
    draws = flat_draws(post.sample(2000, random_seed=0), "theta")
    assert draws.min() >= 3.1
    assert_follows(draws, exact.cdf)


@pytest.mark.parametrize("seed", [1, 32, 53, 54, 69])
def test_grids_that_agree_by_chance_at_a_kink_are_refined_further(seed):
    rng = np.random.default_rng(seed)
    floor, y, sigma = rng.normal() / 2, rng.normal(size=3), rng.uniform(0.5, 1.5)
    with pm.Model():
        a = pm.Logistic("a", 0, 1)
        pm.Normal("y", pt.maximum(a, floor), sigma, observed=y[0])
        pm.Normal("z", pm.Logistic("b", a, 1), 1, observed=y[1])
        pm.Normal("w", pm.Logistic("c", a, 1), 1, observed=y[2])
        post = conjmc.posterior()
    x, step = np.linspace(-15, 15, 301, retstep=True)
    likelihoods = stats.norm.pdf(y[1:, None], x) * step

    def density(a):
        children = (likelihoods @ stats.logistic.pdf(x, a)).prod()
        return stats.logistic.pdf(a) * stats.norm.pdf(y[0], max(a, floor), sigma) * children

    evidence = integrate.quad(density, -20, 20, points=[floor])[0]
    assert post.log_evidence == pytest.approx(np.log(evidence), abs=1e-4)


def test_a_potential_shapes_the_posterior_and_voids_the_evidence():
    with pm.Model():
        x = pm.Normal("x")
        pm.Potential("wall", pt.switch(x > 1, 0, -np.inf))
        post = conjmc.posterior()
    assert_allclose(post["x"].stats(), stats.truncnorm(1, np.inf).stats(), atol=3e-4)
    with pytest.raises(ValueError, match="`wall`"):
        _ = post.log_evidence


def test_ordered_normals_are_order_statistics():
    with pm.Model():
        ordered = pm.distributions.transforms.ordered
        uninformative(pm.Normal("x", shape=2, transform=ordered, initval=[-1, 1]))
        marginal = conjmc.posterior()["x"]
    assert_allclose(marginal.mean(), np.array([-1, 1]) / np.sqrt(np.pi), atol=1e-4)
    below = stats.norm.cdf(0.4)
    assert_allclose(marginal.cdf(0.4), [1 - (1 - below) ** 2, below**2], atol=1e-3)


@pytest.mark.parametrize("nu", [1, 2, 2.2, 3, 10])
def test_moments_of_a_heavy_tail_exist_when_scipys_do(nu):
    with pm.Model():
        uninformative(pm.StudentT("x", nu, mu=1, sigma=2))
        mean, variance = conjmc.posterior()["x"].stats()
    expected = stats.t(nu, 1, 2).stats() if nu > 1 else (np.nan, np.nan)
    assert_allclose([mean, variance], expected, rtol=0.02)


def test_student_t_builder_does_not_depend_on_units():
    plain, moved = (conjmc.posterior(models.student_t(y)) for y in (Y, 1e9 + 1e3 * Y))
    assert moved.log_evidence == pytest.approx(plain.log_evidence - 9 * np.log(1e3), abs=1e-5)
    assert (moved["mu"].mean() - 1e9) / 1e3 == pytest.approx(plain["mu"].mean(), abs=1e-5)


def test_predictive_averages_over_the_posterior():
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Normal("b") * pm.Data("x", X), observed=Y > 0)
        post = conjmc.posterior()

    def density(b):
        return stats.norm.pdf(b) * special.expit(np.sign(Y) * b * X).prod()

    joint = integrate.quad(lambda b: density(b) * special.expit(3 * b), -9, 9)[0]
    expected = joint / integrate.quad(density, -9, 9)[0]
    assert post.predictive("y", {"x": [3.0]}).mean() == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda: pm.Normal("y", pm.Normal("m"), pm.HalfFlat("x"), observed=[1.0]),
        lambda: pm.Normal(
            "y", pm.Normal("a", pm.Flat("m"), pm.HalfFlat("x"), shape=2), observed=[1.0, 2.0]
        ),
        lambda: pm.Normal("y", pm.Normal("a", 0, pt.exp(pm.Flat("x")), shape=9), observed=3 * Y),
        lambda: pm.Bernoulli("y", logit_p=pm.Flat("x") * X, observed=X > 0),
        lambda: pm.Bernoulli("y", logit_p=pm.Flat("a") + pm.Flat("x") * X, observed=X > 0.5),
        lambda: pm.StudentT("y", 3, mu=0, sigma=pm.HalfNormal("x"), observed=[0.0, 0.0]),
    ],
    ids=["flat tail", "two groups", "flat log", "separated", "separated jointly", "perfect fit"],
)
def test_improper_posterior_is_an_error(build):
    with pm.Model():
        build()
        with pytest.raises(ValueError, match=r"`x` is improper"):
            conjmc.sample()


def test_flat_prior_with_enough_data_is_proper():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=1e-8 * Y)
        post = conjmc.posterior()
    variance = stats.invgamma(3.5, scale=4.5 * Y.var())
    assert post["sigma"].median() == pytest.approx(1e-8 * np.sqrt(variance.median()), rel=1e-4)


def test_data_that_no_value_allows_is_an_error():
    with pm.Model():
        pm.Uniform("y", 0, pm.Uniform("theta", 0, 1), observed=[2.0])
        with pytest.raises(ValueError, match="`y` is impossible"):
            conjmc.sample()


def walls():
    pm.Uniform("y", pm.Normal("x"), pm.Gamma("upper", 2, 1), observed=[1.2, 3.1, 2.2])


def mass_below_the_smallest_float():
    effect = pm.Normal("effect", 0, pm.Gamma("x", 0.001, 0.001), shape=3)
    pm.Normal("y", effect[GROUP], observed=Y)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (walls, "does not converge"),
        (
            lambda: pm.Bernoulli(
                "y", logit_p=pm.Flat("a").clip(-np.inf, np.inf) + pm.Flat("x"), observed=[0, 1]
            ),
            "singular",
        ),
        (mass_below_the_smallest_float, "floating point"),
        (lambda: uninformative(pm.Censored("x", pm.Normal.dist(), 0, None)), "single values"),
        (lambda: uninformative(pm.math.tanh(pm.Gumbel("x", 0, 1, shape=4))), "4 unknowns"),
        (lambda: pm.Binomial("y", pm.Poisson("x", 20), 0.5, observed=9), "finite list"),
    ],
)
def test_what_cannot_be_integrated_is_sampled_with_the_reason(build, reason):
    with pm.Model():
        build()
        plan = conjmc.explain()
    assert plan.route == ("collapsed" if reason in ("does not converge", "4 unknowns") else "mcmc")
    assert reason in plan.treatments["x"]


@pytest.mark.parametrize("shape", [(60,), (20, 3)])
@pytest.mark.parametrize("is_shared", [True, False])
def test_tied_observations_all_count(shape, is_shared):
    y = np.random.default_rng(0).poisson(3, shape)
    offset = 0 if is_shared else np.arange(shape[-1]) / 50
    with pm.Model() as model:
        pm.NegativeBinomial("y", mu=pm.LogNormal("mu") + offset, alpha=5, observed=y)
    mu = np.linspace(0.01, 8, 2000)
    p = 5 / (5 + mu.reshape(-1, *(1,) * len(shape)) + offset)
    fit = stats.nbinom.logpmf(y, 5, p).reshape(len(mu), -1).sum(1)
    expected = np.log(np.trapezoid(np.exp(fit) * stats.lognorm.pdf(mu, 1), mu))
    assert conjmc.log_evidence(model) == pytest.approx(expected, abs=1e-4)
