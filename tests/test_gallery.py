"""Models of the kinds in PyMC's example gallery and the textbooks, in their authors' idiom."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.graph.replace import graph_replace
from scipy import interpolate, stats

import conjmc
from conjmc.errors import Kind
from tests.oracles import (
    UNCOMPILED,
    assert_mean,
    flat_draws,
    gaussian_posterior,
    grid_posterior,
    log_joint,
    midpoints,
)
from tests.versions import IS_OLD_PYMC

GALLERY = {}


def takes(route):
    def register(write):
        def build():
            with pm.Model() as model:
                write(np.random.default_rng(0), model)
            return model

        GALLERY[write.__name__] = build, route
        return write

    return register


@takes("collapsed")
def best(rng, model):
    drug, placebo = 102 + 2 * rng.standard_t(3, 47), 100 + rng.standard_t(3, 42)
    pooled = np.concatenate([drug, placebo])
    means = [pm.Normal(f"group{i}_mean", pooled.mean(), 2 * pooled.std()) for i in (1, 2)]
    stds = [pm.Uniform(f"group{i}_std", lower=0.1, upper=10) for i in (1, 2)]
    nu = pm.Deterministic("nu", pm.Exponential("nu_minus_one", 1 / 29.0) + 1)
    pm.StudentT("drug", nu=nu, mu=means[0], lam=stds[0] ** -2, observed=drug)
    pm.StudentT("placebo", nu=nu, mu=means[1], lam=stds[1] ** -2, observed=placebo)
    difference = pm.Deterministic("difference of means", means[0] - means[1])
    pm.Deterministic("effect size", difference / np.sqrt((stds[0] ** 2 + stds[1] ** 2) / 2))


@takes("quadrature")
def rat_tumours(rng, model):
    n = rng.integers(15, 50, 71)
    ab = pm.HalfNormal("ab", sigma=10, shape=2)
    pm.Potential("p(a, b)", pt.log(pt.pow(pt.sum(ab), -5 / 2)))
    pm.Deterministic("X", pt.log(ab[0] / ab[1]))
    pm.Deterministic("Z", pt.log(pt.sum(ab)))
    theta = pm.Beta("theta", alpha=ab[0], beta=ab[1], shape=71)
    pm.Binomial("y", p=theta, n=n, observed=rng.binomial(n, rng.beta(2.4, 14, 71)))


@takes("quadrature")
def therapeutic_touch(rng, model):
    practitioner = np.repeat(np.arange(28), 10)
    correct = rng.binomial(1, rng.beta(8, 10, 28)[practitioner])
    omega = pm.Beta("omega", 1.0, 1.0)
    kappa = pm.Deterministic("kappa", pm.Gamma("kappa_minus2", mu=10, sigma=10) + 2)
    theta = pm.Beta("theta", omega * (kappa - 2) + 1, (1 - omega) * (kappa - 2) + 1, shape=28)
    pm.Bernoulli("y", theta[practitioner], observed=correct)


@takes("quadrature")
def text_messages(rng, model):
    counts = rng.poisson(np.where(np.arange(74) < 45, 18, 23))
    lambda_1 = pm.Exponential("lambda_1", 1 / counts.mean())
    lambda_2 = pm.Exponential("lambda_2", 1 / counts.mean())
    tau = pm.DiscreteUniform("tau", lower=0, upper=73)
    pm.Poisson("obs", pm.math.switch(tau > np.arange(74), lambda_1, lambda_2), observed=counts)


@takes("quadrature")
def local_level(rng, model):
    y = np.cumsum(rng.normal(0, 0.5, 100)) + rng.normal(0, 1, 100)
    step = pm.HalfNormal("step", 1)
    level = pm.GaussianRandomWalk("level", sigma=step, init_dist=pm.Normal.dist(0, 10), shape=100)
    pm.Normal("y", level, pm.HalfNormal("sigma", 2), observed=y)


@takes("quadrature")
def rolling_regression(rng, model):
    x = rng.normal(size=120)
    y = np.cumsum(rng.normal(0, 0.1, 120)) + (1 + np.cumsum(rng.normal(0, 0.1, 120))) * x
    model.add_coord("time", np.arange(120))
    start = pm.Normal.dist(0, 10)
    sigma_alpha, sigma_beta = pm.Exponential("sigma_alpha", 5.0), pm.Exponential("sigma_beta", 5.0)
    alpha = pm.GaussianRandomWalk("alpha", sigma=sigma_alpha, init_dist=start, dims="time")
    beta = pm.GaussianRandomWalk("beta", sigma=sigma_beta, init_dist=start, dims="time")
    mu, sd = alpha + beta * pm.Data("x", x, dims="time"), pm.HalfNormal("sd", sigma=0.5)
    pm.Normal("y", mu=mu, sigma=sd, observed=y + rng.normal(0, 0.2, 120), dims="time")


def autoregression(rng, count, first, second=0.0):
    y = rng.normal(size=count)
    for t in range(2, count):
        y[t] += first * y[t - 1] + second * y[t - 2]
    return y


@takes("quadrature")
def ar2(rng, model):
    rho = pm.Normal("rho", mu=0.0, sigma=1.0, shape=3)
    tau = pm.Exponential("tau", lam=0.5)
    y, start = 2 + autoregression(rng, 200, 0.8, -0.3), pm.Normal.dist(0, 10)
    pm.AR("y", rho=rho, tau=tau, constant=True, init_dist=start, observed=y)


@takes("collapsed")
def structural_ar(rng, model):
    t = np.arange(100)
    y = 2 * autoregression(rng, 100, 0.7) + 0.1 * t + rng.normal(0, 1, 100)
    model.add_coord("obs_id", t)
    coefs, sigma = pm.Normal("coefs", [0, 0.2], [1, 0.3]), pm.HalfNormal("sigma", 4)
    start = pm.Normal.dist(0, 3, size=1)
    ar = pm.AR("ar", coefs, sigma=sigma, init_dist=start, constant=True, steps=99, dims="obs_id")
    slope = pm.Normal("slope", 0, 0.2)
    trend = pm.Deterministic("trend", slope * pm.Data("t", t, dims="obs_id"), dims="obs_id")
    noise = pm.Gamma("noise", mu=1, sigma=0.3)
    pm.Normal("likelihood", mu=ar + trend, sigma=noise, observed=y, dims="obs_id")


@takes("collapsed")
def multivariate_walk(rng, model):
    section = np.repeat(np.arange(20), 5)
    path = np.cumsum(rng.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 20), axis=0)
    chol, *_ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfCauchy.dist(2.5))
    start = pm.MvNormal.dist(np.zeros(2), 25 * np.eye(2))
    alpha = pm.MvGaussianRandomWalk(
        "alpha", mu=np.zeros(2), chol=chol, init_dist=start, shape=(20, 2)
    )
    y = path[section] + rng.normal(0, 0.5, (100, 2))
    pm.Normal("y", mu=alpha[section], sigma=pm.HalfNormal("sigma", 1.0), observed=y)


@takes("quadrature")
def cherry_blossom_splines(rng, model):
    year = np.sort(rng.uniform(800, 2000, 200))
    knots = np.pad(np.quantile(year, np.linspace(0, 1, 10)), 3, mode="edge")
    basis = interpolate.BSpline.design_matrix(year, knots, 3).toarray()
    a, w = pm.Normal("a", 100, 5), pm.Normal("w", mu=0, sigma=3, size=basis.shape[1])
    mu = pm.Deterministic("mu", a + pm.math.dot(np.asarray(basis, order="F"), w.T))
    day = 104 + 4 * np.sin(year / 130) + rng.normal(0, 6, 200)
    pm.Normal("D", mu=mu, sigma=pm.Exponential("sigma", 1), observed=day)


@takes("quadrature")
def marginal_gp(rng, model):
    x = np.linspace(0, 10, 25)[:, None]
    ell, eta = pm.Gamma("ell", alpha=2, beta=1), pm.HalfNormal("eta", sigma=3)
    gp = pm.gp.Marginal(cov_func=eta**2 * pm.gp.cov.Matern52(1, ell))
    y = 2 * np.sin(x[:, 0]) + rng.normal(0, 0.5, 25)
    gp.marginal_likelihood("y", X=x, y=y, sigma=pm.HalfNormal("sigma", 1))


@takes("quadrature")
def hilbert_space_gp(rng, model):
    x = np.linspace(0, 10, 100)[:, None]
    ell, eta = pm.InverseGamma("ell", mu=1.5, sigma=0.5), pm.Exponential("eta", scale=1.0)
    gp = pm.gp.HSGP(m=[20], c=1.5, cov_func=eta**2 * pm.gp.cov.Matern52(1, ls=ell))
    y = 2 * np.sin(x[:, 0]) + rng.normal(0, 0.5, 100)
    pm.Normal("y", mu=gp.prior("f", X=x), sigma=pm.Exponential("sigma", scale=1.0), observed=y)


@takes("quadrature")
def mediation(rng, model):
    x = rng.normal(size=75)
    m = 0.5 * x + rng.normal(0, 0.5, 75)
    y = 0.6 * m + 0.3 * x + rng.normal(0, 0.5, 75)
    x = pm.Data("x", x)
    im, iy, a, b, direct = (pm.Normal(name, 0, 10) for name in ("im", "iy", "a", "b", "cprime"))
    m = pm.Normal("m", mu=im + a * x, sigma=pm.HalfCauchy("sigma_m", 1), observed=m)
    pm.Normal("y", mu=iy + b * m + direct * x, sigma=pm.HalfCauchy("sigma_y", 1), observed=y)
    pm.Deterministic("total effect", pm.Deterministic("indirect effect", a * b) + direct)


@takes("quadrature")
def measurement_error(rng, model):
    age, marriage = rng.normal(size=(2, 50))
    divorce = -0.6 * age + 0.3 * marriage + rng.normal(0, 0.5, 50)
    divorce_se, marriage_se = rng.uniform(0.1, 0.8, (2, 50))
    a, b_age, b_marriage = pm.Normal("a", 0, 0.2), pm.Normal("bA", 0, 0.5), pm.Normal("bM", 0, 0.5)
    true_marriage = pm.Normal("M_true", 0, 1, shape=50)
    mu = a + b_age * age + b_marriage * true_marriage
    true_divorce = pm.Normal("D_true", mu, pm.Exponential("sigma", 1), shape=50)
    pm.Normal("M_obs", true_marriage, marriage_se, observed=rng.normal(marriage, marriage_se))
    pm.Normal("D_obs", true_divorce, divorce_se, observed=rng.normal(divorce, divorce_se))


@takes("quadrature")
def difference_in_differences(rng, model):
    group, t = np.repeat([0, 1], 20), np.tile([0.0, 1.0], 20)
    y = 1 + t + 0.25 * group + 0.5 * t * group + rng.normal(0, 0.1, 40)
    treated = pm.Data("treated", (t > 0.5) * group, dims="obs_idx")
    t, group = pm.Data("t", t, dims="obs_idx"), pm.Data("group", group, dims="obs_idx")
    control, gap = pm.Normal("control_intercept", 0, 5), pm.Normal("treat_intercept_delta", 0, 1)
    trend, effect = pm.Normal("trend", 0, 5), pm.Normal("Δ", 0, 1)
    mu = control + gap * group + t * trend + effect * treated * group
    mu = pm.Deterministic("mu", mu, dims="obs_idx")
    pm.Normal("obs", mu, pm.HalfNormal("sigma", 1), observed=y, dims="obs_idx")


@takes("quadrature")
def piecewise_exponential_survival(rng, model):
    metastasized = rng.integers(0, 2, 44)
    lifetime, followed = rng.exponential(60 / (1 + metastasized)), rng.uniform(30, 120, 44)
    time, starts = np.minimum(lifetime, followed), np.arange(0, 120, 12)
    exposure = np.clip(time[:, None] - starts, 0, 12)
    death = (lifetime < followed)[:, None] & (time[:, None] // 12 == np.arange(10))
    model.add_coord("intervals", starts)
    lambda0 = pm.Gamma("lambda0", 1, 20, dims="intervals")
    beta = pm.Normal("beta", 0, sigma=1000)
    hazard = pm.Deterministic("lambda_", pt.outer(pt.exp(beta * metastasized), lambda0))
    pm.Poisson("obs", pm.Deterministic("mu", exposure * hazard), observed=death.astype(int))


@takes("exact")
def censored_survival(rng, model):
    arm, followed = rng.integers(0, 6, 150), rng.uniform(5, 30, 150)
    time = np.minimum(rng.exponential(10 + 2 * arm), followed)
    rate = pm.Gamma("rate", 2, 20, shape=6)
    pm.Deterministic("median", np.log(2) / rate)
    pm.Censored("time", pm.Exponential.dist(rate[arm]), lower=None, upper=followed, observed=time)


@takes("collapsed")
def matrix_normal(rng, model):
    x, steps = rng.normal(size=(15, 3)), np.arange(15)
    rowcov = 0.6 ** np.abs(steps[:, None] - steps)
    noise = np.linalg.cholesky(rowcov) @ rng.normal(size=(15, 2)) @ [[1, 0.5], [0, 1]]
    colchol, *_ = pm.LKJCholeskyCov("colchol", n=2, eta=2, sd_dist=pm.HalfCauchy.dist(2.5))
    weights, scale = pm.Normal("weights", 0, 2, shape=(3, 2)), pm.Beta("correlation", 2, 2)
    pm.MatrixNormal(
        "y",
        mu=x @ weights,
        colchol=colchol,
        rowcov=scale ** np.abs(steps[:, None] - steps),
        observed=x @ rng.normal(size=(3, 2)) + noise,
    )


@takes("nearly_conjugate")
def ordered_responses(rng, model):
    action = rng.integers(0, 2, 200)
    response = np.digitize(rng.logistic(-0.7 * action), [-2, -1, 0, 1])
    ordered = pm.distributions.transforms.ordered
    cutpoints = pm.Normal("cutpoints", 0, 1.5, transform=ordered, shape=4, initval=np.arange(4) - 2)
    eta = pm.Normal("bA", 0, 0.5) * action
    pm.OrderedLogistic("y", eta, cutpoints, compute_p=False, observed=response)


@takes("mixture")
def gaussian_mixture(rng, model):
    x = rng.normal(rng.choice([-5, 0, 5], 200), 1)
    model.add_coord("cluster", range(3))
    ordered = pm.distributions.transforms.ordered
    mu = pm.Normal("mu", 0, 5, transform=ordered, initval=[-4, 0, 4], dims="cluster")
    sigma = pm.HalfNormal("sigma", sigma=1, dims="cluster")
    weights = pm.Dirichlet("w", np.ones(3), dims="cluster")
    pm.NormalMixture("x", w=weights, mu=mu, sigma=sigma, observed=x)


def unconstrained_slopes(model, tree):
    """The draws on PyMC's unconstrained scale, and the gradient of its log density at each."""
    values = model.value_vars
    draws = [flat_draws(tree, rv.name) for rv in model.free_RVs]
    moved = [
        transform.forward(rv, *rv.owner.inputs)
        if (transform := model.rvs_to_transforms[rv])
        else rv
        for rv in model.free_RVs
    ]
    inputs = [rv.type() for rv in model.free_RVs]
    moved = graph_replace(moved, dict(zip(model.free_RVs, inputs, strict=True)))
    smooth = [i for i, value in enumerate(values) if value.dtype == "float64"]
    with pytensor.config.change_flags(cxx=""):
        move = pytensor.function(inputs, moved, mode=UNCOMPILED)
        slopes = pytensor.grad(model.logp(), [values[i] for i in smooth])
        slope = pytensor.function(values, slopes, mode=UNCOMPILED.including("canonicalize"))
    points = [move(*draw) for draw in zip(*draws, strict=True)]
    return (
        np.array([np.concatenate([point[i].ravel() for i in smooth]) for point in points]),
        np.array([np.concatenate([x.ravel() for x in slope(*point)]) for point in points]),
    )


