"""Regressions and hierarchies with a link, as people write them. Each builds in a model context."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

ROWS, GROUPS = 120, 12
rng = np.random.default_rng(16)
X, GROUP, OTHER = rng.normal(size=(ROWS, 3)), np.arange(ROWS) % GROUPS, rng.integers(5, size=ROWS)
TRUTH = 0.3 + X @ [0.6, -0.4, 0.2] + rng.normal(0, 0.5, GROUPS)[GROUP]
EXPOSURE, TRIALS = rng.uniform(0.5, 3, ROWS), rng.integers(1, 9, ROWS)
BINARY, SUCCESSES = rng.binomial(1, expit(TRUTH)), rng.binomial(TRIALS, expit(TRUTH))
COUNTS = rng.poisson(np.exp(TRUTH) * rng.gamma(3, 1 / 3, ROWS) * EXPOSURE)
POSITIVE, REAL = rng.gamma(3, np.exp(TRUTH) / 3), TRUTH + 0.5 * rng.standard_t(6, ROWS)
SHARES = rng.beta(8 * expit(TRUTH), 8 * expit(-TRUTH)).clip(1e-3, 1 - 1e-3)
RATINGS = np.digitize(TRUTH + rng.logistic(size=ROWS), [-1, 0.3, 1.5])
KEPT = rng.random(ROWS) < 0.7
RING = np.roll(np.eye(GROUPS, dtype=int), 1, 1) + np.roll(np.eye(GROUPS, dtype=int), -1, 1)
ORDERED = pm.distributions.transforms.ordered


def eta(name=""):
    return pm.Normal(f"a{name}", 0, 2) + X @ pm.Normal(f"b{name}", 0, 1, shape=3)


def positive(name="k"):
    return pm.Gamma(name, 3, 1)


def cutpoints():
    return pm.Normal("cut", [-1, 0, 1], 2, transform=ORDERED)


def slopes():
    return X @ pm.Normal("b", shape=3)


def bernoulli(link):
    return lambda: pm.Bernoulli("y", link(eta()), observed=BINARY)


def logits(categories=4):
    return X @ pm.Normal("b", shape=(3, categories)) + pm.ZeroSumNormal("a", shape=categories)


def censored(dist, y, lower=None, upper=None):
    return pm.Censored("y", dist, lower, upper, observed=np.clip(y, lower, upper))


def by_hand():
    a, b, c, d = (pm.Normal(name) for name in "abcd")
    pm.Bernoulli("y", pm.math.sigmoid(a + b * X[:, 0] + X[:, 1] * c - d * X[:, 2]), observed=BINARY)


def softmax_by_hand():
    weights = pt.exp(logits())
    pm.Categorical("y", weights / weights.sum(1, keepdims=True), observed=RATINGS)


def stacked_logits():
    columns = [pt.zeros(ROWS), *(eta(str(k)) for k in range(3))]
    pm.Categorical("y", pm.math.softmax(pt.stack(columns), axis=0).T, observed=RATINGS)


def beta_by_hand():
    mean, k = pm.math.invlogit(eta()), positive()
    pm.Beta("y", mean * k, (1 - mean) * k, observed=SHARES)


def gamma_by_hand():
    k = positive()
    pm.Gamma("y", k, k / pt.exp(eta()), observed=POSITIVE)


def beta_binomial():
    mean, k = pm.math.invlogit(eta()), positive()
    pm.BetaBinomial("y", n=TRIALS, alpha=mean * k, beta=(1 - mean) * k, observed=SUCCESSES)


def two_outcomes():
    shared = pm.Normal("u", 0, pm.HalfNormal("s"), shape=GROUPS)[GROUP]
    pm.Bernoulli("y", logit_p=eta() + shared, observed=BINARY)
    pm.Normal("w", shared, pm.HalfNormal("noise"), observed=REAL)


def with_data():
    x = pm.Data("x", X)
    p = pm.Deterministic("p", pm.math.invlogit(pm.Normal("a") + x @ pm.Normal("b", shape=3)))
    pm.Bernoulli("y", p, observed=pm.Data("seen", BINARY), shape=p.shape)


def _exp_over_one_plus(x):
    return pt.exp(x) / (1 + pt.exp(x))


LIKELIHOODS = {
    "logit_p": lambda: pm.Bernoulli("y", logit_p=eta(), observed=BINARY),
    "one over one plus": bernoulli(lambda x: 1 / (1 + pt.exp(-x))),
    "odds": bernoulli(_exp_over_one_plus),
    "complement": bernoulli(lambda x: 1 - pm.math.sigmoid(x)),
    "invprobit": bernoulli(pm.math.invprobit),
    "erf": bernoulli(lambda x: 0.5 * (1 + pt.erf(x / np.sqrt(2)))),
    "cloglog": bernoulli(lambda x: 1 - pt.exp(-pt.exp(x))),
    "expm1": bernoulli(lambda x: -pt.expm1(-pt.exp(x) * EXPOSURE)),
    "guessing": bernoulli(lambda x: 0.2 + 0.8 * pm.math.sigmoid(x)),
    "by hand": by_hand,
    "pm.Data": with_data,
    "binomial": lambda: pm.Binomial("y", TRIALS, logit_p=eta(), observed=SUCCESSES),
    "binomial probit": lambda: pm.Binomial(
        "y", TRIALS, pm.math.invprobit(eta()), observed=SUCCESSES
    ),
    "beta-binomial": beta_binomial,
    "offset": lambda: pm.Poisson("y", pt.exp(eta() + np.log(EXPOSURE)), observed=COUNTS),
    "no exposure": lambda: pm.Poisson("y", EXPOSURE * KEPT * pt.exp(eta()), observed=COUNTS * KEPT),
    "base rate": lambda: pm.Poisson("y", positive() * pt.exp(slopes()), observed=COUNTS),
    "softplus": lambda: pm.Poisson("y", pt.softplus(eta()), observed=COUNTS),
    "geometric": lambda: pm.Geometric("y", pm.math.sigmoid(eta()), observed=COUNTS + 1),
    "negative binomial": lambda: pm.NegativeBinomial(
        "y", mu=pt.exp(eta()) * EXPOSURE, alpha=positive(), observed=COUNTS
    ),
    "dispersion predictor": lambda: pm.NegativeBinomial(
        "y", mu=pt.exp(eta()), alpha=pt.exp(pm.Normal("k", 1, 0.5, shape=5)[OTHER]), observed=COUNTS
    ),
    "gamma": lambda: pm.Gamma("y", mu=pt.exp(eta()), sigma=positive(), observed=POSITIVE),
    "gamma by hand": gamma_by_hand,
    "beta": lambda: pm.Beta("y", mu=pm.math.invlogit(eta()), nu=positive(), observed=SHARES),
    "beta by hand": beta_by_hand,
    "exponential": lambda: pm.Exponential("y", pt.exp(-eta()), observed=POSITIVE),
    "weibull": lambda: pm.Weibull("y", positive(), pt.exp(eta()), observed=POSITIVE),
    "uniform shape": lambda: pm.Weibull(
        "y", pm.Uniform("k", 0, 10), pt.exp(eta()), observed=POSITIVE
    ),
    "censored exponential": lambda: censored(pm.Exponential.dist(pt.exp(eta())), POSITIVE, None, 2),
    "censored weibull": lambda: censored(
        pm.Weibull.dist(positive(), pt.exp(eta())), POSITIVE, 0.3, 3
    ),
    "censored gamma": lambda: censored(pm.Gamma.dist(3, 3 / pt.exp(eta())), POSITIVE, None, 3),
    "censored log-normal": lambda: censored(
        pm.LogNormal.dist(eta(), positive()), POSITIVE, None, 2
    ),
    "tobit": lambda: censored(pm.Normal.dist(eta(), positive()), REAL, 0, None),
    "truncated above": lambda: pm.TruncatedNormal(
        "y", eta(), 1, upper=EXPOSURE, observed=EXPOSURE - POSITIVE
    ),
    "truncated twice": lambda: pm.TruncatedNormal(
        "y", eta(), 0.5, lower=0, upper=1, observed=SHARES
    ),
    "truncated far off": lambda: pm.TruncatedNormal(
        "y", eta(), positive(), lower=-9, observed=REAL
    ),
    "softmax": lambda: pm.Categorical("y", logit_p=logits(), observed=RATINGS),
    "softmax by hand": softmax_by_hand,
    "stacked logits": stacked_logits,
    "multinomial": lambda: pm.Multinomial(
        "y",
        TRIALS + COUNTS,
        pm.math.softmax(logits(3), axis=-1),
        observed=np.column_stack([SUCCESSES, TRIALS - SUCCESSES, COUNTS]),
    ),
    "ordered logistic": lambda: pm.OrderedLogistic("y", slopes(), cutpoints(), observed=RATINGS),
    "ordered probit": lambda: pm.OrderedProbit("y", slopes(), cutpoints(), observed=RATINGS),
    "ordered probit, sigma": lambda: pm.OrderedProbit(
        "y", slopes(), np.array([-1, 0.3, 1.5]), sigma=positive(), observed=RATINGS
    ),
    "cutpoints by gaps": lambda: pm.OrderedLogistic(
        "y", slopes(), pm.Normal("a") + pt.cumsum(pm.Gamma("gap", 2, 2, shape=3)), observed=RATINGS
    ),
    "zero-inflated poisson": lambda: pm.ZeroInflatedPoisson(
        "y", pm.Beta("psi", 4, 4), pt.exp(eta()), observed=COUNTS * KEPT
    ),
    "zero-inflated binomial": lambda: pm.ZeroInflatedBinomial(
        "y", pm.Beta("psi", 4, 4), TRIALS, pm.math.sigmoid(eta()), observed=SUCCESSES * KEPT
    ),
    "zero-inflated negative binomial": lambda: pm.ZeroInflatedNegativeBinomial(
        "y", psi=pm.Beta("psi", 8, 4), mu=pt.exp(eta()), alpha=positive(), observed=COUNTS * KEPT
    ),
    "hurdle poisson": lambda: pm.HurdlePoisson(
        "y", pm.math.sigmoid(eta("0")), pt.exp(eta()), observed=COUNTS
    ),
    "hurdle negative binomial": lambda: pm.HurdleNegativeBinomial(
        "y", pm.Beta("psi", 1, 1), mu=pt.exp(eta()), alpha=positive(), observed=COUNTS
    ),
    "hurdle gamma": lambda: pm.HurdleGamma(
        "y", pm.math.sigmoid(eta("0")), 3, pt.exp(-eta()), observed=POSITIVE * KEPT
    ),
    "log scale": lambda: pm.Normal("y", eta(), pt.exp(eta("s")), observed=REAL),
    "quantile": lambda: pm.AsymmetricLaplace("y", mu=eta(), b=positive(), q=0.7, observed=REAL),
    "laplace": lambda: pm.Laplace("y", eta(), positive(), observed=REAL),
    "wald": lambda: pm.Wald("y", mu=pt.exp(eta()), lam=positive(), observed=POSITIVE),
    "skew-normal": lambda: pm.SkewNormal("y", alpha=2, mu=eta(), sigma=positive(), observed=REAL),
    "logistic": lambda: pm.Logistic("y", eta(), positive(), observed=REAL),
    "gumbel": lambda: pm.Gumbel("y", eta(), positive(), observed=REAL),
    "censored beta": lambda: censored(
        pm.Beta.dist(mu=pm.math.invlogit(eta()), nu=positive()), SHARES, None, 0.8
    ),
    "censored poisson": lambda: censored(pm.Poisson.dist(pt.exp(eta())), COUNTS, None, 5),
    "student-t": lambda: pm.StudentT(
        "y",
        nu=pm.Gamma("nu", 4, 0.5),
        mu=eta() + pm.Normal("u", 0, pm.HalfNormal("s"), shape=GROUPS)[GROUP],
        sigma=pm.HalfStudentT("noise", 4, 1),
        observed=REAL,
    ),
    "two outcomes": two_outcomes,
}


def scale(name="s"):
    return pm.HalfNormal(name)


def correlated(centred):
    chol, _, _ = pm.LKJCholeskyCov("cov", n=2, eta=2, sd_dist=pm.Exponential.dist(2))
    if centred:
        u = pm.MvNormal("u", pt.zeros(2), chol=chol, shape=(GROUPS, 2))
    else:
        u = pm.Normal("u", shape=(GROUPS, 2)) @ chol.T
    return u[GROUP, 0] + u[GROUP, 1] * X[:, 0]


def nested():
    region = pm.Normal("region", 0, scale("t"), shape=4)
    return pm.Normal("u", region[np.arange(GROUPS) // 3], scale(), shape=GROUPS)[GROUP]


def spline():
    basis = np.maximum(0, 1 - np.abs(X[:, :1] - np.linspace(-3, 3, 9)) / 0.75)
    return basis @ (scale() * pt.cumsum(pm.Normal("u", shape=9)))


def kernel():
    return scale() ** 2 * pm.gp.cov.Matern52(1, pm.InverseGamma("length", 6, 6))


def hsgp():
    return pm.gp.HSGP(m=[12], c=1.5, cov_func=kernel()).prior("u", X[:, :1])


def latent_gp():
    return pm.gp.Latent(cov_func=kernel()).prior("u", np.linspace(0, 5, GROUPS)[:, None])[GROUP]


def bym2():
    rho, spatial = pm.Beta("rho", 2, 2), pm.ICAR("u", W=RING)
    mixed = pt.sqrt(rho) * spatial + pt.sqrt(1 - rho) * pm.Normal("v", shape=GROUPS)
    return scale() * mixed[GROUP]


def coefficients(prior):
    return lambda: X @ prior("b", shape=3)


START = {"init_dist": pm.Normal.dist(), "shape": GROUPS}
FIELDS = {
    "crossed": lambda: (
        pm.Normal("u", 0, scale(), shape=GROUPS)[GROUP]
        + (pm.Normal("v", shape=5) * scale("t"))[OTHER]
    ),
    "nested": nested,
    "precision": lambda: pm.Normal("u", tau=pm.Gamma("tau", 2, 1), shape=GROUPS)[GROUP],
    "log scale": lambda: pt.exp(pm.Normal("s", -1, 1)) * pm.Normal("u", shape=GROUPS)[GROUP],
    "correlated": lambda: correlated(False),
    "correlated, centred": lambda: correlated(True),
    "zero sum": lambda: pm.ZeroSumNormal("u", scale(), shape=GROUPS)[GROUP],
    "spline": spline,
    "hsgp": hsgp,
    "latent gp": latent_gp,
    "walk": lambda: pm.GaussianRandomWalk("u", sigma=scale(), **START)[GROUP],
    "autoregression": lambda: pm.AR("u", pm.Normal("rho", 0, 0.4, shape=1), scale(), **START)[
        GROUP
    ],
    "car": lambda: pm.CAR("u", np.zeros(GROUPS), RING, pm.Beta("rho", 2, 2), positive())[GROUP],
    "bym2": bym2,
    "student-t effects": lambda: pm.StudentT("u", 5, mu=0, sigma=scale(), shape=GROUPS)[GROUP],
    "positive slope": lambda: slopes() + scale() * EXPOSURE / 3,
    "student-t": coefficients(lambda *x, **k: pm.StudentT(*x, nu=3, sigma=2.5, **k)),
    "laplace": coefficients(lambda *x, **k: pm.Laplace(*x, 0, 0.3, **k)),
    "lasso": coefficients(lambda *x, **k: pm.Laplace(*x, 0, scale(), **k)),
    "cauchy": coefficients(lambda *x, **k: pm.Cauchy(*x, 0, 2.5, **k)),
    "flat": coefficients(pm.Flat),
}


def under_poisson(field):
    return lambda: pm.Poisson("y", pt.exp(pm.Normal("a") + field()), observed=COUNTS)


def stochastic_volatility():
    path = pm.GaussianRandomWalk("h", sigma=pm.Exponential("s", 10), **START | {"shape": ROWS})
    pm.StudentT("y", pm.Exponential("nu", 0.1), lam=pt.exp(-2 * path), observed=REAL)


SPELLINGS = {
    **LIKELIHOODS,
    **{f"field: {name}": under_poisson(field) for name, field in FIELDS.items()},
    "stochastic volatility": stochastic_volatility,
}


def built(name):
    with pm.Model() as model:
        SPELLINGS[name]()
    return model
