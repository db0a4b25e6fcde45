"""A draft's density over the variables that must be integrated numerically.

The *inner* variables have a known distribution given the *outer* ones: a Gaussian, by dense least
squares, or a node's guess. The outer density is then the joint over that conditional.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_CHUNK = 512


@dataclass(frozen=True)
class Conditional:
    """At N outer points. `mean` and `variance` are (elements, N).

    `draw(rng, which)` gives all the values at those points, and the inner ones' log density.
    """

    log_density: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    draw: Callable


class Target:
    """`case` holds the values of the discrete variables."""

    def __init__(self, draft, case):
        self.draft, self.case = draft, case
        free = [node for node in draft.free if not node.levels]
        outer = {name for expression in draft.potentials for name in expression.names}
        self.gaussians = []
        for node in (*draft.free, *draft.observed):
            is_gaussian = node.law(draft.truth).whiten is not None
            self.gaussians += [node] * is_gaussian
            for key, expression in node.parameters.items():
                outer |= expression.bent if is_gaussian and key == "mu" else expression.names
        self.guessed = [node for node in free if node.guess]
        self.linear = [node for node in free if node.is_linear and node.name not in outer]
        inner = {node.name for node in (*self.guessed, *self.linear)}
        self.outer = [node for node in free if node.name not in inner]
        self.start, self._centre = self.point(draft.truth), _coordinates(self.linear, draft.truth)
        self.second_start = self.point({node.name: node.second_start for node in free})

    def point(self, values):
        """The coordinates of one value of each outer variable."""
        standard = dict(values)
        for node in (node for node in self.outer if node.standardise):
            location, scale = node.standardise(values)
            standard[node.name] = (values[node.name] - location) / scale
        return _coordinates(self.outer, standard)

    def log_density(self, points):
        return np.concatenate([self.at(chunk).log_density for chunk in _chunks(points)])

    def moments(self, points):
        parts = [self.at(chunk) for chunk in _chunks(points)]
        names = ("log_density", "mean", "variance")
        return [np.concatenate([getattr(part, name) for part in parts], -1) for name in names]

    def at(self, points):
        count = len(points)
        values, log_jacobian = _values(self.outer, points.T[..., None])
        for node in (node for node in self.outer if node.standardise):
            location, scale = node.standardise(values)
            values[node.name] = location + scale * values[node.name]
            log_jacobian += np.log(np.broadcast_to(scale, values[node.name].shape)).sum(0)
        values |= {name: np.full((count, 1), level) for name, level in self.case.items()}
        guesses = {node.name: node.guess(values) for node in self.guessed}
        mode, root = self._least_squares(values, count)
        log_peak = -np.log(np.abs(np.diagonal(root, 0, 1, 2)) * np.sqrt(2 * np.pi)).sum(1)

        means = values | _values(self.linear, mode.T[..., None])[0]
        means |= {name: _filled(guess.mean(), count) for name, guess in guesses.items()}
        columns = _values(self.linear, root.transpose(1, 0, 2))[0]
        variances = {name: (x**2).sum(-1, keepdims=True) for name, x in columns.items()}
        variances |= {name: _filled(guess.var(), count) for name, guess in guesses.items()}
        log_density = self.draft.log_joint(means) + np.ravel(log_jacobian) - log_peak
        for name, guess in guesses.items():
            log_density -= guess.logpdf(means[name]).sum(0)[:, 0]
            # Under so sharp a conditional, the difference is all rounding.
            wide = variances[name] > 1e-11 * means[name] ** 2
            log_density[~wide.reshape(-1, count).all(0)] = np.nan

        def draw(rng, which):
            noise = rng.standard_normal((len(which), mode.shape[1]))
            drawn = {name: x[..., which, :] for name, x in values.items()}
            shifted = mode[which] + (root[which] @ noise[..., None])[..., 0]
            drawn |= _values(self.linear, shifted.T[..., None])[0]
            own = log_peak[which] - (noise**2).sum(1) / 2
            own -= np.broadcast_to(np.ravel(log_jacobian), count)[which]
            for node in self.guessed:
                guess = node.guess(drawn)
                drawn[node.name] = guess.rvs((*node.value.shape[:-2], len(which), 1), rng)
                own += guess.logpdf(drawn[node.name]).sum(0)[:, 0]
            return drawn, own

        names = [node.name for node in self.draft.free]
        return Conditional(
            np.where(np.isfinite(log_density), log_density, -np.inf),
            np.concatenate([means[name].reshape(-1, count) for name in names]),
            np.concatenate([variances.get(n, 0 * means[n]).reshape(-1, count) for n in names]),
            draw,
        )

    def _least_squares(self, values, count):
        """The linear variables' mean, and a triangular root of their covariance."""
        size = len(self._centre)
        if not size:
            return np.empty((count, 0)), np.empty((count, 0, 0))
        # An imaginary step reads off an affine map's coefficients with no cancellation.
        probes = (self._centre[:, None] + 1j * np.eye(size))[:, None]
        values = values | _values(self.linear, probes)[0]
        names, rows = {node.name for node in self.linear}, []
        for node in self.gaussians:
            if node.name in names or any(x.names & names for x in node.parameters.values()):
                white = node.law(values).whiten(values.get(node.name, node.value))
                white = white if node.missing is None else white[~node.missing]
                rows.append(np.broadcast_to(white, (*white.shape[:-2], count, size)))
        rows = np.concatenate([x.reshape(-1, count, size) for x in rows]).swapaxes(0, 1)
        upper = np.linalg.qr(np.concatenate([rows.imag, rows.real[..., :1]], -1), mode="r")[
            :, :size
        ]
        usable = np.isfinite(upper).all((1, 2)) & np.diagonal(upper, 0, 1, 2).all(1)
        root = np.full((count, size, size), np.nan)
        root[usable] = np.linalg.inv(upper[usable, :, :size])
        return self._centre - (root @ upper[..., size:])[..., 0], root


def _chunks(points):
    return np.array_split(points, 1 + len(points) // _CHUNK)


def _filled(values, count):
    return np.broadcast_to(values, (*values.shape[:-2], count, 1))


def _coordinates(nodes, values):
    return np.concatenate([[], *(n.support.inverse(values[n.name]).ravel() for n in nodes)])


def _values(nodes, coordinates):
    values, log_jacobian, start = {}, 0.0, 0
    for node in nodes:
        stop = start + node.size
        values[node.name], own = node.support.forward(coordinates[start:stop])
        log_jacobian, start = log_jacobian + own, stop
    return values, log_jacobian
