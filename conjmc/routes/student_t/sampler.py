"""Runs the chains of a linear model with Student-t noise."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from conjmc.eliminate import guard
from conjmc.eliminate.marginal import Marginal
from conjmc.errors import Refused, quoted
from conjmc.mcmc.branches import Branches, autocorrelation_time
from conjmc.mcmc.monitor import Quantity, progress
from conjmc.mcmc.naming import Names
from conjmc.mcmc.search.modes import LogDensity, Mode, choose_starts, find_modes
from conjmc.mcmc.stream import Chunk, Request, Stream, lengths
from conjmc.mcmc.trials import SWEEPS, most_disputed, search
from conjmc.numerics.arrays import Array, Shape
from conjmc.routes.student_t.jumps import find_jumps
from conjmc.routes.student_t.mixture import ScaleMixture, rough_spreads
from conjmc.routes.student_t.search import Prepared as Prepared
from conjmc.routes.student_t.search import StudentTExplorer, watched_rows
from conjmc.routes.student_t.sweep import StudentTState, given_squares, sweep, typical_spreads

_BRANCH_OBSERVATIONS = 8000  # beyond these, arithmetic outweighs overhead
_PIECE_OBSERVATIONS, _PIECE_SWEEPS = 500_000, 125  # the most that an interrupt loses
_SUSPECTS = 32  # elements of each variable that are watched, chosen in the warm-up
_LEAST_HELD, _LEAST_SWEEPS = 4, 10
_FAR_RATE = 1e-4  # of a chain's jumps to another mode in a sweep, below which they are not tried
_LEAST_TRIED = 200
_RESIDUALS = ""  # beside the variables' names


def prepare(part: ScaleMixture) -> Prepared:
    """Make a rough fit, and guard the sweep there."""
    marginal, rng = part.given.cases[0].marginal, np.random.default_rng(0)
    spreads = rough_spreads(part.values)
    for _ in range(2):
        scales = _mode(
            part, marginal, part.scales, functools.partial(_given_spreads, marginal, spreads)
        )
        point = np.append(scales.centre, spreads)
        marginal.recentre(point)
        draws, _ = marginal.draw(point[None], rng)
        squares = part.residuals(draws) ** 2
        noise = _mode(
            part, part.noise, part.noise.dimension, functools.partial(given_squares, part, squares)
        )
        [spreads] = typical_spreads(part, squares, noise.centre[None])
    guard.check_marginal(marginal, np.append(scales.centre, spreads)[None])

    points = noise.centre + np.array([[0], [1]]) * noise.root.sum(1)
    priors, fitted = (
        part.noise.at(points),
        {v.name: draws[v.name][0] for v in part.given.graph.free if v.node},
    )
    guard.check_density(
        part.graph,
        [fitted | {name: x[i] for name, x in priors.values.items()} for i in range(2)],
        given_squares(part, squares, points) - priors.log_jacobian,
        f"The density of {quoted(priors.values)}",
    )
    first_noise = {name: x[:1] for name, x in priors.values.items()}
    jumps = find_jumps(part, {name: x[None] for name, x in fitted.items()}, first_noise)
    return Prepared(part, scales, noise, spreads, jumps)


def _given_spreads(marginal: Marginal, spreads: Array, points: Array) -> Array:
    return marginal.log_density(np.hstack([points, np.tile(spreads, (len(points), 1))]))


def _mode(part: ScaleMixture, marginal: Marginal, dimension: int, log_density: LogDensity) -> Mode:
    if not dimension:
        return Mode(np.empty(0), np.empty((0, 0)), 0.0)
    points = marginal.coordinates.scatter(np.random.default_rng(0), 16 * dimension)[:, :dimension]
    if not (modes := find_modes(log_density, choose_starts(points, log_density(points), 2))):
        raise Refused(
            part.given.integrated, f"No start was found for {quoted(part.given.integrated)}"
        )
    return modes[0]


def start(prepared: Prepared, request: Request, rng: np.random.Generator) -> Stream:
    tune = request.tune
    stages = max(tune // 2 - SWEEPS, 0), max(tune - tune // 2, _LEAST_SWEEPS)
    with progress("Warming up", sum(stages), request.shown) as advance:
        points = search(StudentTExplorer(prepared, request.starts, rng), request.chains)
        chains = _Chains(prepared, prepared.state(points), rng)
        for steps in filter(None, stages):
            time = chains.warm_up(steps, max(request.step, _LEAST_HELD), advance)
    observations = len(prepared.spreads)
    branches = Branches.of(
        min(request.draws, request.step), tune, time, _BRANCH_OBSERVATIONS // observations
    )
    chains.branch(branches)
    steps = int(np.clip(_PIECE_OBSERVATIONS // (request.chains * observations), 1, _PIECE_SWEEPS))
    step = min(branches.step(steps), request.step)
    review = functools.partial(chains.review, request.names)
    return Stream(map(chains.advance, lengths(request.draws, step)), review, tune)


class _Chains:
    def __init__(self, prepared: Prepared, state: StudentTState, rng: np.random.Generator) -> None:
        self._part, self._state, self._rng, self._branches = prepared.part, state, rng, Branches()
        self._jumps, self._far = prepared.jumps, defaultdict[str, float](float)
        self._walked = len(prepared.scales.centre) + len(prepared.noise.centre)
        self._suspects = dict.fromkeys(sorted(self._part.given.integrated), np.arange(_SUSPECTS))
        # An effect can trade places with an intercept, whose spread then hides its modes.
        self._rows = watched_rows(len(prepared.spreads), rng)
        self._suspects[_RESIDUALS] = np.arange(_SUSPECTS)
        self._shapes: dict[str, Shape] = {}

    def warm_up(self, steps: int, held: int, advance: Callable[[int], None]) -> float:
        """Fit the proposals, and return the autocorrelation time of the last `held` sweeps."""
        drawn, path = self._run(steps, held, advance)
        state, scales = self._state, self._state.scales.points.shape[1]
        paths = np.split(path.swapaxes(0, 1), [scales], axis=2)
        self._state = StudentTState(
            state.scales.fitted(paths[0]), state.noise.fitted(paths[1]), state.spreads
        )
        if steps * len(path) >= _LEAST_TRIED:
            least = _FAR_RATE * steps * len(path)
            self._jumps = [jump for jump in self._jumps if self._far[jump.name] > least]
        self._shapes = {name: x.shape[2:] for name, x in drawn.items()}
        for name in self._suspects:
            self._suspects[name] = most_disputed(_elements(drawn[name]), _SUSPECTS)
        series = np.moveaxis(self._watched(drawn, path[:, -held:]), -1, 0)
        return autocorrelation_time(series[self._checked(series)])

    def branch(self, branches: Branches) -> None:
        scales, noise = (
            dataclasses.replace(walk, points=branches.split(walk.points))
            for walk in (self._state.scales, self._state.noise)
        )
        self._state = StudentTState(scales, noise, branches.split(self._state.spreads))
        self._rows = self._rows[self._suspects[_RESIDUALS]]
        self._suspects[_RESIDUALS] = np.arange(len(self._rows))
        self._run(branches.gap, 0)
        self._branches = branches

    def advance(self, draws: int) -> Chunk:
        steps, join = self._branches.length(draws), self._branches.join
        drawn, path = self._run(steps, steps)
        drawn, path = {name: join(x, draws) for name, x in drawn.items()}, join(path, draws)
        watched = self._watched(drawn, path)
        del drawn[_RESIDUALS]
        if not all(np.isfinite(values).all() for values in drawn.values()):
            raise Refused(
                drawn, f"The Gibbs sampler for {quoted(drawn)} left the range of floating point"
            )
        return Chunk(drawn, {"sweeps": np.ones(path.shape[:2], int)}, watched)

    def review(self, names: Names, series: Array) -> tuple[Array, list[Quantity]]:
        part, checked = self._part, self._checked(series)
        quantities = names.coordinates(part.given.cases[0].marginal.coordinates)
        quantities += names.coordinates(part.noise.coordinates)
        for name, positions in self._suspects.items():
            quantities += [
                Quantity(
                    f"the residual of observation {self._rows[position]}"
                    if name == _RESIDUALS
                    else names.at(name, self._shapes[name], position)
                )
                for position in positions.tolist()
            ]
        return series[checked], [quantities[index] for index in checked]

    def _checked(self, series: Array) -> Array:
        """Which series count: the two walks', and the suspects that the chains dispute most."""
        worst = most_disputed(np.moveaxis(series[self._walked :], 0, -1), len(self._suspects))
        return np.append(np.arange(self._walked), self._walked + worst)

    def _watched(self, drawn: dict[str, Array], path: Array) -> Array:
        own = ((_elements(drawn[name]), at) for name, at in self._suspects.items())
        return np.concatenate([path, *(x[..., at[at < x.shape[-1]]] for x, at in own)], axis=-1)

    def _run(
        self, steps: int, held: int, advance: Callable[[int], None] = lambda _: None
    ) -> tuple[dict[str, Array], Array]:
        """The last `held` draws and the two walks' whole path, as (chains, steps, ...)."""
        drawn: dict[str, Array] = {}
        path, held = np.empty((len(self._state.spreads), steps, self._walked)), min(held, steps)
        for step in range(-steps, 0):
            with np.errstate(all="ignore"):
                self._state, info = sweep(self._part, self._state, self._rng, self._jumps)
            for name, far in info.far.items():
                self._far[name] += far
            draws = info.draws | {_RESIDUALS: info.residuals[:, self._rows]}
            path[:, step] = np.hstack([self._state.scales.points, self._state.noise.points])
            for name, values in draws.items() if step >= -held else ():
                if name not in drawn:
                    drawn[name] = np.empty((len(values), held, *values.shape[1:]))
                drawn[name][:, step] = values
            advance(1)
        return drawn, path


def _elements(values: Array) -> Array:
    return values.reshape(*values.shape[:2], -1)
