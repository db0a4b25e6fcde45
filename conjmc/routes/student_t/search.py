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
from conjmc.routes.student_t.mixture import ScaleMixture, rough_sds
from conjmc.routes.student_t.sweep import StudentTState, StudentTSweep, given_squares, typical_sds

type Point = tuple[Array, ...]  # one run's scales, noise and sds

_SUBSETS = 3
_WIDENINGS = 10, 1000  # of the usual noise, for two measures of leverage
_LOOSENING, _IGNORED = 30, 1e4  # times the usual noise, and times the data's sd
_LEVERAGE_DRAWS, _NOISE_TRIES = 8, 24
_REACH, _STRIDE = 3.0, 20.0
_BATCH_OBSERVATIONS = 15_000
_MONITORED_ROWS = 10_000


@dataclass(frozen=True)
class Prepared:
    """A rough fit. The modes of the scales and of the noise given it set the sizes of steps."""

    part: ScaleMixture
    scales: Mode
    noise: Mode
    sds: Array
    jumps: Sequence[Jump]

    def state(self, points: Sequence[Point], stride: float = 1) -> StudentTState:
        scales, noise, sds = (np.stack(x) for x in zip(*points, strict=True))
        walks = Walk(self.scales.root, stride=stride), Walk(self.noise.root, stride=stride)
        return StudentTState(scales, noise, sds, *walks)


def monitored_rows(count: int, rng: np.random.Generator) -> Array:
    return np.sort(rng.permutation(count)[:_MONITORED_ROWS])


class StudentTExplorer:
    bias = 0.0

    def __init__(
        self, prepared: Prepared, given: Sequence[Mapping[str, Array]], rng: np.random.Generator
    ) -> None:
        self._prepared, self._part, self._rng = prepared, prepared.part, rng
        self._marginal = prepared.part.given.cases[0].marginal
        self._rows = monitored_rows(len(prepared.sds), rng)
        names = prepared.part.graph.variables.keys()
        self._given = [{name: x[name][None] for name in x.keys() & names} for x in given]

    def starts(self, chain: int, first: bool) -> list[Point]:
        prepared, rng, rows = self._prepared, self._rng, len(self._prepared.sds)
        usual = np.median(prepared.sds)
        with np.errstate(all="ignore"):
            # A small subset is often free of outliers. One without the rows of high leverage is
            # free of those that draw a fit to themselves, however many coefficients there are.
            sizes = np.exp(rng.uniform(np.log(min(8, rows)), np.log(rows / 2 + 8), _SUBSETS))
            trusted = [rng.random(rows) < size / rows for size in sizes]
            trusted += [self._of_low_leverage(usual * times) for times in _WIDENINGS]
            ignored = _IGNORED * rough_sds(self._part.values)
            sds = [np.where(mask, usual * 10 ** rng.uniform(-1, 0), ignored) for mask in trusted]
            sds.append(np.maximum(prepared.sds, _LOOSENING * usual))
            points: list[Point] = [
                (scales, self._noise_given(scales, sd), sd)
                for scales, sd in zip(self._scales(len(sds)), sds, strict=True)
            ]
            if first and self._given[chain]:
                points.append(self._at(self._given[chain]))
        return points

    def run(self, states: Sequence[Point], gaps: Sequence[int]) -> tuple[list[Point], Array, Array]:
        ends, masses = list[Point](), np.empty((len(states), len(gaps)))
        width = len(states[0][0]) + len(states[0][1]) + len(self._rows)
        quantities = np.empty((*masses.shape, width), np.float32)
        for batch in spans(len(states), max(_BATCH_OBSERVATIONS // len(self._prepared.sds), 1)):
            state = self._prepared.state(states[batch], _STRIDE)
            for record, gap in enumerate(gaps):
                for jumps in [()] * (gap - 1) + [self._prepared.jumps]:
                    state, _ = StudentTSweep(self._part, jumps).step(state, self._rng)
                masses[batch, record], quantities[batch, record] = self._record(state)
            ends += zip(state.scales, state.noise, state.sds, strict=True)
        return ends, masses, quantities

    def _record(self, state: StudentTState) -> tuple[Array, Array]:
        """The log mass is the joint density over the coefficients' density given the weights."""
        draws, log_marginal = self._marginal.draw(np.hstack([state.scales, state.sds]), self._rng)
        residuals = self._part.residuals(draws)
        normal = -np.sum(np.log(state.sds) + (residuals / state.sds) ** 2 / 2, axis=1)
        heavy = given_squares(self._part, residuals**2, state.noise)
        scaled = residuals[:, self._rows] / np.median(self._prepared.sds)  # of no units
        found = np.hstack([state.scales, state.noise, scaled])
        return log_marginal - normal + heavy, found

    def _fits(self, scales: Array, sds: Array, count: int) -> dict[str, Array]:
        return self._marginal.draw(np.tile(np.append(scales, sds), (count, 1)), self._rng)[0]

    def _of_low_leverage(self, sd: float) -> Array:
        """Judged by how far the fits vary under this noise, which may leave only the prior."""
        rng, prepared = self._rng, self._prepared
        sds = np.full(len(prepared.sds), sd)
        fits = self._part.residuals(self._fits(prepared.scales.centre, sds, _LEVERAGE_DRAWS))
        leverage = np.var(fits - np.median(fits, axis=1, keepdims=True), axis=0)
        return np.asarray(leverage <= np.quantile(leverage, rng.uniform(0.5, 0.8)))

    def _scales(self, count: int) -> Array:
        """From the prior, but within reach of the rough fit. The last is at that."""
        centre = self._prepared.scales.centre
        points = self._marginal.coordinates.scatter(self._rng, count)[:, : len(centre)]
        points[-1], reach = centre, _REACH * _units(self._prepared.scales)
        return np.asarray(points.clip(centre - reach, centre + reach))

    def _noise_given(self, scales: Array, sds: Array) -> Array:
        """About as small as this fit allows, or else the outliers would soon draw it away."""
        mode, rng = self._prepared.noise, self._rng
        steps = rng.standard_normal((_NOISE_TRIES, len(mode.centre))) * _units(mode)
        points = mode.centre + steps * np.linspace(0, 2 * _REACH, _NOISE_TRIES)[:, None]
        squares = self._part.residuals(self._fits(scales, sds, 1)) ** 2
        logps = np.nan_to_num(given_squares(self._part, squares, points), nan=-np.inf)
        return np.asarray(points[logps.argmax()])

    def _at(self, given: Mapping[str, Array]) -> Point:
        """The user's values, and the rough fit's for the rest."""
        part, prepared = self._part, self._prepared
        points = []
        for marginal, mode in ((self._marginal, prepared.scales), (part.noise, prepared.noise)):
            points.append(mode.centre.copy())
            for axis in (x for x in marginal.coordinates.axes if x.variable.name in given):
                [point] = marginal.coordinates.scatter(self._rng, 1, given)
                points[-1][axis.span] = point[axis.span]
        scales, noise = points
        residuals = part.residuals({**self._fits(scales, prepared.sds, 1), **given})
        return scales, noise, typical_sds(part, residuals**2, noise[None])[0]


def _units(mode: Mode) -> Array:
    """A telling change in each coordinate, most of which are logs."""
    return np.asarray(np.maximum(np.linalg.norm(mode.root, axis=1), 0.5))
