"""Gibbs sampling of a linear model with Student-t noise, through its Gamma weights.

A sweep updates the hierarchy's scales given the weights, with the coefficients integrated out, and
draws the coefficients. It then updates the noise's scale and degrees of freedom given those, with
the weights integrated out, and draws the weights.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.arrays import Array
from conjmc.errors import Refused, quoted
from conjmc.planning import guard
from conjmc.planning.heavy_tails import MixturePart, rough_spreads
from conjmc.planning.marginal import Marginal
from conjmc.solvers.branches import Branches, autocorrelation_time
from conjmc.solvers.modes import LogDensity, Mode, choose_starts, climb
from conjmc.solvers.monitor import progress
from conjmc.solvers.pieces import Piece, Request, Stream, lengths
from conjmc.solvers.tries import Walk

_SCALE_TRIES, _NOISE_TRIES = 4, 5
_LOOSENING = 30
_BRANCH_OBSERVATIONS = 8000  # beyond these, arithmetic outweighs overhead
_PIECE_OBSERVATIONS, _PIECE_SWEEPS = 500_000, 125  # the most that an interrupt loses
_SUSPECTS = 32  # elements of each variable that are watched, chosen in the warm-up
_LEAST_HELD = 4


@dataclass(frozen=True)
class State:
    """`spreads` (chains, observations) are the standard deviations that the weights give."""

    scales: Walk
    noise: Walk
    spreads: Array


def sweep(
    part: MixturePart, state: State, rng: np.random.Generator
) -> tuple[State, dict[str, Array]]:
    """The next state, and a draw of the part's variables for each chain."""
    tries = state.scales.tries(_SCALE_TRIES, rng)
    found = part.given.cases[0].marginal.at(
        np.hstack([tries.points, tries.for_each(state.spreads)])
    )
    scales, chosen = tries.choose(found.log_density, rng)
    drawn = found.values | found.closed_form.draw(rng, len(tries.points))
    draws = {v.name: drawn[v.name][chosen] for v in part.given.graph.free if v.node}
    squares = part.residuals(draws) ** 2

    tries = state.noise.tries(_NOISE_TRIES, rng)
    prior = part.noise.at(tries.points)
    nu, sigma = part.noise_parameters(prior.values, len(tries.points))
    noise, chosen = tries.choose(
        prior.log_density + _log_likelihood(nu, sigma, tries.for_each(squares)), rng
    )
    draws |= {name: values[chosen] for name, values in prior.values.items()}
    nu, sigma = nu[chosen], sigma[chosen]
    spreads = np.sqrt(
        (nu * sigma**2 + squares) / (2 * rng.standard_gamma((nu + 1) / 2, squares.shape))
    )
    return State(scales, noise, spreads), draws


def _log_likelihood(nu: Array, sigma: Array, squares: Array) -> Array:
    constants = -scipy.special.betaln(nu / 2, 0.5) - np.log(nu) / 2 - np.log(sigma)
    return np.asarray(
        np.sum(constants - (nu + 1) / 2 * np.log1p(squares / (nu * sigma**2)), axis=1)
    )


@dataclass(frozen=True)
class Prepared:
    """The modes of the scales and of the noise, each given a rough fit of the rest."""

    part: MixturePart
    scales: Mode
    noise: Mode
    spreads: Array


def prepare(part: MixturePart) -> Prepared:
    """Find a start, and guard both halves of the sweep there."""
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
            part, part.noise, part.noise.dimension, functools.partial(_given_squares, part, squares)
        )
        nu, sigma = part.noise_parameters(part.noise.at(noise.centre[None]).values, 1)
        [spreads] = np.sqrt((nu * sigma**2 + squares) / (nu + 1))
    guard.check_marginal(marginal, np.append(scales.centre, spreads)[None])

    points = noise.centre + np.array([[0], [1]]) * noise.root.sum(1)
    priors, fitted = (
        part.noise.at(points),
        {v.name: draws[v.name][0] for v in part.given.graph.free if v.node},
    )
    own = _given_squares(part, squares, points) - priors.log_jacobian
    (first, size), (second, _) = (
        guard.log_joint(part.graph, fitted | {name: x[i] for name, x in priors.values.items()})
        for i in range(2)
    )
    if not abs(second - first - own[1] + own[0]) <= guard.tolerance(size):
        raise Refused(priors.values, f"The density of {quoted(priors.values)} differs from PyMC's")
    return Prepared(part, scales, noise, spreads)


def _given_spreads(marginal: Marginal, spreads: Array, points: Array) -> Array:
    return marginal.log_density(np.hstack([points, np.tile(spreads, (len(points), 1))]))


def _given_squares(part: MixturePart, squares: Array, points: Array) -> Array:
    prior = part.noise.at(points)
    nu, sigma = part.noise_parameters(prior.values, len(points))
    return np.asarray(prior.log_density + _log_likelihood(nu, sigma, squares))


