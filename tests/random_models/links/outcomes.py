"""Each likelihood, in its spellings. It simulates the data, and returns each row's log density.

An outcome gets the predictor's symbol, and the values to simulate from. Its density takes the
predictor as (..., rows, points), and the scores.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special
from scipy.special import expit, gammaln, log_ndtr

from tests.random_models.links.predictors import regression
from tests.random_models.links.sketch import constant

_LOG_ROOT = np.log(2 * np.pi) / 2
_SHAPES = [
    ("Gamma", {"alpha": 2.0, "beta": 0.1}),
    ("Gamma", {"alpha": 3.0, "beta": 1.0}),
    ("Exponential", {"lam": 0.2}),
    ("HalfNormal", {"sigma": 5.0}),
    ("LogNormal", {"mu": 1.0, "sigma": 1.0}),
    ("Uniform", {"lower": 0.0, "upper": 50.0}),
]
_HEAVY_SHAPES = [
    ("HalfCauchy", {"beta": 5.0}),
    ("InverseGamma", {"alpha": 1.0, "beta": 1.0}),
    ("Gamma", {"alpha": 0.01, "beta": 0.01}),
    ("LogNormal", {"mu": 0.0, "sigma": 3.0}),
]


def _softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _log1mexp(x):
    return np.log(-np.expm1(x) + 1e-300)


def _log_add(a, b):
    return np.maximum(a, b) + np.log1p(np.exp(-np.abs(a - b)))


def _sigmoid(d, x):
    spellings = pm.math.invlogit, lambda x: 1 / (1 + pt.exp(-x)), lambda x: 1 - pt.sigmoid(-x)
    return d.pick(*spellings)(x)


def _shape(d, true):
    is_heavy = "heavy scale prior" in d.regimes
    law, parameters = d.pick(*(_HEAVY_SHAPES if is_heavy else _SHAPES))
    d.tags.append(f"k ~ {law}")
    return d.unknown("k", "dispersion", law, true, **parameters)


def _second_predictor(d):
    intercept, slopes = regression(d, 1, "2", laws=["Normal"])
    return intercept + slopes


def _with_gaps(d, y):
    """The data for PyMC, and which rows count."""
    seen = d.rng.random(d.rows) > 0.15 * ("missing outcomes" in d.regimes)
    return y if seen.all() else np.ma.masked_array(y, ~seen), seen[:, None]


def _extreme(d, eta):
    """Discrete outcomes can be separated, or be zero throughout a level."""
    if "all-zero level" in d.regimes:
        return np.where(np.arange(d.rows) % 4 == 0, -30, eta)
    return (eta - np.median(eta)) * d.pick(8, 1000) if "separation" in d.regimes else eta


def _binary(d, eta, true, n):
    link = d.pick("logit", "logit", "logit", "probit", "cloglog")
    d.tags.append(link)
    if link == "logit":
        p, odds = expit, lambda x: (x - (total := _softplus(x)), -total)
        options = d.pick({"logit_p": eta}, {"p": _sigmoid(d, eta)})
    elif link == "probit":
        p, odds = special.ndtr, lambda x: (log_ndtr(x), log_ndtr(-x))
        options = {"p": d.pick(pm.math.invprobit(eta), 0.5 * (1 + pt.erf(eta / np.sqrt(2))))}
    else:
        p = lambda x: -np.expm1(-np.exp(x))  # noqa: E731
        odds = lambda x: (_log1mexp(rest := -np.exp(np.minimum(x, 500))), rest)  # noqa: E731
        options = {"p": d.pick(1 - pt.exp(-pt.exp(eta)), -pt.expm1(-pt.exp(eta)))}
    y = d.rng.binomial(n, p(_extreme(d, true)))
    k, m = y[:, None], (n - y)[:, None]
    ways = gammaln(k + m + 1) - gammaln(k + 1) - gammaln(m + 1)

    def density(x, _):
        if link == "probit" and np.all(n == 1):
            return log_ndtr((k - m) * x)
        success, failure = odds(x)
        return k * success + m * failure + ways

    return y, options, density


def bernoulli(d, eta, true):
    y, options, density = _binary(d, eta, true, 1)
    observed, seen = _with_gaps(d, y)
    pm.Bernoulli("y", **options, observed=observed)
    return lambda x, z: seen * density(x, z)


def binomial(d, eta, true):
    n = d.rng.integers(1, d.pick(4, 10, 40), d.rows)
    y, options, density = _binary(d, eta, true, n)
    pm.Binomial("y", n, **options, observed=y)
    return density


def _rates(d, eta, true):
    """The mean's symbol and true values, and the log of its offset."""
    exposure = d.pick(np.ones(d.rows), d.rng.uniform(0.3, 3, d.rows))
    mu = d.pick(pt.exp(eta) * exposure, pt.exp(eta + np.log(exposure)))
    true = true if "separation" in d.regimes else _extreme(d, true)
    return mu, np.exp(np.minimum(true, 7)) * exposure, np.log(exposure)[:, None]


