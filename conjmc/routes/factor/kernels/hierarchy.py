"""Priors on the precisions that have unknown parameters of their own."""

import functools
from dataclasses import dataclass

import numpy as np

from conjmc.mcmc.kernels.slice import slice_step
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.precisions import PrecisionPrior

_WIDTH = 6.0  # of a slice, in a parameter's log
_MAX_STEPS = 3  # parameters that move in a sweep
_GRID, _NUDGE = np.linspace(-20, 20, 201), 0.5
_FLOOR = -1e12  # of a log density, so that one term outside its support does not hide the others


@dataclass(frozen=True, kw_only=True)
class HierarchicalPrior(PrecisionPrior):
    """The `parents` are the places in tau that the densities of others depend on.

    Each term of `log_density` is then conditional on them, and the terms sum to the joint density.
    """

    parents: Array

    @property
    def coupled(self) -> Array:
        return np.union1d(self.held, self.parents)

    def update(self, tau: Array, n_terms: Array, squares: Array, rng: np.random.Generator) -> Array:
        """A parent moves once with its children fixed and once with them in tow, since either
        alone can be slow (Yu and Meng, JCGS 20, 2011)."""
        tau, places = tau.copy(), np.append(0, self._leaves)
        if len(self._leaves):
            prior = self.only(self._leaves, tau)
            tau[:, places] = prior.update(tau[:, places], n_terms[places], squares[:, places], rng)
        logs = np.log(tau[:, 1:])
        for index in rng.permutation(len(self._flows))[:_MAX_STEPS]:
            for flow in self._flows[index]:
                logs = self._step(flow, logs, n_terms, squares, rng)
        tau[:, 1:] = np.exp(logs)
        return tau

    def likeliest(self, guess: Array, n_terms: Array, squares: Array) -> Array:
        """Each parent in turn given the guesses, and then the others given the parents."""
        logs, is_told = guess.copy(), n_terms[1:] > 0
        is_told[self.parents - 1] = True
        for parent in np.tile(self.parents - 1, 2):
            tried = np.tile(logs, (len(_GRID), 1))
            tried[:, parent] = guess[parent] + _GRID
            logps = np.fmax(self.log_conditional(tried, n_terms, squares), _FLOOR)
            logs = tried[logps[:, is_told].sum(1).argmax()]
        if len(rest := np.setdiff1d(np.arange(1, len(n_terms)), self.parents)):
            places, prior = np.append(0, rest), self.only(rest, np.exp(np.append(0, logs))[None])
            logs[rest - 1] = prior.likeliest(guess[rest - 1], n_terms[places], squares[:, places])
        return logs

    def _step(
        self, flow: "_Flow", logs: Array, n_terms: Array, squares: Array, rng: np.random.Generator
    ) -> Array:
        def log_density(steps: Array) -> Array:
            terms = self.log_conditional(flow(logs, steps), n_terms, squares)
            return np.asarray(terms.sum(-1) + flow.log_jacobian * steps)

        return flow(logs, slice_step(log_density, _WIDTH, (len(logs),), rng)[0])

    @functools.cached_property
    def _leaves(self) -> Array:
        return np.setdiff1d(np.arange(1, len(self.shape) + 1), self.coupled)

    @functools.cached_property
    def _flows(self) -> list[list["_Flow"]]:
        """The children follow a parent as their prior mean and spread do. Any such rule is exact,
        so a rough one from a grid will do."""
        flows, origin = [], np.zeros(len(self.shape))
        mean, log_sd = self._leaf_moments(origin)
        for parent in np.setdiff1d(self.parents, self.held) - 1:
            alone = (np.arange(len(origin)) == parent) * 1.0
            flows.append([_Flow(parent, alone, np.empty(0, dtype=int), 0)])
            moved = self._leaf_moments(_NUDGE * alone)
            shifts, stretches = np.nan_to_num(np.subtract(moved, [mean, log_sd]) / _NUDGE)
            if np.any(is_child := np.abs(shifts) + np.abs(stretches) > 1e-3):
                children, along = self._leaves[is_child] - 1, alone.copy()
                along[children] = shifts[is_child]
                flows[-1].append(_Flow(parent, along, children, stretches[is_child].mean()))
        return flows

    def _leaf_moments(self, logs: Array) -> tuple[Array, Array]:
        """The prior mean and log sd of each leaf's log, given these `logs` of the parents."""
        tried = np.tile(logs, (len(_GRID), 1))
        tried[:, self._leaves - 1] = _GRID[:, None]
        with np.errstate(all="ignore"):
            logps = np.fmax(self.log_prior(tried)[:, self._leaves - 1], -np.inf)
            mass = np.exp(logps - logps.max(0))
            mean = _GRID @ mass / mass.sum(0)
            variance = np.sum(mass * (_GRID[:, None] - mean) ** 2, axis=0) / mass.sum(0)
        return mean, np.log(variance + (_GRID[1] - _GRID[0]) ** 2 / 12) / 2


@dataclass(frozen=True)
class _Flow:
    """A group of moves of the log precisions. A step of t adds t times `along`, and multiplies
    what else the `children` differ by from each other by exp(`stretch` t)."""

    parent: int
    along: Array
    children: Array
    stretch: float

    @property
    def log_jacobian(self) -> float:
        """For a step of 1."""
        return self.stretch * (len(self.children) - 1)

    def __call__(self, logs: Array, steps: Array) -> Array:
        moved = logs + steps[..., None] * self.along
        if self.stretch:
            rest = logs[:, self.children] - logs[:, [self.parent]] * self.along[self.children]
            rest -= rest.mean(1, keepdims=True)
            moved[..., self.children] += np.expm1(self.stretch * steps)[..., None] * rest
        return np.asarray(moved)
