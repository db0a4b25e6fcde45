"""Distributions by PyMC's names and parameters, written with SciPy for batches of points."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special, stats

_ROOT_2_PI = np.sqrt(2 * np.pi)


@dataclass(frozen=True)
class Law:
    """`whiten` gives a Gaussian's standardised residuals, which are affine in value and mean."""

    logpdf: Callable
    draw: Callable
    whiten: Callable | None = None


def _scipy(family, *shapes, whiten=None, **place):
    density = family.logpdf if hasattr(family, "pdf") else family.logpmf
    return Law(
        lambda x: density(x, *shapes, **place),
        lambda rng, shape: family.rvs(*shapes, **place, size=(*shape, 1, 1), random_state=rng),
        whiten,
    )


def _normal(mu=0.0, sigma=None, tau=None):
    sigma = tau**-0.5 if sigma is None else sigma
    law = _scipy(stats.norm, loc=mu, scale=sigma, whiten=lambda x: (x - mu) / sigma)
    # Written out, as SciPy's argument checks would be most of the oracle's time.
    return replace(law, logpdf=lambda x: -0.5 * law.whiten(x) ** 2 - np.log(_ROOT_2_PI * sigma))


def _student_t(nu, mu, sigma):
    def logpdf(x):
        constant = -special.betaln(nu / 2, 0.5) - np.log(np.sqrt(nu) * sigma)
        return constant - (nu + 1) / 2 * np.log1p((x - mu) ** 2 / (nu * sigma**2))

    return replace(_scipy(stats.t, nu, loc=mu, scale=sigma), logpdf=logpdf)


def _normal_mixture(w, mu, sigma):
    """Each parameter is a vector over the components."""
    parts = [_normal(*own) for own in zip(mu, sigma, strict=True)]

    def logpdf(x):
        terms = (np.log(share) + part.logpdf(x) for share, part in zip(w, parts, strict=True))
        return functools.reduce(np.logaddexp, terms)

    def draw(rng, shape):
        labels = rng.choice(len(w), (*shape, 1, 1), p=w[:, 0, 0])
        return np.choose(labels, [part.draw(rng, shape) for part in parts])

    return Law(logpdf, draw)


def _log_normal(**parameters):
    law = _normal(**parameters)
    return Law(
        lambda x: law.logpdf(np.log(x)) - np.log(x),
        lambda rng, shape: np.exp(law.draw(rng, shape)),
        lambda x: law.whiten(np.log(x)),
    )


def _half_normal(sigma=None, tau=None):
    return _scipy(stats.halfnorm, scale=tau**-0.5 if sigma is None else sigma)


def _gamma(alpha=None, beta=None, mu=None, sigma=None):
    if alpha is None:
        alpha, beta = (mu / sigma) ** 2, mu / sigma**2
    return _scipy(stats.gamma, alpha, scale=1 / beta)


def _beta(alpha=None, beta=None, mu=None, nu=None):
    return _scipy(stats.beta, *((mu * nu, (1 - mu) * nu) if alpha is None else (alpha, beta)))


def _binomial(n=1, p=None, logit_p=None):
    return _scipy(stats.binom, n, special.expit(logit_p) if p is None else p)


def _negative_binomial(n=None, p=None, mu=None, alpha=None):
    return _scipy(stats.nbinom, *((alpha, alpha / (mu + alpha)) if n is None else (n, p)))


def _truncated_normal(mu, sigma, lower, upper=np.inf):
    ends = (lower - mu) / sigma, (upper - mu) / sigma
    return _scipy(stats.truncnorm, *ends, loc=mu, scale=sigma)


def _censored_exponential(lam, upper):
    return Law(
        lambda x: np.where(x < upper, np.log(lam), 0) - lam * x,
        lambda rng, shape: np.minimum(rng.exponential(1 / lam, (*shape, 1, 1)), upper),
    )


def _flat(scale):
    """`scale` only places the simulated truth."""
    return Law(lambda x: 0 * x, lambda rng, shape: scale * rng.uniform(0.5, 2, (*shape, 1, 1)))


def _dirichlet(a):
    def draw(rng, shape):
        parts = rng.gamma(a, size=(*shape, 1, 1))
        return parts / parts.sum(-3, keepdims=True)

    constant = special.gammaln(a.sum(-3)) - special.gammaln(a).sum(-3)
    return Law(lambda x: special.xlogy(a - 1, x).sum(-3) + constant, draw)


def _multinomial(n, p):
    def logpdf(x):
        return (special.xlogy(x, p) - special.gammaln(x + 1)).sum(-3) + special.gammaln(n + 1)

    def draw(rng, shape):
        return rng.multinomial(n[..., 0, 0], p[..., 0, 0], shape[:-1])[..., None, None]

    return Law(logpdf, draw)


def _categorical(p=None, logit_p=None):
    p = special.softmax(logit_p, axis=-3) if p is None else p
    levels, one = p.shape[-3], _multinomial(np.ones((1, 1), int), p)
    return Law(
        lambda x: one.logpdf(1.0 * (x[..., None, :, :] == np.arange(levels)[:, None, None])),
        lambda rng, shape: one.draw(rng, (*shape, levels)).argmax(-3),
    )


