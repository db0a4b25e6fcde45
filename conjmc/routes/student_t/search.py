"""A Student-t model's starts and trial runs, for the search in `trials`.

Its modes differ in which rows count as outliers, so each start trusts a different set of rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.mcmc.kernels.tries import Walk
from conjmc.mcmc.search.modes import Mode
from conjmc.numerics.arrays import Array, spans
from conjmc.routes.student_t.jumps import Jump
from conjmc.routes.student_t.mixture import ScaleMixture, rough_spreads
from conjmc.routes.student_t.sweep import (
    StudentTState,
    StudentTSweep,
    given_squares,
    typical_spreads,
)

type Point = tuple[Array, ...]  # one run's scales, noise and spreads

_SUBSETS = 3
_WIDENINGS = 10, 1000  # of the usual noise, for two measures of leverage
_LOOSENING, _IGNORED = 30, 1e4  # times the usual noise, and times the data's spread
_LEVERAGE_DRAWS, _NOISE_TRIES = 8, 24
_REACH, _STRIDE = 3.0, 20.0
_BATCH_OBSERVATIONS = 15_000
_WATCHED_ROWS = 10_000


@dataclass(frozen=True)
class Prepared:
    """The modes of the scales and of the noise given a rough fit, which set the sizes of steps."""

    part: ScaleMixture
    scales: Mode
    noise: Mode
    spreads: Array
    jumps: Sequence[Jump]

    def state(self, points: Sequence[Point], stride: float = 1) -> StudentTState:
        scales, noise, spreads = (np.stack(x) for x in zip(*points, strict=True))
        walks = Walk(self.scales.root, stride=stride), Walk(self.noise.root, stride=stride)
        return StudentTState(scales, noise, spreads, *walks)


def watched_rows(count: int, rng: np.random.Generator) -> Array:
    return np.sort(rng.permutation(count)[:_WATCHED_ROWS])


class StudentTExplorer:
    bias = 0.0

    def __init__(
        self, prepared: Prepared, given: Sequence[Mapping[str, Array]], rng: np.random.Generator
    ) -> None:
        self._prepared, self._part, self._rng = prepared, prepared.part, rng
        self._marginal = prepared.part.given.cases[0].marginal
        self._rows = watched_rows(len(prepared.spreads), rng)
        names = prepared.part.graph.variables.keys()
        self._given = [{name: own[name][None] for name in own.keys() & names} for own in given]

    def starts(self, chain: int, first: bool) -> list[Point]:
        prepared, rng, rows = self._prepared, self._rng, len(self._prepared.spreads)
        usual = np.median(prepared.spreads)
        with np.errstate(all="ignore"):
            # A small subset is often free of outliers. One without the rows of high leverage is
            # free of those that draw a fit to themselves, however many coefficients there are.
            sizes = np.exp(rng.uniform(np.log(min(8, rows)), np.log(rows / 2 + 8), _SUBSETS))
            trusted = [rng.random(rows) < size / rows for size in sizes]
            trusted += [self._of_low_leverage(usual * times) for times in _WIDENINGS]
            ignored = _IGNORED * rough_spreads(self._part.values)
            spreads = [np.where(own, usual * 10 ** rng.uniform(-1, 0), ignored) for own in trusted]
            spreads.append(np.maximum(prepared.spreads, _LOOSENING * usual))
            points: list[Point] = [
                (scales, self._noise_given(scales, own), own)
                for scales, own in zip(self._scales(len(spreads)), spreads, strict=True)
            ]
            if first and self._given[chain]:
                points.append(self._at(self._given[chain]))
        return points

    def run(self, states: Sequence[Point], gaps: Sequence[int]) -> tuple[list[Point], Array, Array]:
        ends, masses = list[Point](), np.empty((len(states), len(gaps)))
        watched = len(states[0][0]) + len(states[0][1]) + len(self._rows)
        quantities = np.empty((*masses.shape, watched), np.float32)
        for own in spans(len(states), max(_BATCH_OBSERVATIONS // len(self._prepared.spreads), 1)):
            state = self._prepared.state(states[own], _STRIDE)
            for record, gap in enumerate(gaps):
                for jumps in [()] * (gap - 1) + [self._prepared.jumps]:
                    state, _ = StudentTSweep(self._part, jumps).step(state, self._rng)
                masses[own, record], quantities[own, record] = self._record(state)
            ends += zip(state.scales, state.noise, state.spreads, strict=True)
        return ends, masses, quantities

    def _record(self, state: StudentTState) -> tuple[Array, Array]:
        """The log mass is the joint density over the coefficients' density given the weights."""
        draws, log_marginal = self._marginal.draw(
            np.hstack([state.scales, state.spreads]), self._rng
        )
        residuals = self._part.residuals(draws)
        normal = -np.sum(np.log(state.spreads) + (residuals / state.spreads) ** 2 / 2, axis=1)
        heavy = given_squares(self._part, residuals**2, state.noise)
        watched = residuals[:, self._rows] / np.median(self._prepared.spreads)  # of no units
        found = np.hstack([state.scales, state.noise, watched])
        return log_marginal - normal + heavy, found

    def _fits(self, scales: Array, spreads: Array, count: int) -> dict[str, Array]:
        return self._marginal.draw(np.tile(np.append(scales, spreads), (count, 1)), self._rng)[0]

    def _of_low_leverage(self, spread: float) -> Array:
        """Judged by how far the fits vary under this noise, which may leave only the prior."""
        rng, prepared = self._rng, self._prepared
        spreads = np.full(len(prepared.spreads), spread)
        fits = self._part.residuals(self._fits(prepared.scales.centre, spreads, _LEVERAGE_DRAWS))
        leverage = np.var(fits - np.median(fits, axis=1, keepdims=True), axis=0)
        return np.asarray(leverage <= np.quantile(leverage, rng.uniform(0.5, 0.8)))

    def _scales(self, count: int) -> Array:
        """From the prior, but within reach of the rough fit. The last is at that."""
        centre = self._prepared.scales.centre
        points = self._marginal.coordinates.scatter(self._rng, count)[:, : len(centre)]
        points[-1], reach = centre, _REACH * _units(self._prepared.scales)
        return np.asarray(points.clip(centre - reach, centre + reach))

    def _noise_given(self, scales: Array, spreads: Array) -> Array:
        """About as small as this fit allows, or else the outliers would soon draw it away."""
        mode, rng = self._prepared.noise, self._rng
        steps = rng.standard_normal((_NOISE_TRIES, len(mode.centre))) * _units(mode)
        points = mode.centre + steps * np.linspace(0, 2 * _REACH, _NOISE_TRIES)[:, None]
        squares = self._part.residuals(self._fits(scales, spreads, 1)) ** 2
        logps = np.nan_to_num(given_squares(self._part, squares, points), nan=-np.inf)
        return np.asarray(points[logps.argmax()])

    def _at(self, given: Mapping[str, Array]) -> Point:
        """The user's values, and the rough fit's for the rest."""
        part, prepared = self._part, self._prepared
        points = []
        for marginal, mode in ((self._marginal, prepared.scales), (part.noise, prepared.noise)):
            points.append(mode.centre.copy())
            for axis in (x for x in marginal.coordinates.axes if x.variable.name in given):
                points[-1][axis.span] = marginal.coordinates.scatter(self._rng, 1, given)[
                    0, axis.span
                ]
        scales, noise = points
        residuals = part.residuals({**self._fits(scales, prepared.spreads, 1), **given})
        return scales, noise, typical_spreads(part, residuals**2, noise[None])[0]


def _units(mode: Mode) -> Array:
    """A telling change in each coordinate, most of which are logs."""
    return np.asarray(np.maximum(np.linalg.norm(mode.root, axis=1), 0.5))