def _counts(d, mean, is_dispersed):
    """Their values, PyMC's other keywords, and the log mass from (counts, log mean, scores)."""
    if not is_dispersed:
        return d.rng.poisson(mean), {}, lambda y, x, _: y * x - np.exp(x) - gammaln(y + 1)
    k = _shape(d, d.pick(0.5, 2.0, 5.0))
    size = 1e6 if "no overdispersion" in d.regimes else d.true(k)

    def log_mass(y, x, z):
        n = np.minimum(k.at(z), 1e8)  # beyond which gammaln loses more than the limit differs
        levels, which = np.unique(y, return_inverse=True)
        ways = gammaln(levels[:, None] + n) - gammaln(n) - gammaln(levels[:, None] + 1)
        odds = x - np.log(n)
        return ways[which.ravel()] + y * odds - (y + n) * _softplus(odds)

    return d.rng.poisson(d.rng.gamma(size, mean / size)), {"alpha": k.symbol}, log_mass


def poisson(d, eta, true, is_dispersed=False):
    mu, mean, offset = _rates(d, eta, true)
    y, options, log_mass = _counts(d, mean, is_dispersed)
    observed, seen = _with_gaps(d, y)
    (pm.NegativeBinomial if is_dispersed else pm.Poisson)("y", mu=mu, **options, observed=observed)
    return lambda x, z: np.where(seen, log_mass(y[:, None], x + offset, z), 0)


def negative_binomial(d, eta, true):
    return poisson(d, eta, true, is_dispersed=True)


def _psi(d):
    if d.rng.random() < 0.3:
        return _second_predictor(d).map(pm.math.invlogit, expit)
    alpha, beta = d.pick((1, 1), (2, 2), (6, 2))
    return d.unknown("psi", "shape", "Beta", d.pick(0.5, 0.8, 0.97), alpha=alpha, beta=beta)


def zero_inflated(d, eta, true):
    (mu, mean, offset), psi = _rates(d, eta, true), _psi(d)
    y, options, log_mass = _counts(d, mean, d.rng.random() < 0.3)
    y = y * (d.rng.random(d.rows) < d.true(psi))
    kind = pm.ZeroInflatedNegativeBinomial if options else pm.ZeroInflatedPoisson
    kind("y", psi=psi.symbol, mu=mu, **options, observed=y)

    def density(x, z):
        p = psi.at(z).clip(1e-300, 1 - 1e-16)
        counted = log_mass(y[:, None], x + offset, z) + np.log(p)
        return np.where(y[:, None] == 0, _log_add(counted, np.log1p(-p)), counted)

    return density


def hurdle(d, eta, true):
    (mu, mean, offset), psi = _rates(d, eta, true), _psi(d)
    y, options, log_mass = _counts(d, mean, d.rng.random() < 0.3)
    y = np.maximum(y, 1) * (d.rng.random(d.rows) < d.true(psi))
    kind = pm.HurdleNegativeBinomial if options else pm.HurdlePoisson
    kind("y", psi=psi.symbol, mu=mu, **options, observed=y)

    def density(x, z):
        p, x = psi.at(z), np.maximum(x + offset, -400)
        passed = log_mass(y[:, None], x, z) - _log1mexp(log_mass(np.zeros((1, 1)), x, z))
        return np.where(y[:, None] == 0, np.log1p(-p), passed + np.log(p))

    return density


