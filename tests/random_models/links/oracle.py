"""Importance sampling over a sketch's scores. Many groups are integrated out, one by one."""

from dataclasses import dataclass

import numpy as np

from tests.random_models import importance
from tests.random_models.integration import Frame, Unsure, widths
from tests.random_models.search import find_modes

_EFFECTIVE, _DRAWS = 4000, 16_384
_NODES, _REPORTED_GROUPS = 12, 6
_CHUNK = 40_000  # elements, which fit the cache


@dataclass(frozen=True)
class Reference:
    """`draws` is (elements, draws), with repeats adjacent. `error` is six standard errors."""

    names: np.ndarray
    draws: np.ndarray
    log_evidence: float
    error: float


def solve(d, rng, nodes=_NODES):
    """A field is centred first, unless the data may bound its effects on one side only."""
    if not d.effects:
        return _solve(_Target(d, False, nodes), rng)
    is_vague = d.tags[0] in ("bernoulli", "ordinal", "softmax") or bool(
        {"separation", "all-zero level"} & set(d.regimes)
    )
    try:
        return _solve(_Target(d, not is_vague, nodes), rng)
    except Unsure:
        return _solve(_Target(d, is_vague, nodes), rng)


def _solve(target, rng):
    d, size = target.d, len(target.start)
    starts = np.vstack([target.start, target.start / 2, rng.normal(0, 0.5, (2, size))])
    modes = find_modes(target.height, starts, widths(target.height, target.start))
    mixture = importance.cover(target.height, Frame(np.zeros(size), np.eye(size)), modes, rng)
    kept = []

    def height(points):
        heights, effects = target.evaluate(points, rng)
        kept.append(effects)
        return heights

    points, weights, log_evidence, error = importance.sample(
        height, mixture, rng, _EFFECTIVE, _EFFECTIVE // 4
    )
    chosen = np.searchsorted(weights.cumsum(), (np.arange(_DRAWS) + rng.random()) / _DRAWS)
    z, _ = target.scores(points[chosen])
    values = {name: at(z) for name, at in d.reported.items()}
    if d.groups:
        values[d.groups.name] = d.groups.reported(z, np.hstack(kept)[:, -len(points) :][:, chosen])
    names = np.array([name for name, x in values.items() for _ in x])
    return Reference(names, np.vstack(list(values.values())), log_evidence, error)


