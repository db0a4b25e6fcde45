"""Draws and evidences beside numerical integration, where a Gaussian is a poor fit."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import conjmc
from conjmc.routes import ROUTES
from tests.oracles import grid_posterior, midpoints

ROUTE = "nearly_conjugate"


def sampled(model, **options):
    options = {"draws": 2500, "random_seed": 3, "progressbar": False} | options
    return conjmc.sample(model=model, route=ROUTE, **options).posterior


def assert_follows(draws, nodes, shares):
    """The mass below each of some quantiles, within 5 standard errors."""
    draws, below = np.asarray(draws), np.cumsum(shares)
    for index in np.searchsorted(below, [0.01, 0.1, 0.5, 0.9, 0.99]):
        seen = 1.0 * (draws <= (nodes[index] + nodes[index + 1]) / 2)
        error = np.sqrt(below[index] * (1 - below[index]) / min(az.ess(seen, method="mean"), 4000))
        assert abs(seen.mean() - below[index]) < 5 * error


def assert_matches_grid(posterior, log_density, **axes):
    _, shares = grid_posterior(log_density, *axes.values())
    for axis, (name, nodes) in enumerate(axes.items()):
        assert_follows(posterior[name], nodes, shares.sum(1 - axis))


@pytest.mark.parametrize("flipped", [0, 1])
def test_a_logistic_regression_that_is_separated_or_nearly(flipped):
    x = np.linspace(-2, 2, 20)
    y = (x > 0.3) ^ (np.arange(20) == 9) * flipped
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * x, observed=y)

    def log_density(a, b):
        logits = (2 * y - 1) * (a[..., None] + b[..., None] * x)
        return special.log_expit(logits).sum(-1) - (a**2 + b**2) / 50

    axes = {"a": midpoints(-16, 8, 300), "b": midpoints(-2, 30, 300)}
    assert_matches_grid(sampled(model), log_density, **axes)


def test_a_level_with_no_counts_has_the_priors_tail():
    x, y = np.repeat([0, 1], 6), np.array([3, 1, 4, 2, 0, 5, 0, 0, 0, 0, 0, 0])
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * x), observed=y)

    def log_density(a, b):
        rates = np.exp(a[..., None] + b[..., None] * x)
        return stats.poisson.logpmf(y, rates).sum(-1) - (a**2 + b**2) / 50

    axes = {"a": midpoints(-1, 2.5, 300), "b": midpoints(-28, 2, 400)}
    assert_matches_grid(sampled(model), log_density, **axes)


@pytest.mark.parametrize("upper", [np.inf, 2.5])
def test_a_normal_whose_peak_is_cut_off(upper):
    x, y = np.tile([-1, 1], 8), stats.truncnorm.rvs(0.3, 2.8, -0.3, 1, size=16, random_state=0)
    with pm.Model() as model:
        mu = pm.Normal("a", 0, 3) + pm.Normal("b", 0, 3) * x
        pm.TruncatedNormal("y", mu, 1, lower=0, upper=upper, observed=y)

    def log_density(a, b):
        mu = a[..., None] + b[..., None] * x
        fit = stats.norm.logpdf(y, mu) - np.log(stats.norm.cdf(mu) - stats.norm.cdf(mu - upper))
        return fit.sum(-1) - (a**2 + b**2) / 18

    assert_matches_grid(
        sampled(model), log_density, a=midpoints(-5, 3, 200), b=midpoints(-4, 4, 200)
    )


def test_a_truncation_near_the_data_is_declined_if_the_scale_is_unknown():
    """About 3% of this posterior is on a ridge that the chains would miss."""
    y = stats.truncnorm.rvs(-1.5, np.inf, 1.5, 1, size=25, random_state=0)
    with pm.Model() as model:
        pm.TruncatedNormal("y", pm.Normal("mu", 0, 30), pm.HalfNormal("s", 30), lower=0, observed=y)
    with pytest.raises(conjmc.NotConjugateError, match="bent ridge"):
        sampled(model)


def test_groups_far_from_a_truncation_do_not_hide_one_that_is_near():
    """The second mean is below -3 with probability 0.17, where the chains would give 0.02."""
    near = stats.truncnorm.rvs(-1.2, np.inf, 1.2, 1, size=60, random_state=1)
    y = np.append(np.random.default_rng(0).normal(10, 1, 300), near)
    group = np.repeat([0, 1], [300, 60])
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 30, shape=2), pm.HalfNormal("sigma", 10, shape=2)
        pm.TruncatedNormal("y", mu[group], sigma[group], lower=0, observed=y)
    with pytest.raises(conjmc.NotConjugateError, match="bent ridge"):
        sampled(model)


def test_rows_with_known_weights_share_their_scale_under_a_truncation():
    rng = np.random.default_rng(0)
    sizes = rng.uniform(0.5, 2, 100)
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 30), pm.HalfNormal("sigma", 10) * sizes
        pm.TruncatedNormal("y", mu, sigma, lower=0, observed=rng.normal(30, sizes))
    assert sampled(model).attrs["conjmc_route"] == "nearly_conjugate"


def test_a_scale_with_a_normal_prior_is_not_started_at_zero():
    y = np.random.default_rng(0).gumbel(1, 3, 15)
    with pm.Model() as model:
        pm.Gumbel("y", pm.Normal("mu", 0, 3), pm.Normal("scale", 3, 1.5), observed=y)

    def log_density(mu, scale):
        fit = stats.gumbel_r.logpdf(y, mu[..., None], scale[..., None]).sum(-1)
        return fit - mu**2 / 18 + stats.norm.logpdf(scale, 3, 1.5)

    axes = {"mu": midpoints(-7, 9, 200), "scale": midpoints(0.5, 11, 200)}
    assert_matches_grid(sampled(model), log_density, **axes)


def test_a_dispersion_near_the_poisson_limit():
    y = np.random.default_rng(1).poisson(4, 40)
    with pm.Model() as model:
        alpha = pm.Gamma("alpha", 2, 0.1)
        pm.NegativeBinomial("y", mu=pt.exp(pm.Normal("a", 0, 3)), alpha=alpha, observed=y)

    def log_density(a, alpha):
        p = (alpha / (alpha + np.exp(a)))[..., None]
        fit = stats.nbinom.logpmf(y, alpha[..., None], p).sum(-1)
        return fit - a**2 / 18 + stats.gamma.logpdf(alpha, 2, scale=10)

    axes = {"a": midpoints(0.7, 2.1, 100), "alpha": midpoints(0, 200, 600)}
    assert_matches_grid(sampled(model), log_density, **axes)


def test_cutpoints_stay_in_order_about_a_category_that_no_one_chose():
    y = np.repeat([0, 2], [5, 7])
    with pm.Model() as model:
        cut = pm.Normal("cut", [-1, 1], 1.5, transform=pm.distributions.transforms.ordered)
        pm.OrderedLogistic("y", 0.0, cut, observed=y, compute_p=False)

    def log_density(low, high):
        fit = 5 * special.log_expit(low) + 7 * special.log_expit(-high)
        return np.where(low < high, fit - ((low + 1) ** 2 + (high - 1) ** 2) / 4.5, -np.inf)

    cut = conjmc.sample(2500, model=model, random_seed=1, progressbar=False).posterior["cut"].values
    axes = {"low": midpoints(-4, 3, 700), "high": midpoints(-3.005, 3.995, 700)}
    assert_matches_grid({"low": cut[..., 0], "high": cut[..., 1]}, log_density, **axes)


def test_a_regression_with_a_category_that_no_one_chose():
    x, y = np.tile([-1.0, 1.0], 8), np.array([0, 2] * 6 + [2, 0] * 2)
    with pm.Model() as model:
        cut = pm.Normal("cut", [-1, 1], 1.5, transform=pm.distributions.transforms.ordered)
        pm.OrderedLogistic("y", pm.Normal("b") * x, cut, observed=y, compute_p=False)

    def log_density(b, low, high):
        fit = 6 * (special.log_expit(low + b) + special.log_expit(b - high))
        fit += 2 * (special.log_expit(low - b) + special.log_expit(-b - high))
        prior = -(b**2) / 2 - ((low + 1) ** 2 + (high - 1) ** 2) / 4.5
        return np.where(low < high, fit + prior, -np.inf)

    nodes = midpoints(-2, 4, 60)
    _, shares = grid_posterior(log_density, nodes, midpoints(-4, 3, 100), midpoints(-3, 4, 101))
    assert_follows(sampled(model)["b"], nodes, shares.sum((1, 2)))


def test_a_dispersion_that_is_spread_up_to_its_uniform_priors_end():
    y = np.random.default_rng(2).negative_binomial(5, 0.6, 16)
    with pm.Model() as model:
        alpha = pm.Uniform("alpha", 0.5, 50)
        pm.NegativeBinomial("y", mu=pt.exp(pm.Normal("a", 0, 3)), alpha=alpha, observed=y)

    def log_density(a, alpha):
        p = (alpha / (alpha + np.exp(a)))[..., None]
        return stats.nbinom.logpmf(y, alpha[..., None], p).sum(-1) - a**2 / 18

    axes = {"a": midpoints(-0.5, 3, 150), "alpha": midpoints(0.5, 50, 500)}
    assert_matches_grid(sampled(model), log_density, **axes)


def test_a_cauchy_priors_tail_along_the_ridge_of_a_year():
    x, y = np.repeat([1990, 2010], 4), np.array([1, 0, 2, 1, 1, 3, 0, 1])
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Cauchy("a", 0, 1) + pm.Normal("b") * x), observed=y)

    def log_density(a, level):
        b = (level - a) / 2000
        rates = np.exp(level[..., None] + b[..., None] * (x - 2000))
        return stats.poisson.logpmf(y, rates).sum(-1) - np.log1p(a**2) - b**2 / 2

    nodes = midpoints(-300, 300, 4000)
    _, shares = grid_posterior(log_density, nodes, midpoints(-2.5, 2, 40))
    assert_follows(sampled(model)["a"], nodes, shares.sum(1))


def test_student_t_noise_about_a_known_mean_with_a_predictor_of_its_scale():
    x, y = np.linspace(-1, 1, 20), np.random.default_rng(0).standard_t(4, 20)
    with pm.Model() as model:
        b = pm.Normal("b", 0, pm.HalfNormal("s"))
        pm.StudentT("y", 4, mu=0, sigma=pt.exp(b * x), observed=y)

    def log_density(b, s):
        fit = stats.t.logpdf(y, 4, scale=np.exp(b[..., None] * x)).sum(-1)
        return fit + stats.norm.logpdf(b, 0, s) - s**2 / 2

    nodes = midpoints(0, 5, 100)
    _, shares = grid_posterior(log_density, midpoints(-3, 3, 400), nodes)
    assert_follows(sampled(model)["s"], nodes, shares.sum(0))


def test_a_level_with_no_counts_keeps_all_of_a_cauchy_priors_tail():
    x, y = np.repeat([0, 1], 6), np.array([3, 1, 4, 2, 0, 5, 0, 0, 0, 0, 0, 0])
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Normal("a", 0, 5) + pm.Cauchy("b", 0, 1) * x), observed=y)

    def log_density(a, angle):  # the arctangent of b, whose prior is flat
        rates = np.exp(a[..., None] + np.tan(angle)[..., None] * x)
        return stats.poisson.logpmf(y, rates).sum(-1) - a**2 / 50

    axes = {"a": midpoints(-1, 2.5, 60), "angle": midpoints(-np.pi / 2, 0.5, 2000)}
    posterior = sampled(model)
    draws = {"a": posterior["a"], "angle": np.arctan(posterior["b"])}
    assert_matches_grid(draws, log_density, **axes)


def flat_scale_of_two_groups(y):
    u = pm.Normal("u", 0, pm.HalfFlat("s"), shape=2)[np.arange(len(y)) % 2]
    pm.Poisson("y", pt.exp(pm.Flat("a") + u), observed=y)


def flat_log_scale(y):
    u = pm.Normal("u", 0, pt.exp(pm.Flat("s")), shape=4)[np.arange(len(y)) % 4]
    pm.Poisson("y", pt.exp(pm.Normal("a") + u), observed=y * (1 + (np.arange(len(y)) % 4 == 0)))


def dispersion_beyond_rounding(y):
    alpha = pt.exp(pm.Normal("k", 0, 10))
    pm.NegativeBinomial("y", mu=pt.exp(pm.Normal("a")), alpha=alpha, observed=y)


@pytest.mark.parametrize(
    "build", [flat_scale_of_two_groups, flat_log_scale, dispersion_beyond_rounding]
)
def test_mass_with_no_end_in_sight_is_handed_over(build, monkeypatch):
    monkeypatch.setattr("conjmc.plan.ROUTES", [x for x in ROUTES if "nearly" in x or "pymc" in x])
    with pm.Model() as model:
        build(np.random.default_rng(0).binomial(8, 0.4, 40))
    with pytest.raises(conjmc.NotConjugateError, match=r"may be improper|several modes"):
        sampled(model)


def hierarchy(rows, spread, centred, groups=40):
    rng = np.random.default_rng(rows)
    y = rng.binomial(rows, special.expit(0.4 + spread * rng.normal(size=groups)))
    with pm.Model() as model:
        a, sigma = pm.Normal("a", 0, 1.5), pm.HalfNormal("sigma", 1.5)
        u = pm.Normal("u", 0, sigma if centred else 1, shape=groups)
        pm.Binomial("y", rows, logit_p=a + (u if centred else sigma * u), observed=y)
    nodes, weights = special.roots_hermitenorm(80)

    def log_density(a, sigma):
        p = special.expit(a[..., None] + sigma[..., None] * nodes)
        counts = zip(*np.unique(y, return_counts=True), strict=True)
        fit = sum(
            n * np.log(stats.binom.pmf(k, rows, p) @ weights / weights.sum()) for k, n in counts
        )
        return fit + stats.norm.logpdf(a, 0, 1.5) + stats.halfnorm.logpdf(sigma, 0, 1.5)

    return model, log_density, {"a": midpoints(-2.5, 3, 70), "sigma": midpoints(0, 7, 350)}


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(("rows", "spread"), [(2, 1.5), (1, 1.0), (8, 0.0)])
def test_a_hierarchy_with_few_rows_a_group_or_no_spread(rows, spread, centred):
    model, log_density, axes = hierarchy(rows, spread, centred)
    assert_matches_grid(sampled(model), log_density, **axes)


@pytest.mark.parametrize(("rows", "spread"), [(2, 1.5), (8, 0.0)])
def test_the_evidence_of_a_hierarchy(rows, spread):
    model, log_density, axes = hierarchy(rows, spread, centred=True)
    expected, _ = grid_posterior(log_density, *axes.values())
    assert conjmc.log_evidence(model) == pytest.approx(expected, abs=0.05)


def test_a_prior_at_odds_with_the_data_is_handed_over():
    """Each of two modes has some weight, and one Gaussian would keep to one of them."""
    y = np.random.default_rng(0).normal(size=(5, 4)) / 10
    with pm.Model() as model:
        b = pm.Cauchy("b", [0, 0, 0, 4], 0.01)
        pm.Logistic("y", b, 1.0, observed=y)
    with pytest.raises(conjmc.NotConjugateError, match="several modes"):
        sampled(model)


@pytest.mark.parametrize(("chains", "draws"), [(1, 7), (3, 130), (70, 5)])
def test_any_number_of_chains_and_draws(chains, draws):
    posterior = sampled(hierarchy(8, 1.0, centred=False)[0], chains=chains, draws=draws)
    assert posterior["u"].shape == (chains, draws, 40)
    assert len(np.unique(posterior["a"][:, 0])) == chains


def test_a_seed_decides_the_draws():
    model = hierarchy(8, 1.0, centred=True)[0]
    first, again, other = (sampled(model, draws=100, random_seed=k)["u"] for k in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)


def test_many_rows_in_several_blocks_and_threads():
    rng = np.random.default_rng(2)
    x, group = rng.normal(size=9000), rng.integers(300, size=9000)
    effects = rng.normal(0, 0.7, 300)
    y = rng.poisson(np.exp(1 + 0.5 * x + effects[group]))
    with pm.Model() as model:
        u = pm.Normal("u", 1, 0.7, shape=300)
        pm.Poisson("y", pt.exp(0.5 * x + u[group]), observed=y)
    draws, nodes = sampled(model, draws=500)["u"].values, midpoints(-3, 5, 2000)[:, None]
    total, exposure = np.bincount(group, y), np.bincount(group, np.exp(0.5 * x))
    logps = total * nodes - exposure * np.exp(nodes) + stats.norm.logpdf(nodes, 1, 0.7)
    shares = special.softmax(logps, axis=0)
    mean = np.sum(shares * nodes, axis=0)
    scores = (draws - mean) / np.sqrt(np.sum(shares * (nodes - mean) ** 2, axis=0))
    assert np.abs(scores.mean((0, 1))).max() < 0.2
    assert scores.var() == pytest.approx(1, abs=0.03)


def test_a_logistic_hierarchy_with_two_rows_a_group_is_calibrated():
    group = np.arange(40) // 2
    with pm.Model():
        u = pm.Normal("u", 0, pm.HalfNormal("sigma", 1.5), shape=20)
        pm.Bernoulli("y", logit_p=pm.Normal("a") + u[group], observed=group % 2)
        report = conjmc.calibrate(
            simulations=20, draws=250, route=ROUTE, random_seed=0, progressbar=False
        )
    assert report.verdict == "calibrated"