def _mode(part: MixturePart, marginal: Marginal, dimension: int, log_density: LogDensity) -> Mode:
    if not dimension:
        return Mode(np.empty(0), np.empty((0, 0)), 0.0)
    points = marginal.coordinates.scatter(np.random.default_rng(0), 16 * dimension)[:, :dimension]
    if not (modes := climb(log_density, choose_starts(points, log_density(points), 2))):
        raise Refused(
            part.given.integrated, f"No start was found for {quoted(part.given.integrated)}"
        )
    return modes[0]


def start(prepared: Prepared, request: Request, rng: np.random.Generator) -> Stream:
    chains, tune = _Chains(prepared, request.chains, rng), request.tune
    time = np.inf
    with progress("Warming up", tune, request.shown) as advance:
        for steps in filter(None, (tune // 2, tune - tune // 2)):
            time = chains.warm_up(steps, max(request.step, _LEAST_HELD), advance)
    observations = len(prepared.spreads)
    branches = Branches.of(
        min(request.draws, request.step), tune, time, _BRANCH_OBSERVATIONS // observations
    )
    chains.branch(branches)
    steps = int(np.clip(_PIECE_OBSERVATIONS // (request.chains * observations), 1, _PIECE_SWEEPS))
    step = min(branches.step(steps), request.step)
    return Stream(map(chains.advance, lengths(request.draws, step)), chains.review)


class _Chains:
    def __init__(self, prepared: Prepared, chains: int, rng: np.random.Generator) -> None:
        self._part, self._rng, self._branches = prepared.part, rng, Branches()
        scales, noise = (Walk.about(x, chains, rng) for x in (prepared.scales, prepared.noise))
        # Each chain decides afresh which observations are outliers, bar the gross ones. Otherwise
        # all would share the rough fit's mode, and agree.
        loose = np.maximum(prepared.spreads, _LOOSENING * np.median(prepared.spreads))
        self._state = State(scales, noise, np.tile(loose, (chains, 1)))
        self._walked = len(prepared.scales.centre) + len(prepared.noise.centre)
        self._suspects = dict.fromkeys(sorted(self._part.given.integrated), np.arange(_SUSPECTS))

    def warm_up(self, steps: int, held: int, advance: Callable[[int], None]) -> float:
        """Fit the proposals, and return the autocorrelation time of the last `held` sweeps."""
        drawn, path = self._run(steps, held, advance)
        state, scales = self._state, self._state.scales.points.shape[1]
        paths = np.split(path.swapaxes(0, 1), [scales], axis=2)
        self._state = State(
            state.scales.fitted(paths[0]), state.noise.fitted(paths[1]), state.spreads
        )
        for name in self._suspects:
            self._suspects[name] = _most_disputed(_elements(drawn[name]), _SUSPECTS)
        series = np.moveaxis(self._watched(drawn, path[:, -held:]), -1, 0)
        return autocorrelation_time(self.review(series)[0])

    def branch(self, branches: Branches) -> None:
        scales, noise = (
            dataclasses.replace(walk, points=branches.split(walk.points))
            for walk in (self._state.scales, self._state.noise)
        )
        self._state = State(scales, noise, branches.split(self._state.spreads))
        self._run(branches.gap, 0)
        self._branches = branches

    def advance(self, draws: int) -> Piece:
        steps, join = self._branches.length(draws), self._branches.join
        drawn, path = self._run(steps, steps)
        drawn, path = {name: join(x, draws) for name, x in drawn.items()}, join(path, draws)
        if not all(np.isfinite(values).all() for values in drawn.values()):
            raise Refused(
                drawn, f"The Gibbs sampler for {quoted(drawn)} left the range of floating point"
            )
        return Piece(drawn, {"sweeps": np.ones(path.shape[:2], int)}, self._watched(drawn, path))

    def review(self, series: Array) -> tuple[Array, str]:
        walked, suspects = series[: self._walked], np.moveaxis(series[self._walked :], 0, -1)
        worst = np.moveaxis(suspects[..., _most_disputed(suspects, len(self._suspects))], -1, 0)
        names = quoted(variable.name for variable in self._part.graph.free)
        return np.concatenate([walked, worst]), names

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
                self._state, draws = sweep(self._part, self._state, self._rng)
            path[:, step] = np.hstack([self._state.scales.points, self._state.noise.points])
            for name, values in draws.items() if step >= -held else ():
                if name not in drawn:
                    drawn[name] = np.empty((len(values), held, *values.shape[1:]))
                drawn[name][:, step] = values
            advance(1)
        return drawn, path


def _elements(values: Array) -> Array:
    return values.reshape(*values.shape[:2], -1)


def _most_disputed(values: Array, count: int) -> Array:
    """The elements on which the chains differ most: outliers can give any one of them two modes."""
    with np.errstate(all="ignore"):
        disagreement = np.nan_to_num(values.mean(1).var(0) / values.var(1).mean(0))
    return np.argsort(-disagreement)[:count]
