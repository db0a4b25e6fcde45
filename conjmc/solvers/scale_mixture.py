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
from conjmc.parallel import one_blas_thread
from conjmc.planning import guard
from conjmc.planning.heavy_tails import MixturePart, rough_spreads
from conjmc.planning.marginal import Marginal
from conjmc.solvers.branches import Branches, autocorrelation_time
from conjmc.solvers.collapsed import Chains
from conjmc.solvers.modes import LogDensity, Mode, choose_starts, climb
from conjmc.solvers.monitor import progress, warn_unless_converged
from conjmc.solvers.tries import Walk

_SCALE_TRIES, _NOISE_TRIES = 4, 5
_LOOSENING = 30
_BRANCH_OBSERVATIONS = 8000  # beyond these, arithmetic outweighs overhead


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


def sample(
    prepared: Prepared,
    draws: int,
    chains: int,
    tune: int,
    rng: np.random.Generator,
    progressbar: bool,
) -> Chains:
    part = prepared.part
    scales, noise = (Walk.about(mode, chains, rng) for mode in (prepared.scales, prepared.noise))
    # Each chain decides afresh which observations are outliers, bar the gross ones. Otherwise all
    # would share the rough fit's mode, and agree.
    loose = np.maximum(prepared.spreads, _LOOSENING * np.median(prepared.spreads))
    state = State(scales, noise, np.tile(loose, (chains, 1)))
    with (
        progress("Sampling", tune + draws, progressbar) as advance,
        np.errstate(all="ignore"),
        one_blas_thread(),
    ):
        for steps in (tune // 2, tune - tune // 2):
            state, drawn, paths = _run(part, state, steps, rng, advance)
            state = State(
                state.scales.fitted(paths[0]), state.noise.fitted(paths[1]), state.spreads
            )
        time = autocorrelation_time(_watched(part, drawn, paths)) if tune else np.inf
        branches = Branches.of(draws, tune, time, _BRANCH_OBSERVATIONS // len(loose))
        scales, noise = (
            dataclasses.replace(walk, points=branches.split(walk.points))
            for walk in (state.scales, state.noise)
        )
        state = State(scales, noise, branches.split(state.spreads))
        state, _, _ = _run(part, state, branches.gap, rng, lambda _: None)
        _, drawn, paths = _run(
            part, state, branches.length(draws), rng, lambda _: advance(branches.count)
        )
    drawn = {name: branches.join(values, draws) for name, values in drawn.items()}
    paths = [branches.join(path.swapaxes(0, 1), draws).swapaxes(0, 1) for path in paths]
    names = [variable.name for variable in part.graph.free]
    if not all(np.isfinite(values).all() for values in drawn.values()):
        raise Refused(
            names, f"The Gibbs sampler for {quoted(names)} left the range of floating point"
        )
    warn_unless_converged(_watched(part, drawn, paths), quoted(names))
    flat = {
        name: values.reshape(chains * draws, *values.shape[2:]) for name, values in drawn.items()
    }
    return Chains(flat, {"sweeps": np.ones((chains, draws), dtype=int)})


def _watched(part: MixturePart, drawn: dict[str, Array], paths: list[Array]) -> Array:
    """Series (quantity, chain, draw)."""
    ends = [
        _most_disputed(drawn[name].reshape(*drawn[name].shape[:2], -1))
        for name in sorted(part.given.integrated)
    ]
    return np.concatenate([*(path.T for path in paths), *(x.transpose(2, 0, 1) for x in ends)])


def _most_disputed(values: Array) -> Array:
    """The element on which the chains differ most: outliers can give any one of them two modes."""
    with np.errstate(all="ignore"):
        disagreement = np.nan_to_num(values.mean(1).var(0) / values.var(1).mean(0))
    return values[..., np.argsort(disagreement)[-1:]]


def _run(
    part: MixturePart,
    state: State,
    steps: int,
    rng: np.random.Generator,
    advance: Callable[[int], None],
) -> tuple[State, dict[str, Array], list[Array]]:
    """Also the draws (chains, steps, ...), and the two walks' paths (steps, chains, dimension)."""
    drawn: dict[str, Array] = {}
    paths = [np.empty((steps, *walk.points.shape)) for walk in (state.scales, state.noise)]
    for step in range(steps):
        state, draws = sweep(part, state, rng)
        paths[0][step], paths[1][step] = state.scales.points, state.noise.points
        for name, values in draws.items():
            if not step:
                drawn[name] = np.empty((len(values), steps, *values.shape[1:]))
            drawn[name][:, step] = values
        advance(1)
    return state, drawn, paths