@pytest.mark.parametrize("name", GALLERY)
def test_route_and_draws(name):
    """Stein's identities: under PyMC's density, E[slope] = 0 and E[(x - mean) * slope] = -1."""
    build, route = GALLERY[name]
    model = build()
    tree = conjmc.sample(400, chains=1, model=model, route=route, random_seed=0, progressbar=False)
    points, slopes = unconstrained_slopes(model, tree)
    for terms in (slopes, 1 + (points - points.mean(0)) * slopes):
        assert_mean(terms, 0)
        assert_mean(terms.sum(1), 0, errors=4.5)


RNG = np.random.default_rng(1)
SERIES, PANEL = np.cumsum(RNG.normal(size=6)), RNG.normal(size=(3, 2))
COV = np.array([[2.0, 0.6], [0.6, 1.0]])
ROWS = np.array([[1.5, 0.5, 0.2], [0.5, 1.0, 0.4], [0.2, 0.4, 0.8]])
GAPPED = np.where([0, 0, 1, 0, 1, 0], np.nan, SERIES)
TIMES, LIMITS = np.array([1, 3, 2, 4, 4, 1]), np.array([4, 3, 5, 4, 4, 2])


def start(**options):
    return pm.Normal.dist(0.5, 2, **options)


def vector_start():
    return pm.MvNormal.dist([0.5, -1], 3 * COV)


