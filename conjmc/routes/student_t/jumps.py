"""Moves a group's effect from one cluster of its rows to another, under Student-t noise.

Given the weights, the other cluster is all outliers, so Gibbs sampling never gets there. Each group
can have two such modes, which is more combinations than any search could try.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from conjmc.eliminate import guard
from conjmc.graph.evaluate.program import Program
from conjmc.numerics.arrays import Array
from conjmc.routes.student_t.mixture import ScaleMixture

_REFITS = 2
_FAR = 9  # standard deviations of the effect, given the weights
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Jump:
    """The move for a variable with independent Normal elements, at most one in each row.

    `rows` lists the rows of each of `elements` in turn, `sizes` of them.
    """

    part: ScaleMixture
    name: str
    elements: Array
    rows: Array
    sizes: Array
    _find_prior: Program

    def __call__(
        self,
        draws: Mapping[str, Array],
        residuals: Array,
        nu: Array,
        sigma: Array,
        rng: np.random.Generator,
    ) -> tuple[Array, Array, Array]:
        """A Metropolis step for each element. The new values and residuals, and the far jumps.

        An element moves by the gap between the centres of the clusters of two random rows. No move
        changes that gap, so the proposal is symmetric.
        """
        slopes = self._slopes(draws, residuals)
        first, second = self._centres(residuals, slopes, nu * sigma**2, rng)
        steps = np.nan_to_num(first - second, posinf=0, neginf=0)
        gains = np.nan_to_num(self._gains(draws, residuals, nu, sigma, slopes, steps), nan=-np.inf)
        weights = ((nu + 1) / (nu * sigma**2 + residuals**2))[:, self.rows]
        is_far = steps**2 * self._sums(slopes**2 * weights) > _FAR**2
        far = np.sum(np.exp(np.minimum(gains, 0)), axis=1, where=is_far)

        steps *= gains > -rng.standard_exponential(gains.shape)
        values, expected = self._moved(draws, steps), residuals.copy()
        expected[:, self.rows] -= slopes * np.repeat(steps, self.sizes, axis=1)
        # Which element a row has was seen at one value of the scales, and could differ at another.
        found = self.part.residuals({**draws, self.name: values})
        stays = ~np.all(np.abs(found - expected) <= 1e-3 * sigma, axis=1)
        values[stays], found[stays] = draws[self.name][stays], residuals[stays]
        return values, found, far

    def agrees_with_pymc(self, draws: Mapping[str, Array], noise: Mapping[str, Array]) -> bool:
        """Whether a move from this one draw changes PyMC's log density by as much as it gains."""
        residuals, (nu, sigma) = self.part.residuals(draws), self.part.noise_parameters(noise, 1)
        slopes = self._slopes(draws, residuals)
        steps = np.cos(np.arange(len(self.sizes)))[None] * np.median(sigma) / np.abs(slopes).max()
        gain = self._gains(draws, residuals, nu, sigma, slopes, steps).sum()
        before = {name: x[0, ...] for name, x in {**draws, **noise}.items()}
        after = before | {self.name: self._moved(draws, steps)[0, ...]}
        (old, _), (new, size) = (guard.log_joint(self.part.graph, x) for x in (before, after))
        return guard.agrees(new - old - gain, size)

    def _centres(
        self, residuals: Array, slopes: Array, width: Array, rng: np.random.Generator
    ) -> Array:
        """Twice for each element, the step that fits a random row and then the rows near it."""
        now, width = residuals[:, self.rows], self._of_rows(width)
        picks = (rng.random((2, len(now), len(self.sizes))) * self.sizes).astype(int)
        steps = (now / slopes)[np.arange(len(now))[:, None], self.sizes.cumsum() - picks - 1]
        for _ in range(_REFITS):
            weights = slopes / (width + (now - slopes * np.repeat(steps, self.sizes, axis=-1)) ** 2)
            steps = self._sums(weights * now) / self._sums(weights * slopes)
        return np.asarray(steps)

    def _gains(
        self,
        draws: Mapping[str, Array],
        residuals: Array,
        nu: Array,
        sigma: Array,
        slopes: Array,
        steps: Array,
    ) -> Array:
        """The change in log density from each element's step."""
        now, values = residuals[:, self.rows], draws[self.name]
        nu, width = self._of_rows(nu), self._of_rows(nu * sigma**2)
        later = now - slopes * np.repeat(steps, self.sizes, axis=1)
        fit = self._sums((nu + 1) / 2 * np.log((width + now**2) / (width + later**2)))
        mean, sd = self._find_prior(self.part.inputs(draws), len(values))
        gap, precision = (
            np.broadcast_to(x, values.shape).reshape(len(values), -1)[:, self.elements]
            for x in (values - mean, sd**-2.0)
        )
        return np.asarray(fit - precision * steps * (gap + steps / 2))

    def _slopes(self, draws: Mapping[str, Array], residuals: Array) -> Array:
        return _response(self.part, draws, residuals, self.name, np.ones(()))[:, self.rows]

    def _moved(self, draws: Mapping[str, Array], steps: Array) -> Array:
        values = draws[self.name].reshape(len(steps), -1).copy()
        values[:, self.elements] += steps
        return values.reshape(draws[self.name].shape)

    def _of_rows(self, parameter: Array) -> Array:
        return parameter if parameter.shape[1] == 1 else parameter[:, self.rows]

    def _sums(self, by_row: Array) -> Array:
        return np.add.reduceat(by_row, self.sizes.cumsum() - self.sizes, axis=-1)


def find_jumps(
    part: ScaleMixture, draws: Mapping[str, Array], noise: Mapping[str, Array]
) -> list[Jump]:
    """For the variables that can take one, judged at a single draw."""
    graph, jumps, residuals = part.graph, [], part.residuals(draws)
    others = [
        v.parents for v in graph.variables.values() if not (v.observed and v.kind == "StudentT")
    ]
    above = frozenset[str]().union(*others, *(x.parents for x in graph.potentials.values()))
    for name in sorted(part.given.integrated - above):
        variable, shape = graph.variables[name], draws[name].shape[1:]
        if variable.kind != "Normal" or draws[name].size < 2:
            continue
        # The mean is affine in the variable, so a row with one element answers with its number.
        numbers = np.arange(draws[name].size, dtype=float).reshape(shape)
        [slopes], [answers] = (
            _response(part, draws, residuals, name, x) for x in (np.ones(shape), numbers)
        )
        rows = np.flatnonzero(np.abs(slopes) > _ROUNDING * np.abs(slopes).max())
        which = np.rint(answers[rows] / slopes[rows]).clip(0, numbers.size - 1).astype(int)
        elements, sizes = np.unique(which, return_counts=True)
        if sizes.max(initial=0) < 2:
            continue
        trial = {graph.variables[key].symbol: x for key, x in draws.items()}
        outputs = [variable.parameters["mu"], variable.parameters["sigma"]]
        prior = Program(trial, outputs, graph.data, graph.observations)
        jump = Jump(part, name, elements, rows[np.argsort(which, kind="stable")], sizes, prior)
        if jump.agrees_with_pymc(draws, noise):
            jumps.append(jump)
    return jumps


def _response(
    part: ScaleMixture, draws: Mapping[str, Array], residuals: Array, name: str, step: Array
) -> Array:
    """How far each row's mean moves with this step in a variable."""
    return np.asarray(residuals - part.residuals({**draws, name: draws[name] + step}))
