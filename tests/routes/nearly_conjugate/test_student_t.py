"""Heavy tails, which give a posterior several modes: the draws are right, or the route gives up."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import conjmc
from conjmc.graph.read.pymc_model import read_model
from conjmc.plan import Planner

ROUTE = "nearly_conjugate"
RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=(120, 5)), RNG.integers(12, size=120)
Y = X @ np.arange(5) / 3 + RNG.normal(size=12)[GROUP] + RNG.standard_t(3, 120)
QUICK = {"progressbar": False, "random_seed": 0}


def sampled(draws=500, **options):
    return conjmc.sample(draws, route=ROUTE, **QUICK, **options)["posterior"]


def rivals(model):
    """The starts that the next route gets, once this one has given up."""
    plan = Planner(read_model(model)).checked(np.random.default_rng(0), [{}])
    assert plan.route == "mcmc"
    assert "several modes" in repr(plan.reason)
    [modes] = plan.context.rivals
    return modes


def regression(nu):
    mean = pm.Normal("intercept", 0, 5) + X @ pm.Normal("w", 0, 2, shape=5)
    pm.StudentT("y", nu=nu, mu=mean, sigma=pm.HalfNormal("sigma", 2), observed=Y)


def hierarchy(nu):
    effect = pm.Normal("effect", shape=12) * pm.HalfNormal("spread", 1)
    mean = pm.Flat("intercept") + effect[GROUP] + X @ pm.Normal("w", 0, 2, shape=5)
    pm.StudentT("y", nu=nu, mu=mean, lam=pm.Gamma("lam", 2, 2, shape=2)[GROUP % 2], observed=Y)


CASES = {
    "location and scale": (lambda: conjmc.models.student_t(Y), "quadrature"),
    "regression": (lambda: regression(4), "collapsed"),
    "regression, nu unknown": (lambda: regression(pm.Gamma("nu", 2, 0.1)), "collapsed"),
    "hierarchy": (lambda: hierarchy(4), ROUTE),
    "hierarchy, nu unknown": (lambda: hierarchy(1 + pm.Exponential("nu", 0.1)), ROUTE),
}


@pytest.mark.usefixtures("_rare_alarms")
@pytest.mark.parametrize("name", CASES)
def test_the_draws_agree_with_mcmc(name):
    build, route = CASES[name]
    with pm.Model() as model:
        built = build()
    report = conjmc.validate(built or model, target_accept=0.95, **QUICK)
    assert report.idata["posterior"].attrs["conjmc_route"] == route
    assert report.verdict == "agrees", report


def test_many_predictors_with_known_noise():
    with pm.Model():
        pm.StudentT("y", nu=3, mu=pm.Normal("w", shape=120), observed=Y)
        draws = sampled(2500)["w"].values.reshape(-1, 120)
    grid = np.linspace(-8, 8, 801)[:, None]
    density = stats.norm.pdf(grid) * stats.t.pdf(Y - grid, 3)
    assert_allclose(draws.mean(0), np.average(grid + 0 * Y, axis=0, weights=density), atol=0.1)


def test_a_spread_on_the_log_scale_makes_a_hierarchy():
    with pm.Model():
        effect = pm.math.exp(pm.Normal("log_spread")) * pm.Normal("z", shape=12)
        pm.StudentT("y", nu=4, mu=effect[GROUP], observed=Y)
        assert conjmc.explain().route == ROUTE


def test_a_hierarchy_ignores_rows_of_high_leverage():
    rng, group = np.random.default_rng(1), np.arange(100) % 10
    x = rng.normal(size=(100, 2))
    y = 1 + x @ [2, 2.0] + rng.normal(size=10)[group] + rng.normal(0, 0.5, 100)
    x[:5, 0] += 50
    with pm.Model():
        effect = pm.Normal("effect", 0, pm.HalfNormal("spread", 3), shape=10)
        mean = pm.Normal("a", 0, 10) + effect[group] + x @ pm.Normal("b", 0, 10, shape=2)
        pm.StudentT("y", nu=2, mu=mean, sigma=pm.HalfNormal("sigma", 5), observed=y)
        slopes = sampled(100)["b"][..., 0].mean("draw")
    clean = np.linalg.lstsq(np.hstack([x, np.eye(10)[group]])[5:], y[5:])[0][0]
    assert_allclose(slopes, clean, atol=0.1)


SPOILT = {  # the rows, and what is added to their predictors and to their outcome
    "one predictor": (25, lambda x, _: (50 * np.eye(40)[0], 0)),
    "all predictors": (25, lambda x, b: (3 * np.sign(b), 0)),
    "another level": (150, lambda x, _: (0, 60)),
    "another slope": (200, lambda x, _: (0, 60 * x[:, 0])),
}


@pytest.mark.parametrize(("name", "unit"), list(zip(SPOILT, [1e6, 1, 1e-6, 1], strict=True)))
def test_a_wide_regression_ignores_spoilt_rows(name, unit):
    rng, (count, spoil) = np.random.default_rng(1), SPOILT[name]
    x, b = rng.normal(size=(500, 40)), np.append(4, rng.normal(size=39))
    y = x @ b + rng.normal(0, 0.5, 500)
    in_x, in_y = spoil(x[:count], b)
    x[:count] += in_x
    y[:count] += in_y
    with pm.Model():
        mean = pm.Normal("a", 0, 30 * unit) + x @ pm.Normal("b", 0, 10 * unit, shape=40)
        pm.Cauchy("y", mean, pm.HalfNormal("sigma", 5 * unit), observed=y * unit)
        found = sampled(100)["b"].mean(("chain", "draw")) / unit
    assert_allclose(found, np.linalg.lstsq(x[count:], y[count:])[0], atol=0.15)


def clustered(groups, split, shift=0.4):
    """The rows of the first few groups lie in two clusters, about 2 and -2."""
    rng, group = np.random.default_rng(0), np.arange(12 * groups) % groups
    y = rng.normal(0, 0.2, len(group)) + rng.normal(size=groups)[group]
    for index in range(split):
        y[group == index] = np.append(2 + (noise := rng.normal(0, 0.2, 6)), -2 - noise) + shift
    return group, y


def by_integration(group, y, sigma, effects, spreads, prior):
    """The posterior of the spread, and that of the first effect, on grids."""
    fits = [stats.t.logpdf(y[group == g, None], 2, effects, sigma).sum(0) for g in np.unique(group)]
    fits = special.softmax(fits, axis=1)
    given = stats.norm.pdf(effects[:, None], 0, spreads)
    of_spread = special.softmax(
        np.log(fits @ given).sum(0) + stats.halfnorm.logpdf(spreads, 0, prior)
    )
    return of_spread, fits[0] * (given @ (of_spread / (fits[0] @ given)))


@pytest.mark.parametrize(
    ("groups", "split", "centred"), [(5, 1, True), (5, 1, False), (200, 1, False), (40, 12, True)]
)
def test_a_groups_two_clusters_get_their_shares(groups, split, centred):
    group, y = clustered(groups, split)
    with pm.Model():
        spread = pm.HalfNormal("spread", 2)
        effect = pm.Normal("a", 0, spread if centred else 1, shape=groups)
        effect *= 1 if centred else spread
        pm.Deterministic("upper", 1.0 * (effect[0] > 0.4))
        pm.StudentT("y", nu=2, mu=effect[group], sigma=0.2, observed=y)
        shares = sampled(1000)["upper"].mean("draw")
    grid = np.linspace(-6, 6, 1201)
    _, of_effect = by_integration(group, y, 0.2, grid, np.linspace(0.2, 8, 400), 2)
    expected = of_effect[grid > 0.4].sum()
    assert 0.1 < expected < 0.4
    assert_allclose(shares, expected, atol=0.1)
    assert_allclose(shares.mean(), expected, atol=0.05)


def test_an_effect_sides_with_its_prior_or_with_its_row():
    y, grid = np.append(6.5, np.random.default_rng(0).normal(size=60)), np.linspace(-6, 13, 4001)
    with pm.Model():
        effect = pm.StudentT("effect", nu=6, mu=0, sigma=0.7, shape=61)
        pm.StudentT("y", nu=6, mu=effect, sigma=0.5, observed=y)
        share = np.mean(sampled(1000)["effect"].values[..., 0] > 3)
    density = stats.t.pdf(grid, 6, 0, 0.7) * stats.t.pdf(grid, 6, 6.5, 0.5)
    assert share == pytest.approx(np.average(grid > 3, weights=density), abs=0.04)


LINKED = {
    "a covariance": lambda: pm.MvNormal("a", np.zeros(50), 4 * np.eye(50) + 1e4),
    "a zero sum": lambda: pm.ZeroSumNormal("a", pm.HalfNormal("spread", 2), shape=50),
}


@pytest.mark.parametrize("name", LINKED)
def test_two_clusters_are_handed_over_where_the_effect_cannot_jump(name):
    group, y = clustered(50, 1, shift=0)
    with pm.Model() as model:
        mean = LINKED[name]() + pm.Normal("intercept", 0, 100)
        pm.StudentT("y", nu=2, mu=mean[group], sigma=0.1, observed=y)
    fitted = [mode["a"][0] + mode["intercept"] for mode in rivals(model)]
    assert_allclose([min(fitted), max(fitted)], [-2, 2], atol=0.3)


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("rows", [4, 8, 14])
def test_an_outlying_group_or_a_wide_spread(rows, centred):
    rng, group = np.random.default_rng(4), np.arange(45 * rows) % 45
    y = np.append(23, rng.normal(0, 0.5, 44))[group]
    y += rng.normal(0, 0.5, len(group))
    with pm.Model() as model:
        spread = pm.HalfNormal("spread", 10)
        effect = pm.Normal("a", 0, spread if centred else 1, shape=45) * (1 if centred else spread)
        pm.StudentT("y", nu=2, mu=effect[group], sigma=0.5, observed=y)
    spreads = np.linspace(0.1, 12, 600)
    of_spread, _ = by_integration(group, y, 0.5, np.linspace(-5, 35, 2000), spreads, 10)
    wide = of_spread[spreads > 1.2].sum()
    if rows == 8:
        assert 0.01 < wide < 0.99
        assert sorted(mode["spread"] > 1.2 for mode in rivals(model)) == [False, True]
    else:
        found = sampled(100, model=model)["spread"]
        assert np.mean(found.values > 1.2) == pytest.approx(wide, abs=0.01)


def test_one_of_many_priors_at_odds_with_the_data_is_handed_over():
    """By integration, its narrow peak five standard errors out has half of the mass."""
    rng = np.random.default_rng(5)
    x, y = rng.normal(size=(200, 45)), rng.normal(size=200)
    fit, error = np.linalg.lstsq(x, y)[0][0], np.linalg.inv(x.T @ x)[0, 0] ** 0.5
    first = np.arange(45) == 0
    with pm.Model() as model:
        b = pm.Cauchy("b", first * (fit + 5 * error), np.where(first, 1e-4 * error, 2.5))
        pm.Normal("y", x @ b, 1, observed=y)
    found = sorted((mode["b"][0] - fit) / error for mode in rivals(model))
    assert_allclose(found, [0.44, 5], atol=0.3)


def test_few_rows_a_group_where_outliers_leave_no_curvature():
    rng = np.random.default_rng(100)
    group = rng.integers(100, size=400)
    y = rng.normal(size=100)[group] + rng.standard_t(2, 400) / 2
    with pm.Model():
        effect = pm.Normal("a", 0, pm.HalfNormal("spread", 2), shape=100)
        pm.StudentT("y", nu=2, mu=effect[group], sigma=pm.HalfNormal("sigma", 2), observed=y)
        posterior = sampled()
    effects, spreads = np.linspace(-7, 7, 281), np.linspace(0.6, 1.6, 30)
    sigmas, logps = np.linspace(0.3, 0.8, 30), []
    for sigma in sigmas:
        fits = np.exp(np.eye(100)[group].T @ stats.t.logpdf(y[:, None], 2, effects, sigma))
        marginals = fits @ stats.norm.pdf(effects[:, None], 0, spreads)
        logps.append(np.log(marginals).sum(0) - (sigma**2 + spreads**2) / 8)
    shares = special.softmax(logps)
    assert posterior["sigma"].mean() == pytest.approx(shares.sum(1) @ sigmas, abs=0.008)
    assert posterior["spread"].mean() == pytest.approx(shares.sum(0) @ spreads, abs=0.02)


def test_a_narrow_regression_of_many_rows_ignores_outliers_of_high_leverage():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 8))
    y = x.sum(1) + rng.normal(0, 0.1, 3000)
    x[:300, 0], y[:300] = rng.normal(10, 0.5, 300), x[:300, 1:].sum(1) - 10
    with pm.Model() as model:
        mean = x @ pm.Normal("b", 0, 5, shape=8)
        pm.StudentT("y", nu=2, mu=mean, sigma=pm.HalfNormal("sigma"), observed=y)
    posterior = conjmc.sample(200, model=model, random_seed=1, progressbar=False).posterior
    assert posterior.attrs["conjmc_route"] == "nearly_conjugate"
    np.testing.assert_allclose(posterior["b"].mean(("chain", "draw")), 1, atol=0.02)