def noisy(x, y):
    return pm.Normal("y", x, 0.7, observed=y)


def walk(mu=0.2, sigma=0.6, name="x", **options):
    return pm.GaussianRandomWalk(name, mu, sigma, **{"init_dist": start()} | options)


def autoregressive(rho, sigma=0.6, name="x", **options):
    return pm.AR(name, rho, sigma, **{"init_dist": start()} | options)


def coefficients(*shape):
    return pm.Normal("b", 0.1, 0.8, shape=shape)


GAUSSIAN = {
    "walk": lambda: noisy(walk(steps=5), SERIES),
    "walk with an unknown drift and start": lambda: noisy(
        walk((b := coefficients(2))[0], init_dist=pm.Normal.dist(b[1], 2), steps=5), SERIES
    ),
    "as many walks as steps": lambda: noisy(
        walk(np.array([0.1, -0.3]), np.array([0.5, 2]), shape=(2, 3)), PANEL.T
    ),
    "observed walk": lambda: walk(coefficients(), observed=SERIES),
    "observed walk with gaps": lambda: walk(coefficients(), observed=GAPPED),
    "walk of vectors": lambda: noisy(
        pm.MvGaussianRandomWalk("x", coefficients(2), tau=COV, init_dist=vector_start(), steps=2),
        PANEL,
    ),
    "hidden AR": lambda: noisy(autoregressive([0.3, 0.7, -0.4], constant=True, steps=4), SERIES),
    "hidden ARs": lambda: noisy(
        autoregressive([[0.7], [-0.2]], np.array([0.5, 2]), shape=(2, 3)), PANEL.T
    ),
    "hidden AR with a joint start": lambda: noisy(
        autoregressive([0.7, -0.4], init_dist=vector_start(), steps=4), SERIES
    ),
    "observed AR": lambda: autoregressive(coefficients(3), constant=True, observed=SERIES),
    "observed AR with any start": lambda: autoregressive(
        coefficients(2), init_dist=pm.Logistic.dist(), observed=SERIES
    ),
    "hidden matrix": lambda: noisy(pm.MatrixNormal("x", PANEL / 2, rowcov=ROWS, colcov=COV), PANEL),
    "observed matrices": lambda: pm.MatrixNormal(
        "y", coefficients(2), rowchol=ROWS, colchol=COV, observed=np.stack([PANEL, PANEL**2])
    ),
}


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("name", GAUSSIAN)
def test_gaussian_composites_are_exact(name):
    if IS_OLD_PYMC and name == "observed matrices":
        pytest.skip("this PyMC has no density for a stack of matrices")
    with pm.Model() as model:
        GAUSSIAN[name]()
    post, density = conjmc.posterior(model), log_joint(model)
    shapes = {rv.name: post[rv.name].mean().shape for rv in model.free_RVs}
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])

    def of_vector(vector):
        parts = zip(shapes.items(), np.split(vector, ends), strict=False)
        return density({name: x.reshape(shape) for (name, shape), x in parts})

    mean, cov, log_evidence = gaussian_posterior(of_vector, ends[-1])
    assert post.route == "exact"
    assert_allclose(post.log_evidence, log_evidence)
    assert_allclose(np.concatenate([post[name].mean().ravel() for name in shapes]), mean)
    assert_allclose(np.concatenate([post[name].var().ravel() for name in shapes]), np.diag(cov))