def cholesky(matrix):
    """Unlike LAPACK's, it gives NaN for those of a batch that are not positive definite."""
    lower = np.zeros(matrix.shape)
    for j in range(len(matrix)):
        column = matrix[j:, j] - (lower[j:, :j] * lower[j, :j]).sum(1)
        lower[j:, j] = column / np.sqrt(column[0])
    return lower


def _log_det(lower):
    return sum(np.log(lower[j, j]) for j in range(len(lower)))


def _mv_normal(mu, cov=None, tau=None, chol=None):
    lower = chol if chol is not None else cholesky(tau if cov is None else cov)

    def whiten(x):
        residuals, white = np.moveaxis(x - mu, -3, 0), []
        for j in range(len(lower)):
            if tau is None:
                known = sum(lower[j, i] * white[i] for i in range(j))
                white.append((residuals[j] - known) / lower[j, j])
            else:
                white.append(sum(lower[i, j] * residuals[i] for i in range(j, len(lower))))
        return np.stack(white, -3)

    def draw(rng, shape):
        root = lower[..., 0, 0] if tau is None else np.linalg.inv(lower[..., 0, 0]).T
        return mu + (rng.standard_normal(shape) @ root.T)[..., None, None]

    log_det = _log_det(lower) * (1 if tau is None else -1)
    return Law(lambda x: stats.norm.logpdf(whiten(x)).sum(-3) - log_det, draw, whiten)


def _zero_sum_normal(sigma):
    def logpdf(x):
        return stats.norm.logpdf(x, 0, sigma).sum(0) - stats.norm.logpdf(0, 0, sigma)

    def draw(rng, shape):
        x = sigma * rng.standard_normal((*shape, 1, 1))
        return x - x.mean(0)

    return Law(logpdf, draw, lambda x: x / sigma)


def _wishart(nu, V):
    width, nu, scale = len(V), nu.item(), V[..., 0, 0]

    def logpdf(x):
        trace = (np.linalg.inv(scale)[..., None, None] * x).sum((0, 1))
        constant = nu / 2 * np.linalg.slogdet(2 * scale)[1] + special.multigammaln(nu / 2, width)
        return (nu - width - 1) * _log_det(cholesky(x)) - trace / 2 - constant

    return Law(logpdf, lambda rng, _: stats.wishart.rvs(nu, scale, 1, rng).reshape(V.shape))


def _lkj_cholesky(eta, sigma):
    """Of a packed 2 by 2 factor, with half-normal standard deviations."""
    spread = _half_normal(sigma)
    correlation = _scipy(stats.beta, eta, eta, loc=-1, scale=2)

    def logpdf(x):
        second = np.hypot(x[1], x[2])
        own = spread.logpdf(x[0]) + spread.logpdf(second) + correlation.logpdf(x[1] / second)
        return own + np.log(x[2] / second**2)

    def draw(rng, _):
        (first, second), r = spread.draw(rng, (2,)), correlation.draw(rng, ())
        return np.stack([first, second * r, second * np.sqrt(1 - r**2)])

    return Law(logpdf, draw)


LAWS = {
    "Bernoulli": _binomial,
    "Beta": _beta,
    "Binomial": _binomial,
    "Categorical": _categorical,
    "Cauchy": lambda alpha, beta: _student_t(1.0, alpha, beta),
    "CensoredExponential": _censored_exponential,
    "ChiSquared": lambda nu: _scipy(stats.chi2, nu),
    "Dirichlet": _dirichlet,
    "DiscreteUniform": lambda lower, upper: _scipy(stats.randint, lower, upper + 1),
    "Exponential": lambda lam=None, scale=None: _scipy(
        stats.expon, scale=1 / lam if scale is None else scale
    ),
    "Flat": _flat,
    "Gamma": _gamma,
    "Geometric": lambda p: _scipy(stats.geom, p),
    "HalfCauchy": lambda beta: _scipy(stats.halfcauchy, scale=beta),
    "HalfFlat": _flat,
    "HalfNormal": _half_normal,
    "InverseGamma": lambda alpha, beta: _scipy(stats.invgamma, alpha, scale=beta),
    "Laplace": lambda mu, b: _scipy(stats.laplace, loc=mu, scale=b),
    "LKJCholeskyCov": _lkj_cholesky,
    "LogNormal": _log_normal,
    "Multinomial": _multinomial,
    "MvNormal": _mv_normal,
    "NegativeBinomial": _negative_binomial,
    "Normal": _normal,
    "NormalMixture": _normal_mixture,
    "Pareto": lambda alpha, m: _scipy(stats.pareto, alpha, scale=m),
    "Poisson": lambda mu: _scipy(stats.poisson, mu),
    "StudentT": _student_t,
    "TruncatedNormal": _truncated_normal,
    "Uniform": lambda lower, upper: _scipy(stats.uniform, loc=lower, scale=upper - lower),
    "Weibull": lambda alpha, beta: _scipy(stats.weibull_min, alpha, scale=beta),
    "Wishart": _wishart,
    "ZeroSumNormal": _zero_sum_normal,
}
