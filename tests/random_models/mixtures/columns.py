"""Observed variables, each with the parameters of its components.

A column has `statistics` that add over rows, of which the first is 1. `log_evidence` and `draw` are
of component `k` alone, from the `sums` of some subsets of the rows. Parameters are (draw,
component, ...), and log likelihoods (draw, component, subset), less what no label changes.
"""

from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import special

from tests.random_models.mixtures.priors import TINY, Positive, chosen, dirichlet


@dataclass
class Normal:
    """A mean, or a slope on `x`. The model sees the data in another `unit`, and with an `offset`.

    `scale` is a number if it is known, and has a single typical value if it is shared.
    """

    y: np.ndarray
    centres: np.ndarray
    spread: float
    scale: Positive | float
    x: np.ndarray | None = None
    unit: float = 1.0
    offset: float = 0.0
    is_log: bool = False

    @property
    def is_shared(self):
        return isinstance(self.scale, Positive) and len(self.scale.typical) == 1

    def statistics(self):
        x = np.ones(len(self.y)) if self.x is None else self.x
        return np.column_stack([x**0, x * x, x * self.y, self.y**2])

    def observe(self, spelling):
        centres, y = (x * self.unit + self.offset for x in (self.centres, self.y))
        mu = spelling.variable(
            "mu", "Normal", len(centres), mu=centres, sigma=self.spread * self.unit
        )
        if isinstance(self.scale, Positive):
            sigma = self.scale.declare(spelling, "sigma", self.unit)
        else:
            sigma = self.scale * self.unit

        def parameters(pick, rows):
            mean = pick(mu) if self.x is None else pick(mu) * rows(self.x)
            return {"mu": mean, "sigma": pick(sigma) if getattr(sigma, "ndim", 0) else sigma}

        dist, y = (pm.LogNormal, np.exp(y)) if self.is_log else (pm.Normal, y)
        spelling.observe("real", dist, parameters, y)

    def read(self, draws):
        mu = (draws["mu"] - self.offset) / self.unit
        if not isinstance(self.scale, Positive):
            return {"mu": mu, "sigma": np.full(mu.shape, self.scale)}
        sigma = self.scale.parameter(draws["sigma"]).reshape(len(mu), -1) / self.unit
        return {"mu": mu, "sigma": np.broadcast_to(sigma, mu.shape)}

    def given_scale(self, sums, k, sigma):
        """The log evidence, and the mean and the variance of `mu`. `sums` is (statistic, ...)."""
        count, xx, xy, yy = sums
        slope = xy / np.maximum(xx, TINY)
        total, gap = sigma**2 + xx * self.spread**2, slope - self.centres[k]
        fit = np.maximum(yy - slope * xy, 0) * (count > 1) / sigma**2 + xx * gap**2 / total
        log_evidence = -(count - 1) * np.log(sigma) - (np.log(total) + fit) / 2
        return log_evidence, slope - gap * sigma**2 / total, self.spread**2 * sigma**2 / total

    def log_evidence(self, sums, k):
        if not isinstance(self.scale, Positive):
            return self.given_scale(sums.T, k, self.scale)[0]
        return np.where(sums[:, 0] > 0, special.logsumexp(self._by_cell(sums, k), axis=1), 0)

    def draw(self, sums, subsets, k, rng, sigma=None):
        if not isinstance(self.scale, Positive):
            sigma = np.full(len(subsets), self.scale)
        elif sigma is None:
            used, which = np.unique(subsets, return_inverse=True)
            cells = chosen(self._by_cell(sums[used], k), which, rng)
            sigma = self.scale.draw(k, cells, sums[subsets, 0] == 0, rng)
        _, mean, variance = self.given_scale(sums[subsets].T, k, sigma.clip(1e-100, 1e100))
        return {"mu": rng.normal(mean, np.sqrt(variance)), "sigma": sigma}

    def log_likelihood(self, values, sums):
        (count, xx, xy, yy), mu, sigma = sums.T, values["mu"][..., None], values["sigma"][..., None]
        return -count * np.log(sigma) - (yy - 2 * mu * xy + mu**2 * xx) / (2 * sigma**2)

    def _by_cell(self, sums, k):
        return self.given_scale(sums.T[..., None], k, self.scale.cells)[0] + self.scale.log_masses(
            k
        )


@dataclass
class Rate:
    """Poisson counts, or exponential waits."""

    y: np.ndarray
    prior: Positive

    def statistics(self):
        ones = np.ones(len(self.y))
        return np.column_stack([ones, self.y, ones] if self._are_counts else [ones, ones, self.y])

    def observe(self, spelling):
        rate = self.prior.declare(spelling, "rate")
        dist, name = (pm.Poisson, "mu") if self._are_counts else (pm.Exponential, "lam")
        spelling.observe("events", dist, lambda pick, _: {name: pick(rate)}, self.y)

    def read(self, draws):
        return {"rate": self.prior.parameter(draws["rate"])}

    def log_evidence(self, sums, k):
        if self.prior.kind != "Gamma":
            return special.logsumexp(self._by_cell(sums, k), axis=1)
        shape, rate = self._gamma(sums, k)
        return special.gammaln(shape) - shape * np.log(rate)

    def draw(self, sums, subsets, k, rng):
        if self.prior.kind != "Gamma":
            cells = chosen(self._by_cell(sums, k), subsets, rng)
            return {"rate": self.prior.draw(k, cells, sums[subsets, 0] == 0, rng)}
        shape, rate = self._gamma(sums[subsets], k)
        return {"rate": np.maximum(rng.gamma(shape, 1 / rate), TINY)}

    def log_likelihood(self, values, sums):
        rate = values["rate"][..., None]
        return sums[:, 1] * np.log(rate) - sums[:, 2] * rate

    @property
    def _are_counts(self):
        return self.y.dtype.kind == "i"

    def _gamma(self, sums, k):
        return self.prior.shape + sums[:, 1], self.prior.shape / self.prior.typical[k] + sums[:, 2]

    def _by_cell(self, sums, k):
        rates = self.prior.cells
        return sums[:, [1]] * np.log(rates) - sums[:, [2]] * rates + self.prior.log_masses(k)