def ar1_cov(rho, count):
    """Of a start with variance 4, and then innovations with variance 0.36."""
    lags = np.subtract.outer(range(count), range(count))
    response = np.tril(rho ** np.abs(lags))
    return response * np.append(4, np.full(count - 1, 0.36)) @ response.T, 0.5 * response[:, 0]


def hidden_ar_likelihood(rho):
    cov, mean = ar1_cov(rho, 6)
    return stats.multivariate_normal(mean, cov + 0.49 * np.eye(6)).logpdf(SERIES)


def lifetimes_likelihood(frozen):
    at_least = frozen.logsf(LIMITS - isinstance(frozen.dist, stats.rv_discrete))
    density = getattr(frozen, "logpmf" if isinstance(frozen.dist, stats.rv_discrete) else "logpdf")
    return np.where(TIMES < LIMITS, density(TIMES), at_least).sum()


def censored(base, lower=None, upper=LIMITS):
    return pm.Censored("y", base, lower, upper, observed=TIMES)


def observed_matrix(rowcov, colcov):
    return pm.MatrixNormal("y", coefficients(), rowcov=rowcov, colcov=colcov, observed=PANEL)


def matrix_likelihood(rowcov, colcov):
    cov = np.kron(rowcov, colcov) + 0.64
    return stats.multivariate_normal(np.full(6, 0.1), cov).logpdf(PANEL.ravel())