def gamma(d, eta, true):
    k = _shape(d, d.pick(1.0, 4.0))
    y, mu = d.rng.gamma(d.true(k), np.exp(true) / d.true(k)) + 1e-12, pt.exp(eta)
    options = d.pick(
        {"alpha": k.symbol, "beta": k.symbol / mu},
        {"alpha": k.symbol, "beta": k.symbol * pt.exp(-eta)},
        {"mu": mu, "sigma": mu / pt.sqrt(k.symbol)},
    )
    pm.Gamma("y", **options, observed=y)
    log_y = np.log(y)[:, None]

    def density(x, z):
        n, ratio = k.at(z), log_y - x
        return n * (ratio - np.exp(ratio)) + (n * np.log(n) - gammaln(n) - log_y)

    return density


def beta(d, eta, true):
    k, mu = _shape(d, d.pick(3.0, 10.0)), _sigmoid(d, eta)
    y = d.rng.beta(d.true(k) * expit(true), d.true(k) * expit(-true)).clip(1e-4, 1 - 1e-4)
    by_hand = {"alpha": mu * k.symbol, "beta": (1 - mu) * k.symbol}
    pm.Beta("y", **d.pick({"mu": mu, "nu": k.symbol}, by_hand), observed=y)
    log_y, log_rest = np.log(y)[:, None], np.log1p(-y)[:, None]

    def density(x, z):
        n, odds = k.at(z), np.exp(x.clip(-300, 300))
        a, b = n * odds / (1 + odds), n / (1 + odds)
        return (a - 1) * log_y + (b - 1) * log_rest + gammaln(n) - gammaln(a) - gammaln(b)

    return density


def lifetimes(d, eta, true):
    """Exponential or Weibull, and often censored."""
    if d.rng.random() < 0.4:
        k, kind = constant(1.0), pm.Exponential
        options = d.pick({"lam": pt.exp(-eta)}, {"scale": pt.exp(eta)}, {"lam": 1 / pt.exp(eta)})
    else:
        k, kind = _shape(d, d.pick(0.8, 2.0)), pm.Weibull
        options = {"alpha": k.symbol, "beta": pt.exp(eta)}
    y, limit = np.exp(true) * d.rng.weibull(d.true(k), d.rows), np.inf
    if d.rng.random() < 0.6:
        limit = np.quantile(y, 0.15 if "rare events" in d.regimes else 0.7)
        pm.Censored("y", kind.dist(**options), None, limit, observed=(y := np.minimum(y, limit)))
        d.tags.append("censored")
    else:
        kind("y", **options, observed=y)
    log_y, ended = np.log(y)[:, None], (y < limit)[:, None]

    def density(x, z):
        log_hazard = (n := k.at(z)) * (log_y - x)
        return ended * (log_hazard + (np.log(n) - log_y)) - np.exp(log_hazard)

    return density


def _labels(d, utilities):
    y = np.argmax(utilities, axis=0)
    return np.where(y == 1, 0, y) if "empty category" in d.regimes else y


def softmax(d, eta, true):
    other = _second_predictor(d)
    utilities = np.stack([0 * true, _extreme(d, true), d.true(other)])
    y = _labels(d, utilities + d.rng.gumbel(size=utilities.shape))
    logits = pt.stack([pt.zeros(d.rows), eta, other.symbol], axis=1)
    by_hand = pt.exp(logits) / pt.exp(logits).sum(1, keepdims=True)
    options = d.pick({"logit_p": logits}, {"p": pm.math.softmax(logits, axis=1)}, {"p": by_hand})
    pm.Categorical("y", **options, observed=y)

    def density(x, z):
        third = other.at(z)
        return (y[:, None] == 1) * x + (y[:, None] == 2) * third - _log_add(x, _softplus(third))

    return density


def _cutpoints(d, count):
    """Each is drawn above the last, and the weight makes that the prior's restriction."""
    means, sigma = np.linspace(-1, 1, count), d.pick(1.5, 3.0)
    symbol = pm.Normal("cut", means, sigma, transform=pm.distributions.transforms.ordered)
    span = d.scores(np.append(-0.3, np.full(count - 1, -0.3)))

    def drawn(z):
        cuts, log_weight = [np.full(z.shape[1], -np.inf)], 0
        for mean, score in zip(means, z[span], strict=True):
            log_weight += (above := log_ndtr((mean - cuts[-1]) / sigma))
            cuts.append(mean - sigma * special.ndtri_exp(above + log_ndtr(-score)))
        return np.array(cuts[1:]), log_weight

    d.factors.append(lambda z: drawn(z)[1])
    return d.report("cut", "coefficient", symbol, lambda z: drawn(z)[0])


