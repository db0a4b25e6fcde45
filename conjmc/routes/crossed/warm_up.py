"""Tunes the sweeps, and finds out early whether they mix."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conjmc.mcmc.convergence import autocorrelation_time
from conjmc.mcmc.driver import MIN_TUNE, Chains
from conjmc.mcmc.kernels.base import Record
from conjmc.mcmc.proposal import Proposal
from conjmc.mcmc.search.modes import Mode
from conjmc.mcmc.search.multistart import SEARCHES
from conjmc.mcmc.stream import Chunk, end_to_end
from conjmc.numerics.arrays import Array
from conjmc.routes.crossed.coverage import require_covered
from conjmc.routes.crossed.kernel import Move, State, Sweep
from conjmc.routes.crossed.model import Crossed
from conjmc.routes.crossed.starts import Unsuited, find_start, require_one_mode

_POWER_STEPS = 25
_FITTING_SWEEPS = 70
_TIMES_WATCHED = 16  # autocorrelation times, without which their estimate is too low
_STAYING, _MOST_STEPS = 0.1, 8  # the chance that a move takes no step, and the most that it tries
_TINY = 1e-300


@dataclass(frozen=True)
class Tuned:
    """Chains after `sweeps` of warm-up. `time` is their autocorrelation time, in sweeps.

    `slowest` is the direction in the effects that mixes worst.
    """

    kernel: Sweep
    state: State
    slowest: Array
    time: float
    sweeps: int


def warm_up(
    model: Crossed, starts: Sequence[Mapping[str, Array]], rng: np.random.Generator
) -> Tuned:
    """A chain for each of the `starts`, and at least `SEARCHES`. Raises `Unsuited`."""
    count = max(len(starts), SEARCHES)
    found = [find_start(model, i, starts[i % len(starts)], rng) for i in range(count)]
    state = found[0][0].joined([state for state, _ in found[1:]])
    rate, slowest = _slowest_direction(model, state, rng)
    # Young's best over-relaxation for that rate. It is also the rate that is then left.
    relaxed = min(2 / (1 + math.sqrt(max(1 - rate, 0))) - 1, 1 - 1e-6)
    _require_mixing(model, (1 + relaxed) / (1 - relaxed))
    require_one_mode(model, *found[0], rng)
    kernel = Sweep(model, _first_moves([modes for _, modes in found]), -relaxed)

    def record(state: State) -> dict[str, Array]:
        return {"series": np.column_stack([state.points, state.x @ slowest])}

    chains = Chains(kernel, [state], rng)
    chains.advance(settling := math.ceil(3 / (1 - relaxed)))
    points = end_to_end(_joined(chains.chunks(_FITTING_SWEEPS, record)).draws["series"])
    moves = [move and _refitted(move, points, rng) for move in kernel.moves]
    chains.kernel = replace(kernel, moves=moves)
    watched, time = _watch(model, chains, record)
    # Each step of a move costs a factorisation, so take no more than are needed.
    accepted = min(watched.stats["acceptance_rate"].mean(), 1 - _STAYING)
    steps = min(math.ceil(math.log(_STAYING) / math.log1p(-accepted)), _MOST_STEPS)
    points = np.concatenate([points, end_to_end(watched.draws["series"])])
    moves = [move and replace(_refitted(move, points, rng), steps=steps) for move in moves]
    require_covered(model, moves, chains.groups[0].take(slice(1)))
    sweeps = settling + _FITTING_SWEEPS + watched.length
    return Tuned(replace(kernel, moves=moves), chains.groups[0], slowest, time, sweeps)


def _watch(model: Crossed, chains: Chains[State], record: Record[State]) -> tuple[Chunk, float]:
    """Run until the autocorrelation time is known, or is too long."""
    chunks, length = list[Chunk](), MIN_TUNE - _FITTING_SWEEPS
    while True:
        chunks += chains.chunks(length, record)
        watched = _joined(chunks)
        series = np.moveaxis(watched.draws["series"], -1, 0)
        if not (np.isfinite(series).all() and np.ptp(series[:-1], axis=2).all()):
            raise Unsuited("The sweeps of {} are stuck")
        _require_mixing(model, time := autocorrelation_time(series))
        if (length := watched.length) >= _TIMES_WATCHED * time:
            return watched, time


def _joined(chunks: Iterable[Chunk]) -> Chunk:
    return Chunk.joined(list(chunks), axis=1)


def _require_mixing(model: Crossed, time: float) -> None:
    if not time <= model.most_sweeps:
        raise Unsuited(
            f"Drawing the factors of {{}} in turn takes about {time:,.0f} sweeps for an effective "
            f"draw, and the limit is {model.most_sweeps:.0f}"
        )


def _slowest_direction(
    model: Crossed, state: State, rng: np.random.Generator
) -> tuple[float, Array]:
    """The share of an error in the effects that a plain sweep leaves, at worst, and that error.

    At given scales the sweep is linear, so power iteration finds what a short run would hide, as
    when the design is nested or nearly disconnected.
    """
    givens = model.marginal.at(state.points).closed_form.givens
    errors = rng.standard_normal(state.x.shape)
    errors[:, -1] = 0  # the number 1 has none
    for _ in range(_POWER_STEPS):
        errors /= np.abs(errors).max(1, keepdims=True) + _TINY
        before = errors.copy()
        for block in model.blocks:
            picked = block.at(block.hold(errors), givens.T[:, None]).pick()
            errors[:, block.unknowns] = block.colour(
                picked, np.zeros((len(errors), block.noise_size))
            )
    # Lengths are in the posterior's own metric, in which no sweep lengthens an error.
    new, old = (np.linalg.norm(model.rows.times(x.T, givens), axis=0) for x in (errors, before))
    rates = new / (old + _TINY)
    return float(rates.max()), before[rates.argmax()]


def _first_moves(modes: Sequence[Sequence[Mode]]) -> list[Move | None]:
    """From each chain's mode for each block. A coordinate goes to the block that frees it most."""
    owner = np.log([[mode.conditional_sds for mode in chain] for chain in modes]).mean(0).argmax(0)
    moves = list[Move | None]()
    for index, of_block in enumerate(zip(*modes, strict=True)):
        if not len(own := np.flatnonzero(owner == index)):
            moves.append(None)
            continue
        roots = (np.linalg.qr(mode.root[own].T, mode="r").T for mode in of_block)
        cut = [
            Mode(mode.centre[own], root, 0.0) for mode, root in zip(of_block, roots, strict=True)
        ]
        moves.append(Move(own, Proposal.at_modes(cut), min(len(own) + 1, _MOST_STEPS)))
    return moves


def _refitted(move: Move, points: Array, rng: np.random.Generator) -> Move:
    weights = np.full(len(points), 1 / len(points))
    return replace(move, proposal=Proposal.fitted(points[:, move.coordinates], weights, rng, 0))
