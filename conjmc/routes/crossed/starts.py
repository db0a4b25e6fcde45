"""Finds a start for each chain on its own, and searches for rival modes."""

from collections.abc import Mapping, Sequence

import numpy as np

from conjmc import limits
from conjmc.gaussian.factor_block import BlockConditional, FactorBlock
from conjmc.mcmc.search.modes import LogDensity, Mode, choose_starts, find_modes
from conjmc.mcmc.search.multistart import SEARCHES, scattered
from conjmc.numerics.arrays import Array, spans
from conjmc.routes.crossed.kernel import State
from conjmc.routes.crossed.model import Crossed

_SCATTERED, _ROUNDS = 32, 3
_APART = 5.0  # standard deviations
_MOST_ROUNDING = 0.01  # in the log density at a mode
SEVERAL = "The posterior of {} may have several modes"
_ROUNDING = "Rounding hides the density of {}"


class Unsuited(Exception):
    """The sweeps cannot be relied on. The message has `{}` where the variables' names go."""


def find_start(
    model: Crossed, first: int, values: Mapping[str, Array], rng: np.random.Generator
) -> tuple[State, list[Mode]]:
    """One chain's state, and the remainder's mode with each block integrated out.

    From a draw of the prior, or the user's `values`, it optimises the remainder and draws a block
    in turn. The block that comes `first` has the first claim to explain the data.
    """
    order = [(first + i) % len(model.blocks) for i in range(len(model.blocks))]
    x = np.append(np.zeros(model.rows.size), 1)[None]
    given = {name: np.broadcast_to(v, (_SCATTERED, *v.shape)) for name, v in values.items()}
    points = model.marginal.coordinates.scatter(rng, _SCATTERED, given)
    starts = choose_starts(points, log_density_of(model, model.blocks[order[0]], x)(points), 1)
    if not starts:
        raise Unsuited("No start was found at which the density of {} can be computed")
    point, modes = starts[0].centre, starts * len(order)
    for index in order:
        _redraw(model, model.blocks[index], x, point, rng)
    for index in order * _ROUNDS:
        log_density = log_density_of(model, model.blocks[index], x)
        if not np.isfinite(logp := log_density(point[None])[0]):
            raise Unsuited(_ROUNDING)
        modes[index] = find_modes(log_density, [Mode(point, modes[index].root, logp)])[0]
        last = _redraw(model, model.blocks[index], x, point := modes[index].centre, rng)
    if not last.rounding[0] < _MOST_ROUNDING:
        raise Unsuited(_ROUNDING)
    return State(x, point[None]), modes


def require_one_mode(
    model: Crossed, state: State, modes: Sequence[Mode], rng: np.random.Generator
) -> None:
    """Search widely from one chain's start, as small factors may be rivals to explain the data.

    They are in every block, so the cheapest serves. Rivals among the large ones part the chains.
    """
    block, mode = min(zip(model.blocks, modes, strict=True), key=lambda pair: pair[0].work)
    log_density = log_density_of(model, block, state.x)
    [own] = find_modes(
        log_density, [Mode(state.points[0], mode.root, log_density(state.points)[0])]
    )
    starts = [
        start
        for points in scattered(model.marginal, SEARCHES, _SCATTERED, rng)
        for start in choose_starts(points, log_density(points), 2)
    ]
    least = own.log_mass + np.log(limits.MAX_MISSED_MASS)
    others = find_modes(log_density, starts, known=[own])
    if any(x.log_mass > least and own.distance(x.centre) > _APART for x in others):
        raise Unsuited(SEVERAL)


def log_density_of(model: Crossed, block: FactorBlock, x: Array) -> LogDensity:
    """That of the remainder, with the block integrated out and the rest held at one state x."""
    held, step = block.hold(x), max(limits.CHUNK_STACK // block.work, 1)

    def log_density(points: Array) -> Array:
        chunks = spans(len(points), step)
        return np.concatenate([model.at(block, held, points[None, rows])[0][0] for rows in chunks])

    return log_density


def _redraw(
    model: Crossed, block: FactorBlock, x: Array, point: Array, rng: np.random.Generator
) -> BlockConditional:
    picked = model.at(block, block.hold(x), point[None, None])[1].pick()
    x[:, block.unknowns] = block.colour(picked, rng.standard_normal((1, block.noise_size)))
    return picked
