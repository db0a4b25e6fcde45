"""Importance sampling over a sketch's scores. Many groups are integrated out, one by one."""

from dataclasses import dataclass

import numpy as np

from tests.random_models import importance
from tests.random_models.integration import Frame, widths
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


def solve(d, rng, effective=_EFFECTIVE):
    target, size = _Target(d), len(d.truth)
    starts = np.vstack([target.start, target.start / 2, rng.normal(0, 0.5, (2, size))])
    modes = find_modes(target.height, starts, widths(target.height, target.start))
    mixture = importance.cover(target.height, Frame(np.zeros(size), np.eye(size)), modes, rng)
    kept = []

    def height(points):
        heights, effects = target.evaluate(points, rng)
        kept.append(effects)
        return heights

    points, weights, log_evidence, error = importance.sample(height, mixture, rng, effective, 1024)
    count = _DRAWS * effective // _EFFECTIVE
    chosen = np.searchsorted(weights.cumsum(), (np.arange(count) + rng.random()) / count)
    z, _ = target.scores(points[chosen])
    values = {name: at(z) for name, at in d.reported.items()}
    if d.groups:
        values[d.groups.name] = d.groups.reported(z, np.hstack(kept)[:, -len(points) :][:, chosen])
    names = np.array([name for name, x in values.items() for _ in x])
    return Reference(names, np.vstack(list(values.values())), log_evidence, error)


class _Target:
    """Its points are scores, but for effects that the data pins down: those are centred."""

    def __init__(self, d):
        self.d, truth = d, d.truth[:, None]
        if d.groups:
            self._sums = 1.0 * (np.arange(len(d.groups.true))[:, None] == d.groups.index)
            self._fit_groups(truth)
        self._information = [self._curvatures(truth, *scaled) for scaled in d.scaled]
        self.start = d.truth**2 / self.scores(d.truth[None])[0][:, 0] if d.scaled else d.truth
        self.start = np.nan_to_num(self.start)

    def _curvatures(self, truth, span, scale):
        """Half the information on each effect, in the effect's own units."""
        moves = np.eye(len(truth))[:, span] * 0.02 / scale.at(truth)
        up, down, here = (
            self.d.log_likelihood(self.d.eta.at(z), z).sum(0)
            for z in (truth + moves, truth - moves, truth)
        )
        return np.nan_to_num((2 * here - up - down) / 0.02**2 / 2).clip(0, 1e4)[:, None]

    def scores(self, points):
        """And the log Jacobian."""
        z, log_jacobian = points.T.copy(), 0
        for (span, scale), information in zip(self.d.scaled, self._information, strict=True):
            shrink = (1 + information * scale.at(z).clip(0, 3) ** 2) ** -0.5
            z[span] *= shrink
            log_jacobian += np.log(shrink).sum(0)
        return z, log_jacobian

    def height(self, points):
        """A smooth version, for the search."""
        return self.evaluate(points, None)[0]

    def evaluate(self, points, rng):
        """The log density, and a draw of some groups' effects."""
        step = _CHUNK // self.d.rows // (_NODES if self.d.groups else 1)
        found = [self._evaluate(points[i : i + step], rng) for i in range(0, len(points), step)]
        heights, effects = (np.concatenate(x, axis=-1) for x in zip(*found, strict=True))
        return np.where(heights < np.inf, heights, -np.inf), effects

    def _evaluate(self, points, rng):
        d, (z, total) = self.d, self.scores(points)
        total += sum(f(z) for f in d.factors) - (np.sum(z**2, 0) + len(z) * np.log(2 * np.pi)) / 2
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
        spacing, offset = (high - low) / _NODES, rng.random(centre.shape) if rng else 0.5
        grown = np.exp(low + spacing * (np.arange(_NODES)[:, None, None] + offset))
        u = centre + width / 2 * (grown - (shrunk := 1 / grown))
        terms = d.log_likelihood(eta + u.take(d.groups.index, axis=1), z)
        logps = self._sums @ np.fmax(terms, -1e100) - (u / sigma) ** 2 / 2
        top = logps.max(0)
        masses = np.exp(np.maximum(logps - top, -100)) * (grown + shrunk)
        totals, some = masses.sum(0), slice(_REPORTED_GROUPS)
        level = totals[some] * (rng.random(totals[some].shape) if rng else 0.5)
        node = np.minimum(np.sum(masses[:, some].cumsum(0) < level, axis=0), _NODES - 1)
        log_masses = top + np.log(totals * spacing * width / sigma / np.sqrt(8 * np.pi))
        return log_masses.sum(0), np.take_along_axis(u[:, some], node[None], 0)[0]
