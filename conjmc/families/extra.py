"""Marginal and predictive distributions that SciPy lacks, in SciPy's interface.

This module loads `scipy.stats`, which is slow, so it is imported on first use.
"""

from typing import Any

import numpy as np
from scipy import integrate, special, stats
from scipy.optimize import elementwise

from conjmc.families.numerical import integer_quantile
from conjmc.numerics.arrays import Array

_MOST_TERMS = 100


def _if_exists(exists: Array, value: Array, otherwise: float = np.inf) -> Array:
    return np.where(exists, value, otherwise)


class _FromLogDensity(stats.rv_continuous):  # type: ignore[misc]
    """A pdf from `_logpdf`. SciPy would differentiate the CDF, whose signature names the shapes."""

    def _pdf(self, x: Array, *shapes: Array) -> Any:
        return np.exp(self._logpdf(x, *shapes))


class _TOrNormal(type(stats.t)):  # type: ignore[misc]
    """SciPy's t, which draws NaN where df is infinite."""

    def _rvs(self, df: Array, size: Any = None, random_state: Any = None) -> Any:
        return random_state.standard_t(np.minimum(df, 1e100), size)


class _HalfT(_FromLogDensity):
    def _logpdf(self, x: Array, df: Array) -> Any:
        return np.log(2) + stats.t.logpdf(x, df)

    def _cdf(self, x: Array, df: Array) -> Any:
        return special.betainc(0.5, df / 2, x**2 / (df + x**2))

    def _ppf(self, q: Array, df: Array) -> Any:
        return stats.t.isf((1 - q) / 2, df)

    def _stats(self, df: Array) -> Any:
        with np.errstate(all="ignore"):
            mean = _if_exists(df > 1, 2 * np.sqrt(df) / ((df - 1) * special.beta(0.5, df / 2)))
            return mean, _if_exists(df > 2, df / (df - 2) - mean**2), None, None


class _Exp(_FromLogDensity):
    """exp(stretch * X), where X follows `logged` with one shape parameter."""

    logged: Any

    def _logpdf(self, x: Array, shape: Array, stretch: Array) -> Any:
        return self.logged.logpdf(np.log(x), shape, scale=stretch) - np.log(x)

    def _cdf(self, x: Array, shape: Array, stretch: Array) -> Any:
        return self.logged.cdf(np.log(x), shape, scale=stretch)

    def _ppf(self, q: Array, shape: Array, stretch: Array) -> Any:
        return np.exp(self.logged.ppf(q, shape, scale=stretch))


class _LogT(_Exp):
    """exp(s * T) for a Student-t T; log-normal where df is infinite."""

    logged = stats.t

    def _stats(self, shape: Array, stretch: Array) -> Any:
        mean, variance = stats.lognorm.stats(stretch)
        return _if_exists(np.isinf(shape), mean), _if_exists(np.isinf(shape), variance), None, None

    _support_mask = stats.rv_continuous._open_support_mask


class _DoubleLomax(_FromLogDensity):
    def _logpdf(self, x: Array, c: Array) -> Any:
        return np.log(c / 2) - (c + 1) * np.log1p(np.abs(x))

    def _cdf(self, x: Array, c: Array) -> Any:
        tail = stats.lomax.sf(np.abs(x), c) / 2
        return np.where(x < 0, tail, 1 - tail)

    def _ppf(self, q: Array, c: Array) -> Any:
        return np.sign(q - 0.5) * stats.lomax.isf(2 * np.minimum(q, 1 - q), c)

    def _stats(self, c: Array) -> Any:
        with np.errstate(all="ignore"):
            variance = _if_exists(c > 2, 2 / ((c - 1) * (c - 2)))
        return _if_exists(c > 1, np.zeros_like(c), np.nan), variance, None, None


class _LogLomax(_Exp):
    """exp(b * L) for a Lomax L. It has no moments."""

    logged = stats.lomax

    def _stats(self, shape: Array, stretch: Array) -> Any:
        return np.inf * shape, np.inf * shape, None, None


