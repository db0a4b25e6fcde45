"""Runs the chains of a linear model with Student-t noise."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from conjmc import limits
from conjmc.eliminate import guard
from conjmc.eliminate.marginal import Marginal
from conjmc.errors import numerical_refusal, quoted
from conjmc.mcmc.convergence import Quantity, autocorrelation_time
from conjmc.mcmc.driver import Chains
from conjmc.mcmc.naming import Names
from conjmc.mcmc.progress import progress
from conjmc.mcmc.search.modes import LogDensity, Mode, choose_starts, find_modes
from conjmc.mcmc.stream import Chunk, Request, Stream
from conjmc.mcmc.trials import SWEEPS, most_disputed, search
from conjmc.numerics.arrays import Array, Shape
from conjmc.routes.student_t.jumps import find_jumps
from conjmc.routes.student_t.mixture import ScaleMixture, rough_sds
from conjmc.routes.student_t.search import Prepared as Prepared
from conjmc.routes.student_t.search import StudentTExplorer, monitored_rows
from conjmc.routes.student_t.sweep import (
    RESIDUALS,
    StudentTState,
    StudentTSweep,
    given_squares,
    typical_sds,
)

_BRANCH_OBSERVATIONS = 8000  # beyond these, arithmetic outweighs overhead
_MONITORED = 32  # elements of each variable that are monitored, chosen in the warm-up
_MIN_HELD, _MIN_SWEEPS = 4, 10
_FAR_RATE = 1e-4  # of a chain's jumps to another mode in a sweep, below which they are not tried
_MIN_TRIED = 200
_PATH = " "  # beside the variables' names


def prepare(part: ScaleMixture) -> Prepared:
    """Make a rough fit, and guard the sweep there."""
    marginal, rng = part.given.cases[0].marginal, np.random.default_rng(0)
    sds = rough_sds(part.values)
    for _ in range(2):
        scales = _mode(part, marginal, part.scales, functools.partial(_given_sds, marginal, sds))
        point = np.append(scales.centre, sds)
        marginal.recentre(point)
        draws, _ = marginal.draw(point[None], rng)
        squares = part.residuals(draws) ** 2
        log_density = functools.partial(given_squares, part, squares)
        noise = _mode(part, part.noise, part.noise.dimension, log_density)
        [sds] = typical_sds(part, squares, noise.centre[None])
    guard.check_marginal(marginal, np.append(scales.centre, sds)[None])

    points = noise.centre + np.array([[0], [1]]) * noise.root.sum(1)
    priors = part.noise.at(points)
    fitted = {v.name: draws[v.name][0] for v in part.given.graph.free if v.node}
    guard.check_density(
        part.graph,
        [fitted | {name: x[i] for name, x in priors.values.items()} for i in range(2)],
        given_squares(part, squares, points) - priors.log_jacobian,
        f"The density of {quoted(priors.values)}",
    )
    first_noise = {name: x[:1] for name, x in priors.values.items()}
    jumps = find_jumps(part, {name: x[None] for name, x in fitted.items()}, first_noise)
    return Prepared(part, scales, noise, sds, jumps)


def _given_sds(marginal: Marginal, sds: Array, points: Array) -> Array:
    return marginal.log_density(np.hstack([points, np.tile(sds, (len(points), 1))]))


def _mode(part: ScaleMixture, marginal: Marginal, dimension: int, log_density: LogDensity) -> Mode:
    if not dimension:
        return Mode(np.empty(0), np.empty((0, 0)), 0.0)
    points = marginal.coordinates.scatter(np.random.default_rng(0), 16 * dimension)[:, :dimension]
    if not (modes := find_modes(log_density, choose_starts(points, log_density(points), 2))):
        raise numerical_refusal(part.given.integrated, "No start was found for {}")
    return modes[0]


def start(prepared: Prepared, request: Request, rng: np.random.Generator) -> Stream:
    tune, jumps, rows = request.tune, prepared.jumps, len(prepared.sds)
    stages = max(tune // 2 - SWEEPS, 0), max(tune - tune // 2, _MIN_SWEEPS)
    chunk_steps = min(max(limits.CHUNK_MATRIX // (request.chains * rows), 1), limits.CHUNK_SWEEPS)
    with progress("Warming up", sum(stages), request.shown) as advance:
        explorer = StudentTExplorer(prepared, request.starts, rng)
        state = prepared.state(search(explorer, request.chains))
        chains = Chains(StudentTSweep(prepared.part, jumps), [state], rng, chunk_steps, advance)
        monitor, far = _Monitor(prepared, rng), dict.fromkeys((jump.name for jump in jumps), 0.0)
        for steps in filter(None, stages):
            held = min(max(request.step, _MIN_HELD), steps)  # sweeps whose draws fit in memory
            early = chains.warm_up(steps - held, _path)
            late = Chunk.joined(chains.warm_up(held, monitor.record), axis=1)
            chains.groups = [_refitted(chains.groups[0], [*early, late])]
            for jump in jumps:
                far[jump.name] += sum(chunk.stats[jump.name].sum() for chunk in (*early, late))
            if (tried := steps * request.chains) >= _MIN_TRIED:
                jumps = [jump for jump in jumps if far[jump.name] > _FAR_RATE * tried]
                chains.kernel = StudentTSweep(prepared.part, jumps)
            time = monitor.choose(late)
    monitor.drop_other_rows()
    chains.branch(min(request.draws, request.step), tune, time, _BRANCH_OBSERVATIONS // rows)
    chunks = chains.chunks(request.draws, monitor.record, request.step)
    review = functools.partial(monitor.review, request.names)
    return Stream(map(monitor.finish, chunks), review, tune)


def _path(state: StudentTState) -> dict[str, Array]:
    return {_PATH: np.hstack([state.scales, state.noise])}


def _refitted(state: StudentTState, chunks: Sequence[Chunk]) -> StudentTState:
    """With proposals that are fitted to these draws."""
    path = np.concatenate([chunk.draws[_PATH] for chunk in chunks], axis=1).swapaxes(0, 1)
    scales, noise = np.split(path, [state.scales.shape[1]], axis=2)
    return dataclasses.replace(
        state, scale_walk=state.scale_walk.fitted(scales), noise_walk=state.noise_walk.fitted(noise)
    )


class _Monitor:
    """The scales, the noise, and the elements and residuals on which the chains differ most."""

    def __init__(self, prepared: Prepared, rng: np.random.Generator) -> None:
        self._part = prepared.part
        self._walked = len(prepared.scales.centre) + len(prepared.noise.centre)
        # An effect can trade places with an intercept, whose variance then hides its modes.
        names = [*sorted(self._part.given.integrated), RESIDUALS]
        self._chosen = dict.fromkeys(names, np.arange(_MONITORED))
        self._rows = monitored_rows(len(prepared.sds), rng)
        self._shapes: dict[str, Shape] = {}

    def record(self, state: StudentTState) -> dict[str, Array]:
        return state.draws | _path(state) | {RESIDUALS: state.draws[RESIDUALS][:, self._rows]}

    def choose(self, chunk: Chunk) -> float:
        """Choose the elements by these draws of the warm-up. Returns their autocorrelation time."""
        self._shapes = {name: x.shape[2:] for name, x in chunk.draws.items()}
        for name in self._chosen:
            self._chosen[name] = most_disputed(_elements(chunk.draws[name]), _MONITORED)
        series = np.moveaxis(self._series(chunk), -1, 0)
        return autocorrelation_time(series[self._checked(series)])

    def drop_other_rows(self) -> None:
        self._rows = self._rows[self._chosen[RESIDUALS]]
        self._chosen[RESIDUALS] = np.arange(len(self._rows))

    def finish(self, chunk: Chunk) -> Chunk:
        drawn = {name: x for name, x in chunk.draws.items() if name not in (_PATH, RESIDUALS)}
        if not all(np.isfinite(values).all() for values in drawn.values()):
            reason = "The Gibbs sampler for {} left the range of floating point"
            raise numerical_refusal(drawn, reason)
        series = self._series(chunk)
        return Chunk(drawn, {"sweeps": np.ones(series.shape[:2], int)}, series)

    def review(self, names: Names, series: Array) -> tuple[Array, list[Quantity]]:
        part, checked = self._part, self._checked(series)
        quantities = names.coordinates(part.given.cases[0].marginal.coordinates)
        quantities += names.coordinates(part.noise.coordinates)
        for name, positions in self._chosen.items():
            quantities += [
                Quantity(f"the residual of observation {self._rows[position]}")
                if name == RESIDUALS
                else names.at(name, self._shapes[name], position)
                for position in positions.tolist()
            ]
        return series[checked], [quantities[index] for index in checked]

    def _checked(self, series: Array) -> Array:
        """Which series count: the two walks', and the suspects that the chains dispute most."""
        worst = most_disputed(np.moveaxis(series[self._walked :], 0, -1), len(self._chosen))
        return np.append(np.arange(self._walked), self._walked + worst)

    def _series(self, chunk: Chunk) -> Array:
        pairs = ((_elements(chunk.draws[name]), at) for name, at in self._chosen.items())
        chosen = (x[..., at[at < x.shape[-1]]] for x, at in pairs)
        return np.concatenate([chunk.draws[_PATH], *chosen], axis=-1)


def _elements(values: Array) -> Array:
    return values.reshape(*values.shape[:2], -1)