class _Target:
    """Its points are scores. If it `is_centred`, a field's are standardised given the others."""

    def __init__(self, d, is_centred, nodes=_NODES):
        self._nodes = nodes
        self.d, truth, self._roots = d, d.truth[:, None], None
        self.start = d.truth.copy()
        if d.groups:
            self._sums = 1.0 * (np.arange(len(d.groups.true))[:, None] == d.groups.index)
            self._fit_groups(truth)
        if is_centred:
            self.start[d.effects], z = 0, truth
            for _ in range(8):
                self._expand(z)
                z = (z + self.scores(self.start[None])[0]) / 2

    def _expand(self, z):
        """Normal data that is like the true data near these scores."""
        eta = self.d.eta.at(z)
        down, here, up = (self.d.log_likelihood(eta + x, z) for x in (-0.01, 0, 0.01))
        slope = (up - down) / 0.02
        curvature = np.maximum((2 * here - up - down) / 1e-4, np.abs(slope) / 3 + 1e-6)
        self._roots, self._aims = np.sqrt(curvature), eta + slope / curvature

    def scores(self, points):
        """And the log Jacobian. The data is taken for Normal here, which decides only the cost."""
        z, at = points.T.copy(), self.d.effects
        if self._roots is None:
            return z, 0
        white, z[at], size = z[at], 0, len(at)
        base = self.d.eta.at(z)
        columns = [self.d.eta.at(z + unit[:, None]) - base for unit in np.eye(len(z))[at]]
        design = np.ascontiguousarray(
            np.moveaxis([*columns, self._aims - base] * self._roots, 2, 0)
        )
        gram = np.ascontiguousarray(np.moveaxis(design @ design.mT, 0, 2))
        for i in range(size):  # Cholesky's method, in the upper triangle
            gram[i, i] = np.maximum(gram[i, i], 0) + 1
            gram[i, i:] /= np.sqrt(gram[i, i])
            gram[i + 1 :, i + 1 :] -= gram[i, i + 1 :, None] * gram[i, i + 1 :]
        for i in reversed(range(size)):
            later = np.sum(gram[i, i + 1 : size] * white[i + 1 :], axis=0)
            white[i] = (white[i] + gram[i, size] - later) / gram[i, i]
        z[at] = white
        return z, -np.log(np.diagonal(gram)[:, :size]).sum(1)

    def height(self, points):
        """A smooth version, for the search."""
        return self.evaluate(points, None)[0]

    def evaluate(self, points, rng):
        """The log density, and a draw of some groups' effects."""
        step = _CHUNK // self.d.rows // (self._nodes if self.d.groups else 1)
        found = [self._evaluate(points[i : i + step], rng) for i in range(0, len(points), step)]
        heights, effects = (np.concatenate(x, axis=-1) for x in zip(*found, strict=True))
        return np.where(heights < np.inf, heights, -np.inf), effects

    def _evaluate(self, points, rng):
        d, (z, total) = self.d, self.scores(points)
        total = total + sum(f(z) for f in d.factors)
        total -= (np.sum(z**2, 0) + len(z) * np.log(2 * np.pi)) / 2
        if not d.groups:
            return total + d.log_likelihood(d.eta.at(z), z).sum(0), z[:0]
        log_masses, effects = self._integrated(z, rng)
        return total + log_masses, effects

    def _fit_groups(self, truth):
        """A Gaussian in place of each group's likelihood, which only says where to put nodes."""
        d = self.d
        sigma, eta = max(d.true(d.groups.scale)[0], 1), d.eta.at(truth)
        u = np.linspace(-6, 6, 1500) * sigma
        logps = self._sums @ np.fmax(d.log_likelihood(eta + u, truth), -1e100) - u**2 / sigma**2 / 2
        weights = np.exp(logps - logps.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        mean = (weights @ u)[:, None]
        variance = np.sum(weights * (u - mean) ** 2, 1, keepdims=True) + (u[1] - u[0]) ** 2
        self._means = self._sums / self._sums.sum(1, keepdims=True)
        self._precision = np.maximum(1 / variance - sigma**-2, 0)
        self._pull = mean / variance + self._precision * (self._means @ eta)

    def _integrated(self, z, rng):
        """The trapezoid rule in sinh-stretched nodes. Their random offset makes it unbiased."""
        d = self.d
        sigma, eta = d.groups.scale.at(z).clip(1e-100, 1e100), d.eta.at(z)
        width = (sigma**-2 + self._precision) ** -0.5
        centre = (self._pull - self._precision * (self._means @ eta)) * width**2
        low = np.arcsinh(np.minimum(-5.5 * sigma - centre, -6 * width) / width)
        high = np.arcsinh(np.maximum(5.5 * sigma - centre, 6 * width) / width)
        spacing, offset = (high - low) / self._nodes, rng.random(centre.shape) if rng else 0.5
        grown = np.exp(low + spacing * (np.arange(self._nodes)[:, None, None] + offset))
        u = centre + width / 2 * (grown - (shrunk := 1 / grown))
        terms = d.log_likelihood(eta + u.take(d.groups.index, axis=1), z)
        logps = self._sums @ np.fmax(terms, -1e100) - (u / sigma) ** 2 / 2
        top = logps.max(0)
        masses = np.exp(np.maximum(logps - top, -100)) * (grown + shrunk)
        totals, some = masses.sum(0), slice(_REPORTED_GROUPS)
        level = totals[some] * (rng.random(totals[some].shape) if rng else 0.5)
        node = np.minimum(np.sum(masses[:, some].cumsum(0) < level, axis=0), self._nodes - 1)
        log_masses = top + np.log(totals * spacing * width / sigma / np.sqrt(8 * np.pi))
        return log_masses.sum(0), np.take_along_axis(u[:, some], node[None], 0)[0]