class _WeibullGamma(type(stats.burr12)):  # type: ignore[misc]
    """SciPy's Burr XII, whose missing moments are infinite rather than NaN."""

    def _stats(self, c: Array, d: Array) -> Any:
        with np.errstate(all="ignore"):
            mean, square = (d * special.beta(d - n / c, 1 + n / c) for n in (1, 2))
        return _if_exists(c * d > 1, mean), _if_exists(c * d > 2, square - mean**2), None, None


class _GammaPoisson(stats.rv_discrete):  # type: ignore[misc]
    """The negative binomial by its Gamma's rate b. SciPy's p = b / (b + 1) rounds to 1."""

    def _logpmf(self, k: Array, a: Array, b: Array) -> Any:
        return -np.log(a + k) - special.betaln(a, k + 1) - a * np.log1p(1 / b) - k * np.log1p(b)

    def _pmf(self, k: Array, a: Array, b: Array) -> Any:
        return np.exp(self._logpmf(k, a, b))

    def _cdf(self, k: Array, a: Array, b: Array) -> Any:
        return special.betaincc(np.floor(k) + 1, a, 1 / (b + 1))

    def _sf(self, k: Array, a: Array, b: Array) -> Any:
        return special.betainc(np.floor(k) + 1, a, 1 / (b + 1))

    def _ppf(self, q: Array, a: Array, b: Array) -> Any:
        return integer_quantile(lambda k: self._cdf(k, a, b), q + 0 * (a + b), -1, np.inf)

    def _stats(self, a: Array, b: Array) -> Any:
        return a / b, a / b * (1 + 1 / b), None, None

    def _rvs(self, a: Array, b: Array, size: Any = None, random_state: Any = None) -> Any:
        return random_state.poisson(random_state.gamma(a, 1 / b, size))


def gamma_poisson(a: Array, b: Array) -> Any:
    """SciPy's own distribution, wherever that keeps its digits."""
    return stats.nbinom(a, b / (b + 1)) if np.all(b < 1e6) else _gamma_poisson(a, b)


class _BetaMixture:
    """A cdf and quantiles for large counts, where SciPy's sum of the pmf is slow."""

    def _cdf(self, k: Array, n: Array, a: Array, b: Array) -> Any:
        k, n, a, b = np.broadcast_arrays(np.floor(k), n, a, b)
        cdf, small = np.empty(k.shape), k < _MOST_TERMS
        counts = np.arange(k[small].max(initial=0) + 1)[:, None]
        terms = self.pmf(counts, n[small], a[small], b[small])  # type: ignore[attr-defined]
        cdf[small] = np.sum(terms, axis=0, where=counts <= k[small])
        cdf[~small] = self._far_cdf(*(x[~small] for x in (k, n, a, b)))  # type: ignore[attr-defined]
        return cdf

    def _ppf(self, q: Array, n: Array, a: Array, b: Array) -> Any:
        highest = self._get_support(n, a, b)[1]  # type: ignore[attr-defined]
        return integer_quantile(lambda k: self._cdf(k, n, a, b), q + 0 * (n + a + b), -1, highest)


class _BetaBinomial(_BetaMixture, type(stats.betabinom)):  # type: ignore[misc]
    def _far_cdf(self, k: Array, n: Array, a: Array, b: Array) -> Array:
        return np.where(k < n, _beta_below(a, b, k + 1, np.maximum(n - k, 1)), 1)


class _BetaNegativeBinomial(_BetaMixture, type(stats.betanbinom)):  # type: ignore[misc]
    """SciPy's, for any positive n."""

    def _argcheck(self, n: Array, a: Array, b: Array) -> Any:
        return (n > 0) & (a > 0) & (b > 0)

    def _far_cdf(self, k: Array, n: Array, a: Array, b: Array) -> Array:
        return _beta_below(n, k + 1, a, b)


def _beta_below(a: Array, b: Array, c: Array, d: Array) -> Array:
    """P(Beta(a, b) < Beta(c, d)), averaged over the quantiles of the narrower."""
    swap = 1 / a + 1 / b < 1 / c + 1 / d
    a, b, c, d = np.where(swap, [c, d, a, b], [a, b, c, d])
    scores = np.linspace(-7, 7, 57)[:, None]
    below = special.betainc(a, b, special.betaincinv(c, d, special.ndtr(scores)))
    mean = special.softmax(-(scores[:, 0] ** 2) / 2) @ below
    return np.asarray(np.where(swap, 1 - mean, mean))