def steps_likelihood(frozen):
    return stats.norm(0.5, 2).logpdf(SERIES[0]) + frozen.logpdf(np.diff(SERIES)).sum()


# Each has a route, a model given t ~ Gamma(3, 4), and the log likelihood of t by SciPy.
GIVEN_A_SCALAR = {
    "precision of an observed walk": (
        "exact",
        lambda t: walk(sigma=t**-0.5, observed=SERIES),
        lambda t: steps_likelihood(stats.norm(0.2, t**-0.5)),
    ),
    "hidden AR": (
        "quadrature",
        lambda t: noisy(autoregressive(t[None], steps=5), SERIES),
        hidden_ar_likelihood,
    ),
    "walk with heavy tails": (
        "quadrature",
        lambda t: pm.RandomWalk(
            "y", init_dist=start(), innovation_dist=pm.StudentT.dist(3, lam=t), observed=SERIES
        ),
        lambda t: steps_likelihood(stats.t(3, scale=t**-0.5)),
    ),
    "row covariance": (
        "quadrature",
        lambda t: observed_matrix(ROWS + t * np.eye(3), COV),
        lambda t: matrix_likelihood(ROWS + t * np.eye(3), COV),
    ),
    "both covariances": (
        "quadrature",
        lambda t: observed_matrix(ROWS / t, COV + t),
        lambda t: matrix_likelihood(ROWS / t, COV + t),
    ),
    "censored Exponential": (
        "exact",
        lambda t: censored(pm.Exponential.dist(t * np.arange(1, 7))),
        lambda t: lifetimes_likelihood(stats.expon(scale=1 / (t * np.arange(1, 7)))),
    ),
    "censored Weibull": (
        "exact",
        lambda t: censored(pm.Weibull.dist(1.5, 4 * t ** (-1 / 1.5)), lower=0.5),
        lambda t: lifetimes_likelihood(stats.weibull_min(1.5, scale=4 * t ** (-1 / 1.5))),
    ),
    "censored Weibull by its scale": (
        "quadrature",
        lambda t: censored(pm.Weibull.dist(1.5, 4 * t)),
        lambda t: lifetimes_likelihood(stats.weibull_min(1.5, scale=4 * t)),
    ),
    "censored Gamma": (
        "quadrature",
        lambda t: censored(pm.Gamma.dist(2, t)),
        lambda t: lifetimes_likelihood(stats.gamma(2, scale=1 / t)),
    ),
    "censored below too": (
        "quadrature",
        lambda t: censored(pm.Exponential.dist(t), lower=1),
        lambda t: (
            lifetimes_likelihood(x := stats.expon(scale=1 / t)) + 2 * (x.logcdf(1) - x.logpdf(1))
        ),
    ),
}