def ordinal(d, eta, true):
    cuts, is_probit = _cutpoints(d, count := d.pick(2, 3)), d.rng.random() < 0.35
    noise = (d.rng.normal if is_probit else d.rng.logistic)(size=d.rows)
    y = np.digitize(_extreme(d, true) + noise, d.true(cuts))
    y = _labels(d, np.arange(count + 1)[:, None] == y)
    kind = pm.OrderedProbit if is_probit else pm.OrderedLogistic
    kind("y", eta=eta, cutpoints=cuts.symbol, observed=y, compute_p=False)
    d.tags.append("probit" if is_probit else "logit")

    def density(x, z):
        edges = np.pad(cuts.at(z), [(1, 1), (0, 0)], constant_values=[(-1e9, 1e9), (0, 0)])
        low, high = edges[y] - x, edges[y + 1] - x
        if is_probit:  # on the side where the two do not round to 1
            sign = np.where(low + high > 0, -1, 1)
            return np.log(np.abs(special.ndtr(sign * high) - special.ndtr(sign * low)))
        return _log1mexp(edges[y] - edges[y + 1]) - _softplus(low) - _softplus(-high)

    return density


def _located(d, mu, sigma, true_mu, true_sigma):
    """Normal or Student-t data, and its density from (mean, log scale, scores)."""
    if d.rng.random() < 0.6:
        y = true_mu + true_sigma * d.rng.normal(size=d.rows)
        pm.Normal("y", mu, sigma, observed=y)
        return lambda m, log, _: -(((y[:, None] - m) * np.exp(-log)) ** 2) / 2 - log - _LOG_ROOT
    nu = d.pick(lambda: constant(7.0), lambda: _degrees(d))()
    y = true_mu + true_sigma * d.rng.standard_t(d.true(nu), d.rows)
    pm.StudentT("y", nu.symbol, mu=mu, sigma=sigma, observed=y)
    d.tags.append("Student-t")

    def density(m, log, z):
        n, squares = nu.at(z), ((y[:, None] - m) * np.exp(-log)) ** 2
        level = gammaln((n + 1) / 2) - gammaln(n / 2) - np.log(n * np.pi) / 2
        return level - log - (n + 1) / 2 * np.log1p(squares / n)

    return density


def _degrees(d):
    return d.unknown("nu", "dispersion", "Gamma", 8.0, alpha=2.0, beta=0.1)


def volatility(d, eta, true):
    """The field is in the log scale, so groups have noise scales of their own."""
    mean = d.pick(lambda: constant(0.0), lambda: _second_predictor(d))()
    density = _located(d, mean.symbol, pt.exp(eta / 2), d.true(mean), np.exp(true / 2))
    return lambda x, z: density(mean.at(z), x / 2, z)


def uneven_noise(d, eta, true):
    """The field is in the mean. The scale has a predictor, or a value for each of a few levels."""
    if d.rng.random() < 0.5:
        sigma = (_second_predictor(d) * 0.5).map(pt.exp, np.exp)
    else:
        law = ("HalfCauchy", "beta") if "heavy scale prior" in d.regimes else ("Exponential", "lam")
        sigma = d.unknown("noise", "dispersion", law[0], [0.7, 1.0, 2.0], **{law[1]: 1.0})
        sigma = sigma[np.arange(d.rows) % 3]
    density = _located(d, eta, sigma.symbol, true, d.true(sigma))
    return lambda x, z: density(x, np.log(sigma.at(z)), z)


OUTCOMES = {
    bernoulli: 22,
    binomial: 9,
    poisson: 12,
    negative_binomial: 10,
    zero_inflated: 6,
    hurdle: 4,
    gamma: 5,
    beta: 4,
    lifetimes: 7,
    softmax: 5,
    ordinal: 7,
    volatility: 5,
    uneven_noise: 4,
}
