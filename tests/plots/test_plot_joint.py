"""Joint contours: the mass inside each, by integration of SciPy's densities over textbook forms."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.path import Path
from numpy.testing import assert_allclose
from scipy import stats

import conjmc
from conjmc import models, plots
from tests.plot_reading import words

RNG = np.random.default_rng(0)
Y = RNG.normal(5, 2, 12)
TABLE = RNG.multivariate_normal([1, 20, 3], [[1, 8, 0], [8, 100, -5], [0, -5, 1]], 9)
TRIANGLE = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
UNIFORM = stats.qmc.Sobol(2, rng=0).random_base2(13)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def inside(region, points):
    """By the even-odd rule, since a region may have holes."""
    rings = [Path(ring) for ring in region.get_paths()[0].to_polygons()]
    return np.sum([ring.contains_points(points) for ring in rings], axis=0) % 2 == 1


def outlines(panel):
    """The lines of the outer and inner contours."""
    return [path.vertices for path in panel.collections[-1].get_paths()]


def check(panel, log_density, masses=(0.89, 0.5), atol=0.004):
    """Each region holds its mass; one from a closed form is bounded by a line of equal density."""
    for region, mass in zip(panel.collections[:2], masses, strict=True):
        vertices = region.get_paths()[0].vertices
        low, size = vertices.min(0), np.ptp(vertices, axis=0)
        points = low + size * UNIFORM
        within = points[inside(region, points)]
        found = np.exp(log_density(*within.T)).sum() * size.prod() / len(points)
        assert_allclose(found, mass, atol=atol + 0.005)
    if "draws" not in panel.get_title():
        for line in outlines(panel):
            assert np.ptp(log_density(*line.T)) < 0.02


def of_pairs(frozen):
    return lambda x, y: frozen.logpdf(np.column_stack([x, y]))


def normal_gamma(mu0, beta, a, b, y=()):
    n, mean = len(y), np.mean(y) if len(y) else 0
    b += np.sum((np.array(y) - mean) ** 2) / 2 + beta * n * (mean - mu0) ** 2 / (2 * (beta + n))
    loc = (beta * mu0 + n * mean) / (beta + n)
    return lambda mu, tau: (
        stats.gamma.logpdf(tau, a + n / 2, scale=1 / b)
        + stats.norm.logpdf(mu, loc, ((beta + n) * tau) ** -0.5)
    )


def test_normal_gamma_prior_beside_posterior():
    model = models.normal_gamma(Y, mu0=4, beta=2, a=3, b=6)
    prior, posterior = plots.plot_joint(model).axes
    check(prior, normal_gamma(4, 2, 3, 6))
    check(posterior, normal_gamma(4, 2, 3, 6, Y))
    assert [prior.get_title(), posterior.get_title()] == ["prior", "posterior"]
    assert (posterior.get_xlabel(), posterior.get_ylabel()) == ("mu", "precision")
    assert prior.get_xlim() == posterior.get_xlim()

    figure = plots.plot_joint(conjmc.posterior(model), ["precision", "mu"], ci_prob=0.95)
    check(figure.axes[1], lambda tau, mu: normal_gamma(4, 2, 3, 6, Y)(mu, tau), (0.95, 0.5))
    assert "95% of the mass" in words(figure)


def test_an_arms_mean_and_variance_after_an_update():
    with pm.Model(coords={"arm": ["a", "b"]}):
        variance = pm.InverseGamma("variance", 3, 6, dims="arm")
        mu, arm = pm.Normal("mu", 4, (variance / 2) ** 0.5, dims="arm"), pm.Data("index", [0, 0])
        pm.Normal("y", mu[arm], variance[arm] ** 0.5, observed=pm.Data("seen", [1.0, 2.0]))
        post = conjmc.posterior().update({"index": np.ones(12, int), "y": Y})
    panel = plots.plot_joint(post, coords={"arm": "b"}).axes[1]
    check(panel, lambda mu, v: normal_gamma(4, 2, 3, 6, Y)(mu, 1 / v) - 2 * np.log(v))

    # Each mean has its own variance, so they are independent and not a bivariate t.
    first, second = stats.t(8, 2.75, (9.375 / 16) ** 0.5), post["mu"]
    check(
        plots.plot_joint(post, "mu").axes[1],
        lambda a, b: first.logpdf(a) + second.logpdf(b[:, None])[:, 1],
    )


@pytest.mark.parametrize(("beta", "a", "panels"), [(1e-6, 0.001, 1), (1e-6, 2, 2)])
def test_a_diffuse_prior_leaves_the_posterior_framed(beta, a, panels):
    figure = plots.plot_joint(models.normal_gamma(Y, mu0=0, beta=beta, a=a, b=a))
    panel = figure.axes[-1]
    check(panel, normal_gamma(0, beta, a, a, Y))
    view = np.array([panel.get_xlim(), panel.get_ylim()])
    assert np.all(np.ptp(outlines(panel)[0], axis=0) > 0.7 * np.ptp(view, axis=1))
    assert len(figure.axes) == panels
    assert ("too diffuse" if panels == 1 else "scales differ") in figure.get_supxlabel()


def test_a_mean_in_two_dimensions():
    cov, names = np.array([[1, 9.9], [9.9, 100]]), ["$5^{ or $10", "_a"]
    table = pd.DataFrame(TABLE[:, :2], columns=names)
    figure = plots.plot_joint(models.mvnormal_mean(table, cov, mu0=[0, 0], cov0=50 * np.eye(2)))
    after = np.linalg.inv(np.eye(2) / 50 + 9 * np.linalg.inv(cov))
    mean = after @ np.linalg.solve(cov, table.sum())
    check(figure.axes[0], of_pairs(stats.multivariate_normal([0, 0], 50)))
    check(figure.axes[1], of_pairs(stats.multivariate_normal(mean, after)))
    assert {f"mu[{name}]" for name in names} <= set(words(figure))


def test_two_of_three_means_under_a_wishart():
    model = models.normal_wishart(TABLE, mu0=np.zeros(3), beta=0.01, nu=4, scale=np.eye(3))
    mean, chosen = TABLE.mean(0), [2, 1]
    scatter = np.eye(3) + 8 * np.cov(TABLE.T) + 0.09 / 9.01 * np.outer(mean, mean)
    shape = scatter[np.ix_(chosen, chosen)] / (9.01 * 11)
    panel = plots.plot_joint(model, "mu", coords={"feature": chosen}).axes[-1]
    check(panel, of_pairs(stats.multivariate_t(9 * mean[chosen] / 9.01, shape, 11)))
    assert panel.get_title() == "posterior"


def test_two_regression_weights_of_different_variables():
    x, y = TABLE[:, 0], TABLE[:, 1]
    with pm.Model() as model:
        tau = pm.Gamma("tau", 2, 3)
        a, b = (pm.Normal(name, 0, tau=0.1 * tau) for name in "ab")
        pm.Normal("y", a + b * x, tau=tau, observed=y)
    design = np.column_stack([x, np.ones(9)])
    precision = 0.1 * np.eye(2) + design.T @ design
    mean = np.linalg.solve(precision, design.T @ y)
    rate = 3 + (y @ y - mean @ precision @ mean) / 2
    oracle = stats.multivariate_t(mean, rate / 6.5 * np.linalg.inv(precision), 13)
    panel = plots.plot_joint(model, ["b", "a"]).axes[1]
    check(panel, of_pairs(oracle))
    assert panel.get_title() == "posterior"


def test_two_rates_under_a_uniform_prior():
    with pm.Model() as model:
        pm.Binomial("y", [30, 40], pm.Beta("p", 1, 1, shape=2), observed=[3, 20])
    prior, posterior = plots.plot_joint(model).axes
    check(posterior, lambda a, b: stats.beta.logpdf(a, 4, 28) + stats.beta.logpdf(b, 21, 21))
    assert prior.get_title() == "prior, uniform"
    assert len(prior.collections) == 1


def test_contours_from_draws_hold_their_mass():
    model = models.normal_gamma(Y, mu0=4, beta=2, a=3, b=6)
    idata = conjmc.posterior(model).sample(4000, random_seed=0)
    panel = plots.plot_joint(model, idata=idata).axes[1]
    assert panel.get_title() == "posterior, from draws"
    check(panel, normal_gamma(4, 2, 3, 6, Y), atol=0.016)  # 4 standard errors


def test_a_deterministic_is_drawn_jointly_with_its_source():
    with pm.Model() as model:
        pm.Deterministic("total", pm.Normal("a", 0, 1) + pm.Normal("b", 0, 0.1))
    for panel in plots.plot_joint(model, ["a", "total"]).axes:
        check(panel, of_pairs(stats.multivariate_normal([0, 0], [[1, 1], [1, 1.01]])), atol=0.022)


def dirichlet_draws(a):
    first = stats.beta.ppf(UNIFORM[:, 0], a[0], a[1] + a[2])
    second = (1 - first) * stats.beta.ppf(UNIFORM[:, 1], a[1], a[2])
    return np.column_stack([first, second, 1 - first - second])


def check_simplex(panel, a, atol=0.008):
    points = dirichlet_draws(a) @ TRIANGLE
    for region, mass in zip(panel.collections[:2], (0.89, 0.5), strict=True):
        assert_allclose(inside(region, points).mean(), mass, atol=atol)


@settings(max_examples=4, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 30), min_size=3, max_size=3), st.sampled_from([0.6, 2.0, 5.0]))
def test_simplex_regions_hold_their_mass(counts, alpha):
    figure = plots.plot_simplex(models.dirichlet_multinomial(counts, alpha=alpha))
    check_simplex(figure.axes[0], [alpha] * 3)
    check_simplex(figure.axes[1], alpha + np.array(counts))
    plt.close(figure)


def test_simplex_corners_scales_and_levels():
    counts = pd.Series([50_000, 20_000, 900], ["$5^{ or $10", "_a", "<b>"])
    figure = plots.plot_simplex(models.dirichlet_multinomial(counts, alpha=1))
    prior, whole, enlarged = figure.axes
    assert (prior.get_title(), enlarged.get_title()) == ("prior, uniform", "posterior, enlarged")
    assert set(counts.index) <= set(words(figure))
    to_shares = np.linalg.inv(np.column_stack([TRIANGLE, np.ones(3)]))
    corners = {text.get_text().replace("\\", ""): text.xy for text in whole.texts}
    assert_allclose([corners[label] for label in counts.index], TRIANGLE)
    for text in enlarged.texts:
        if text.get_text()[0] == "0":
            assert np.isclose([*text.xy, 1] @ to_shares, float(text.get_text())).any()
    check_simplex(enlarged, counts.to_numpy() + 1)
    line = outlines(enlarged)[0]
    shares = np.column_stack([line, np.ones(len(line))]) @ to_shares
    assert np.ptp(stats.dirichlet.logpdf(shares.T, counts + 1)) < 0.02
    assert np.ptp(line[:, 0]) > 0.3 * np.ptp(enlarged.get_xlim())


def test_one_arms_simplex_in_another_order_and_from_draws():
    with pm.Model(coords={"arm": ["a", "b"], "plan": list("xyz")}) as model:
        p = pm.Dirichlet("p", np.full((2, 3), 2), dims=("arm", "plan"))
        pm.Multinomial("y", 20, p, observed=[[20, 0, 0], [2, 6, 12]])
    coords = {"arm": "b", "plan": list("zxy")}
    check_simplex(plots.plot_simplex(model, coords=coords).axes[1], [14, 4, 8])
    idata = conjmc.posterior(model).sample(4000, random_seed=0)
    figure = plots.plot_simplex(model, "p", idata=idata, coords=coords)
    check_simplex(figure.axes[1], [14, 4, 8], atol=0.022)
    assert figure.get_supxlabel() == "p[b]"


def test_mass_on_the_edges_is_shown_as_draws():
    prior = plots.plot_simplex(models.dirichlet_multinomial([3, 4, 5], alpha=0.01)).axes[0]
    assert prior.get_title() == "prior: 400 draws"
    distances = np.linalg.norm(prior.lines[-1].get_xydata()[:, None] - TRIANGLE, axis=-1)
    assert np.all((distances < 0.05).mean(0) > 0.2)


def test_bad_requests_leave_no_figure():
    with pm.Model() as model:
        p = pm.Beta("p", 2, 2)
        pm.Deterministic("q", 1 - p)
        pm.Poisson("k", 3)
        pm.Normal("w", shape=3)
        pm.Dirichlet("two", np.ones(2))
    post = conjmc.posterior(model)
    for message, call in [
        ("has 3 .3 of `w`", lambda: plots.plot_joint(post, "w")),
        ("`k` is discrete", lambda: plots.plot_joint(post, ["p", "k"])),
        ("no joint density", lambda: plots.plot_joint(post, ["p", "q"])),
        ("no joint density", lambda: plots.plot_joint(post, "two")),
        ("2 of `two`", lambda: plots.plot_simplex(post, "two")),
        ("not shares", lambda: plots.plot_simplex(post, "w")),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert not plt.get_fignums()