@pytest.mark.parametrize("name", GIVEN_A_SCALAR)
def test_composites_given_a_scalar(name):
    route, write, likelihood = GIVEN_A_SCALAR[name]
    with pm.Model():
        write(pm.Gamma("t", 3, 4))
        post, refusals = conjmc.posterior(), conjmc.explain().refusals
    logs = midpoints(-7, 2, 90)
    log_evidence, weights = grid_posterior(
        lambda u: stats.loggamma(3, -np.log(4)).logpdf(u) + [likelihood(t) for t in np.exp(u)], logs
    )
    assert post.route == route
    assert Kind.GUARD not in {refusal.kind for refusal in refusals}
    assert_allclose(post.log_evidence, log_evidence, atol=1e-4)
    assert_allclose(post["t"].mean(), weights @ np.exp(logs), rtol=1e-3)


def test_censored_waits():
    with pm.Model():
        censored(pm.Geometric.dist(pm.Beta("p", 1, 1)))
        post = conjmc.posterior()
    log_evidence, _ = grid_posterior(
        np.vectorize(lambda p: lifetimes_likelihood(stats.geom(p))), midpoints(0, 1, 100)
    )
    assert post.route == "exact"
    assert_allclose(post.log_evidence, log_evidence, atol=1e-4)


def test_a_wishart_over_the_columns_of_a_matrix():
    with pm.Model():
        cov = pm.math.matrix_inverse(pm.Wishart("precision", nu=4, V=COV))
        pm.MatrixNormal("y", 0.0, rowcov=ROWS, colcov=cov, observed=PANEL)
        mean = conjmc.posterior()["precision"].mean()
    assert_allclose(
        mean, 7 * np.linalg.inv(np.linalg.inv(COV) + PANEL.T @ np.linalg.inv(ROWS) @ PANEL)
    )