class _WishartEntry(stats.rv_continuous):  # type: ignore[misc]
    """The sum of nu products of two standard normals with correlation rho.

    It is `(1 + rho) / 2 * A - (1 - rho) / 2 * B` for independent chi-squared A and B. The one
    with the smaller weight is integrated over.
    """

    def _argcheck(self, nu: Array, rho: Array) -> Any:
        return (nu > 0) & (np.abs(rho) <= 1)

    def _get_support(self, nu: Array, rho: Array) -> Any:
        return np.where(rho == 1, 0.0, -np.inf), np.inf

    def _average(self, function: Any, x: Array, nu: Array, rho: Array) -> Array:
        """E function((x + small * B) / large), over the B for which the argument is positive."""
        x, nu, rho = np.broadcast_arrays(np.where(rho < 0, -x, x), nu, np.abs(rho))
        large, small = (1 + rho) / 2, (1 - rho) / 2
        with np.errstate(all="ignore"):
            kink = np.where(x < 0, -x / small, 0)
        start = np.maximum(kink, stats.chi2.ppf(1e-17, nu))
        stop = stats.chi2.isf(1e-17, nu) + np.maximum(kink - nu, 0)

        def integrand(b: Array, x: Array, nu: Array, large: Array, small: Array) -> Any:
            return _chi2_pdf(nu, b) * function(nu, np.maximum((x + small * b) / large, 0))

        result = np.array(function(nu, np.maximum(x, 0)))
        mixed = small > 0
        arguments = tuple(values[mixed] for values in (x, nu, large, small))
        result[mixed] = integrate.tanhsinh(
            integrand, start[mixed], stop[mixed], args=arguments, minlevel=4, rtol=1e-10
        ).integral
        return result

    def _pdf(self, x: Array, nu: Array, rho: Array) -> Any:
        return self._average(_chi2_pdf, x, nu, rho) * 2 / (1 + np.abs(rho))

    def _cdf(self, x: Array, nu: Array, rho: Array) -> Any:
        mass = self._average(special.chdtr, x, nu, rho)
        return np.where(rho < 0, 1 - mass, mass)

    def _ppf(self, q: Array, nu: Array, rho: Array) -> Any:
        def gap(x: Array, q: Array, nu: Array, rho: Array) -> Any:
            return self._cdf(x, nu, rho) - q

        mean, variance = self._stats(nu, rho)[:2]
        # Cantelli's inequality brackets every quantile.
        bracket = mean - np.sqrt(variance * (1 - q) / q), mean + np.sqrt(variance * q / (1 - q))
        return elementwise.find_root(gap, bracket, args=(q, nu, rho), tolerances={"xrtol": 1e-10}).x

    def _stats(self, nu: Array, rho: Array) -> Any:
        return nu * rho, nu * (1 + rho**2), None, None

    def _rvs(self, nu: Array, rho: Array, size: Any = None, random_state: Any = None) -> Any:
        first, second = (random_state.chisquare(nu, size) for _ in range(2))
        return ((1 + rho) * first - (1 - rho) * second) / 2


def _chi2_pdf(nu: Array, x: Array) -> Any:
    return np.exp(special.xlogy(nu / 2 - 1, x / 2) - x / 2 - special.gammaln(nu / 2)) / 2


t_or_normal = _TOrNormal(name="t")
half_t = _HalfT(a=0, name="half_t")
log_t = _LogT(a=0, name="log_t")
double_lomax = _DoubleLomax(name="double_lomax")
log_lomax = _LogLomax(a=1, name="log_lomax")
weibull_gamma = _WeibullGamma(a=0, name="burr12")
_gamma_poisson = _GammaPoisson(name="gamma_poisson")
beta_binomial = _BetaBinomial(name="betabinom")
beta_negative_binomial = _BetaNegativeBinomial(name="betanbinom")
wishart_entry = _WishartEntry(name="wishart_entry")