@dataclass
class Answers:
    """(row, item, category) counts, under (component, item, category) concentrations.

    If `is_absent`, the first component gives only the first category, as an empty site does.
    """

    y: np.ndarray
    a: np.ndarray
    is_absent: bool = False

    def statistics(self):
        return np.column_stack([np.ones(len(self.y)), self.y.reshape(len(self.y), -1)])

    def observe(self, spelling):
        (count, items, categories), trials = self.a.shape, int(self.y[0, 0].sum())
        if categories > 2:
            p = spelling.variable("p", "Dirichlet", count, a=self.a[:, 0])
            if trials == 1:
                dist, y, others = pm.Categorical, self.y[:, 0].argmax(1), {}
            else:
                dist, y, others = pm.Multinomial, self.y[:, 0], {"n": trials}
            return spelling.observe("answers", dist, lambda pick, _: {"p": pick(p), **others}, y)
        y, a = (x if items > 1 else x[:, 0] for x in (self.y, self.a))
        if self.is_absent:
            p = pm.Beta("p", a[1, ..., 1], a[1, ..., 0])
            p = pm.math.stack([0 * p, p])
        else:
            p = spelling.variable("p", "Beta", count, alpha=a[..., 1], beta=a[..., 0])
        dist, others = (pm.Bernoulli, {}) if trials == 1 else (pm.Binomial, {"n": trials})
        return spelling.observe(
            "answers", dist, lambda pick, _: {"p": pick(p), **others}, y[..., 1]
        )

    def read(self, draws):
        p = np.stack([0 * draws["p"], draws["p"]], 1) if self.is_absent else draws["p"]
        return {
            "p": (p if self.a.shape[2] > 2 else np.stack([1 - p, p], -1)).reshape(-1, *self.a.shape)
        }

    def log_evidence(self, sums, k):
        counts = sums[:, 1:].reshape(-1, *self.a.shape[1:])
        if self.is_absent and not k:
            return np.where(counts[..., 1].any(1), -np.inf, 0)
        a = self.a[k] + counts
        return (special.gammaln(a).sum(2) - special.gammaln(a.sum(2))).sum(1)

    def draw(self, sums, subsets, k, rng):
        p = dirichlet(self.a[k] + sums[subsets, 1:].reshape(-1, *self.a.shape[1:]), rng)
        return {"p": np.broadcast_to([1.0, 0.0], p.shape) if self.is_absent and not k else p}

    def log_likelihood(self, values, sums):
        p = np.maximum(values["p"], TINY)
        return np.log(p).reshape(*p.shape[:2], -1) @ sums[:, 1:].T


@dataclass
class Pairs:
    """Bivariate normal rows under a Normal-Wishart prior, whose scale matrix is I over `nu`."""

    y: np.ndarray
    centres: np.ndarray
    kappa: float
    nu: float = 4.0

    def statistics(self):
        squares = self.y[:, :, None] * self.y[:, None]
        return np.column_stack([np.ones(len(self.y)), self.y, squares.reshape(-1, 4)])

    def observe(self, spelling):
        count = len(self.centres)
        scale = np.tile(np.eye(2) / self.nu, (count, 1, 1))
        tau = pm.Wishart("tau", nu=self.nu, V=scale, shape=scale.shape)
        mu = pm.MvNormal("centre", self.centres, tau=self.kappa * tau)
        spelling.observe(
            "pairs", pm.MvNormal, lambda pick, _: {"mu": pick(mu), "tau": pick(tau)}, self.y
        )

    def read(self, draws):
        return {name: draws[name] for name in ("centre", "tau")}

    def log_evidence(self, sums, k):
        nu, kappa, _, scatter = self._updated(sums, k)
        return (
            special.multigammaln(nu / 2, 2)
            - np.log(kappa)
            - nu / 2 * np.log(np.linalg.det(scatter))
        )

    def draw(self, sums, subsets, k, rng):
        nu, kappa, mean, scatter = self._updated(sums[subsets], k)
        bartlett = np.tril(rng.standard_normal(scatter.shape), -1)
        bartlett[:, [0, 1], [0, 1]] = np.sqrt(rng.chisquare(nu[:, None] - [0, 1]))
        root = np.linalg.cholesky(np.linalg.inv(scatter)) @ bartlett
        noise = np.matvec(np.linalg.inv(root).mT, rng.standard_normal(mean.shape))
        return {"centre": mean + noise / np.sqrt(kappa)[:, None], "tau": root @ root.mT}

    def log_likelihood(self, values, sums):
        tau, pull = values["tau"], np.matvec(values["tau"], values["centre"])
        each = np.log(np.linalg.det(tau)) - np.vecdot(pull, values["centre"])
        return np.dstack([each / 2, pull, -tau.reshape(*each.shape, 4) / 2]) @ sums.T

    def _updated(self, sums, k):
        kappa, centre = self.kappa + sums[:, 0], self.centres[k]
        mean = (self.kappa * centre + sums[:, 1:3]) / kappa[:, None]
        scatter = self.nu * np.eye(2) + self.kappa * np.outer(centre, centre)
        scatter = scatter + sums[:, 3:].reshape(-1, 2, 2)
        scatter -= kappa[:, None, None] * mean[:, :, None] * mean[:, None]
        return self.nu + sums[:, 0], kappa, mean, scatter