NEAR_MISSES = {
    "heavy-tailed steps": lambda: noisy(
        pm.RandomWalk("x", init_dist=start(), innovation_dist=pm.StudentT.dist(3), steps=5), SERIES
    ),
    "bounded start": lambda: noisy(walk(init_dist=pm.HalfNormal.dist(), steps=5), SERIES),
    "improper start": lambda: noisy(
        autoregressive([0.5], init_dist=pm.Flat.dist(), steps=5), SERIES
    ),
    "ordered walk": lambda: noisy(
        walk(steps=5, transform=pm.distributions.transforms.ordered), SERIES
    ),
    "stochastic volatility": lambda: pm.Normal("y", 0, pt.exp(walk(steps=5)), observed=SERIES),
    "large hidden matrix": lambda: noisy(
        pm.MatrixNormal("x", 0.0, rowcov=1 + np.eye(101), colcov=COV), np.zeros((101, 2))
    ),
    "walks with many scales": lambda: noisy(
        walk(sigma=pm.HalfNormal("step", shape=13), shape=(13, 6)), np.tile(SERIES, (13, 1))
    ),
    "unknown bound": lambda: censored(
        pm.Exponential.dist(pm.Gamma("rate", 2, 2, shape=6)), upper=4 + pm.HalfNormal("bound")
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_refused_before_the_guard(name):
    with pm.Model():
        NEAR_MISSES[name]()
        explanation = conjmc.explain()
    assert not any("in closed form" in x for x in explanation.treatments.values())
    assert Kind.GUARD not in {refusal.kind for refusal in explanation.refusals}


@pytest.mark.parametrize("last", [-1.0, 9.0])
def test_impossible_lifetimes(last):
    with pm.Model():
        base = pm.Exponential.dist(pm.Gamma("rate", 2, 2))
        pm.Censored("y", base, None, 4, observed=[4, 1, last])
        with pytest.raises(ValueError, match=r"`y`.*index 2"):
            conjmc.sample()


def test_censored_lifetimes_update():
    def build(rows):
        with pm.Model() as model:
            base = pm.Exponential.dist(pm.Gamma("rate", 3, 4))
            pm.Censored("y", base, None, pm.Data("limit", LIMITS[rows]), observed=TIMES[rows])
        return model

    post = conjmc.posterior(build(slice(2))).update({"y": TIMES[2:], "limit": LIMITS[2:]})
    assert_allclose(post["rate"].mean(), (3 + np.sum(TIMES < LIMITS)) / (4 + TIMES.sum()))
    assert_allclose(post.log_evidence, conjmc.log_evidence(build(slice(6))))


def test_a_hidden_walk_updates(tmp_path):
    with pm.Model() as once:
        noisy(walk(steps=5), SERIES)
    with pm.Model() as twice:
        noisy(walk(steps=5), np.stack([SERIES, SERIES[::-1]]))
    conjmc.posterior(once).save(tmp_path / "walk.nc")
    post = conjmc.load(tmp_path / "walk.nc", once).update({"y": SERIES[::-1]})
    assert_allclose(post["x"].mean(), conjmc.posterior(twice)["x"].mean())
