"""Models that take batches. Each is built on a dict of columns, and simulated from a seed."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt

GROUPS = ["a", "b", "c", "d"]
COORDS = {"group": GROUPS, "feature": ["u", "v", "w"]}
COV = np.array([[1.0, 0.3, 0.0], [0.3, 2.0, -0.4], [0.0, -0.4, 0.7]])
EXACT, QUADRATURE, ROWS_KEPT = {}, {}, {}


def case(registry, observed, *inputs):
    """`observed` names the simulated column that is `y`."""

    def register(define):
        def columns(count, seed=0):
            data = simulate(count, seed)
            return {"y": data[observed], **{name: data[name] for name in inputs}}

        def build(data):
            with pm.Model(coords=COORDS) as model:
                dims = {"X": (None, "feature")}
                define(data["y"], *(pm.Data(k, data[k], dims=dims.get(k)) for k in inputs))
            return model

        registry[define.__name__] = build, columns
        return define

    return register


def simulate(count, seed):
    rng = np.random.default_rng(seed)
    X, x, g = rng.normal(size=(count, 3)), rng.normal(size=count), rng.integers(4, size=count)
    w, n = rng.uniform(0.5, 2, count), rng.integers(1, 20, count)
    return {
        "X": X,
        "x": x,
        "g": g,
        "h": rng.integers(3, size=count),
        "w": w,
        "n": n,
        "flag": rng.random(count) < 0.5,
        "real": 1 + X @ [0.5, -1, 0] + 0.4 * x + 0.3 * g + rng.normal(size=count),
        "positive": 1 + rng.gamma(2, size=count),
        "binary": rng.binomial(1, 0.3, count),
        "successes": rng.binomial(n, 0.4),
        "count": 1 + rng.poisson(3 * w),
        "category": rng.integers(3, size=count),
        "counts": rng.multinomial(n, [0.2, 0.3, 0.5]).reshape(count, 3),
        "vectors": X[:, ::-1] + rng.multivariate_normal([1, 0, -1], COV, count),
    }


def rows(data, which):
    return {name: values[which] for name, values in data.items()}


@case(EXACT, "binary")
def coin(y):
    pm.Bernoulli("y", pm.Beta("p", 2, 5), observed=y)


@case(EXACT, "successes", "n", "g")
def binomial_groups(y, n, g):
    pm.Binomial("y", n, 1 - pm.Beta("p", 2, 2, dims="group")[g], observed=y)


@case(EXACT, "binary", "flag")
def switched_arms(y, flag):
    pm.Bernoulli("y", pt.switch(flag, pm.Beta("p", 1, 1), pm.Uniform("q")), observed=y)


@case(EXACT, "count")
def geometric(y):
    pm.Geometric("y", pm.Beta("p", 2, 2), observed=y)


@case(EXACT, "count", "w")
def negative_binomial(y, w):
    pm.NegativeBinomial("y", n=w, p=pm.Beta("p", 2, 2), observed=y)


@case(EXACT, "category", "g")
def categorical_groups(y, g):
    p = pm.Dirichlet("p", np.ones((4, 3)), dims=("group", "feature"))
    pm.Categorical("y", p[g], observed=y)


@case(EXACT, "counts", "n")
def multinomial(y, n):
    pm.Multinomial("y", n, pm.Dirichlet("p", [1.0, 2.0, 3.0]), observed=y)


@case(EXACT, "count", "w", "g")
def poisson_exposure(y, w, g):
    pm.Poisson("y", pm.Gamma("rate", 2, 1, dims="group")[g] * w, observed=y)


@case(EXACT, "positive", "w")
def exponential(y, w):
    pm.Exponential("y", pm.Gamma("rate", 2, 1) / w, observed=y)


@case(EXACT, "positive", "w")
def gamma_rate(y, w):
    pm.Gamma("y", w, pm.Gamma("rate", 2, 1), observed=y)


@case(EXACT, "positive")
def weibull(y):
    pm.Weibull("y", 2.0, pm.Gamma("rate", 2, 1) ** -0.5, observed=y)


@case(EXACT, "positive")
def pareto(y):
    pm.Pareto("y", pm.Gamma("shape", 2, 1), 1.0, observed=y)


@case(EXACT, "real", "x")
def laplace(y, x):
    pm.Laplace("y", x, pm.InverseGamma("b", 3, 2), observed=y)


@case(EXACT, "positive")
def half_normal(y):
    pm.HalfNormal("y", tau=pm.Gamma("tau", 2, 1), observed=y)


@case(EXACT, "real", "w")
def known_errors(y, w):
    pm.Normal("y", pm.Normal("mu", 0, 3), w, observed=y)


@case(EXACT, "real", "x")
def known_mean(y, x):
    pm.Normal("y", x, pt.sqrt(pm.InverseGamma("variance", 3, 2)), observed=y)


@case(EXACT, "positive", "g", "w")
def lognormal_gamma_groups(y, g, w):
    tau = pm.Gamma("tau", 3, 2, dims="group")
    mu = pm.Normal("mu", 0, tau=tau, dims="group")
    pm.LogNormal("y", mu[g], tau=w * tau[g], observed=y)


@case(EXACT, "real", "X", "x")
def regression(y, X, x):
    tau = pm.Gamma("tau", 3, 2)
    a, b = pm.Normal("a", 0, tau=tau / 4), pm.Normal("b", 0, tau=tau, dims="feature")
    pm.Normal("y", pm.Deterministic("mu", a + X @ b - x / 2), tau=tau, observed=y)


@case(EXACT, "real", "X", "g", "h")
def crossed_slopes(y, X, g, h):
    b = pm.Normal("b", 0, 1, dims=("group", "feature"))
    c = pm.ZeroSumNormal("c", dims="feature")
    pm.Normal("y", (X * b[g] + pm.Normal("a")).sum(-1) + c[h], 1.5, observed=y)


@case(EXACT, "real", "X", "g")
def summed_over_one_column(y, X, g):
    b, a = pm.Normal("b", shape=(4, 1)), pm.Normal("a", dims="group")
    pm.Normal("y", (X[:, :1] * b[g]).sum(1) + (a[g, None] + X).sum(1), 2, observed=y)


@case(EXACT, "vectors")
def columns(y):
    pm.Normal("y", pm.Normal("mu", 0, 2, dims="feature"), np.array([1.0, 2.0, 3.0]), observed=y)


@case(EXACT, "vectors", "w")
def normal_wishart(y, w):
    tau = pm.Wishart("tau", nu=6, V=np.eye(3))
    mu = pm.MvNormal("mu", np.zeros(3), tau=tau)
    pm.MvNormal("y", mu, tau=w[:, None, None] * tau, observed=y)


@case(EXACT, "vectors", "X")
def matrix_regression(y, X):
    tau = pm.Wishart("tau", nu=6, V=np.eye(3))
    pm.MvNormal("y", X @ pm.MvNormal("W", np.zeros((3, 3)), tau=tau), tau=tau, observed=y)


@case(EXACT, "vectors", "g")
def vector_groups(y, g):
    pm.MvNormal("y", pm.Normal("mu", dims=("group", "feature"))[g], cov=COV, observed=y)


@case(QUADRATURE, "real", "X")
def half_normal_sigma(y, X):
    mean = pm.Normal("a", 0, 5) + pm.math.dot(X, pm.Normal("b", 0, 2, dims="feature"))
    pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y)


@case(QUADRATURE, "real", "g", "x")
def centred_multilevel(y, g, x):
    a = pm.Normal("a", pm.Normal("mu", 0, 3), pm.HalfNormal("tau"), dims="group")
    pm.Normal("y", a[g] + pm.Normal("b") * x, pm.Exponential("sigma", 1), observed=y)


@case(QUADRATURE, "real", "g", "x")
def non_centred_slopes(y, g, x):
    slope = pm.Normal("mu", 0, 3) + pm.HalfNormal("tau") * pm.Normal("z", dims="group")[g]
    pm.Normal("y", slope * x, pm.HalfNormal("sigma", 2), observed=y)


@case(QUADRATURE, "count", "g", "w")
def poisson_hierarchy(y, g, w):
    rate = pm.Gamma("rate", 2, pm.HalfNormal("beta"), dims="group")
    pm.Poisson("y", rate[g] * w, observed=y)


@case(QUADRATURE, "count", "w", "h")
def log_rates(y, w, h):
    pm.Poisson("y", pt.exp(pm.Normal("a", shape=2)[h % 2] + pt.log(w)), observed=y)


@case(QUADRATURE, "successes", "n")
def logit(y, n):
    pm.Binomial("y", n, logit_p=pm.Normal("a"), observed=y)


@case(QUADRATURE, "vectors")
def scaled_covariance(y):
    cov = COV + pm.HalfNormal("extra") * np.eye(3)
    pm.MvNormal("y", pm.Normal("mu", dims="feature"), cov=cov, observed=y)


@case(ROWS_KEPT, "real")
def student_t(y):
    pm.StudentT("y", nu=4, mu=pm.Normal("mu", 0, 3), sigma=pm.LogNormal("sigma"), observed=y)


@case(ROWS_KEPT, "binary", "x")
def logistic(y, x):
    pm.Bernoulli("y", logit_p=pm.Normal("a") + pm.Normal("b") * x, observed=y)


@case(ROWS_KEPT, "positive", "w")
def truncated(y, w):
    pm.Truncated("y", pm.Normal.dist(pm.Normal("mu", 0, 3), w), lower=1, observed=y)


@case(ROWS_KEPT, "real", "x")
def mixture(y, x):
    parts = [pm.Normal.dist(pm.Normal("mu") + x, 1), pm.Normal.dist(0, 5)]
    pm.Mixture("y", [0.8, 0.2], parts, observed=y)


def _with_dims(data):
    with pm.Model(coords={**COORDS, "row": range(len(data["y"]))}) as model:
        X = pmd.Data("X", data["X"], dims=("row", "feature"))
        y = pmd.Data("y_data", data["y"], dims="row")
        pmd.Normal("y", X.dot(pmd.Normal("b", dims="feature")), 1.5, observed=y)
    return model


EXACT["with_dims"] = _with_dims, QUADRATURE["half_normal_sigma"][1]
ALL = EXACT | QUADRATURE | ROWS_KEPT
