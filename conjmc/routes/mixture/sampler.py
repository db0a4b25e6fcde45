"""Runs a mixture's chains: a search for each, then branches from where each one's search ended."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from conjmc import limits
from conjmc.errors import numerical_refusal, quoted
from conjmc.mcmc import trials
from conjmc.mcmc.convergence import Quantity
from conjmc.mcmc.driver import Chains
from conjmc.mcmc.stream import Chunk, Request, Stream, by_chain, end_to_end
from conjmc.numerics.arrays import Array, spans
from conjmc.routes.mixture import symmetry
from conjmc.routes.mixture.model import Mixture
from conjmc.routes.mixture.search import MixtureExplorer, Watch, is_lost
from conjmc.routes.mixture.sweep import State, Sweep

_BRANCH_DRAWS, _MOST_BRANCHES, _FEWEST_BRANCHES = 31, 32, 4
_BRANCH_WORK, _THREAD_WORK = 500_000, 40_000  # of a sweep of all the branches, and of one
_WINDOW, _TIMES = 16, 4  # a window's least sweeps, and how many autocorrelation times it must span
_SWEEP_OVERHEAD, _WARM_UP_WORK, _RUN_WORK = 500_000, 2e9, 6e9
_MONITORED = 10
_RARE = 0.002  # of the relabellings are accepted, below which they are seldom tried
_OUTLYING = 7.0  # standard errors, of one branch's mean
_COLLAPSED = (
    "A component of {} shrinks onto a few rows, as on equal values, where the posterior may be "
    "improper"
)

_log = logging.getLogger("conjmc")


@dataclass(frozen=True)
class _Warm:
    """States in branches, with the slowest quantities' autocorrelation time in sweeps."""

    sweep: Sweep
    groups: list[State]
    time: float
    sweeps: int
    slowest: Array
    is_resolved: bool


def start(mixture: Mixture, request: Request, rng: np.random.Generator) -> Stream:
    try:
        with np.errstate(all="ignore"):
            return _start(mixture, request, rng)
    except np.linalg.LinAlgError:
        raise numerical_refusal(mixture.names, _COLLAPSED) from None


def _start(mixture: Mixture, request: Request, rng: np.random.Generator) -> Stream:
    sweep, layout = mixture.sweep, mixture.layout
    ends = trials.search(MixtureExplorer(sweep, request.starts, rng), request.chains)
    state, watch = ends[0].joined(ends[1:]), Watch(sweep, rng)
    if is_lost(sweep, state).any():
        raise numerical_refusal(mixture.names, _COLLAPSED)
    sweep = mixture.reaching(state.values)

    def series_of(values: Array, log_likelihood: Array, coefficients: Array) -> Array:
        stable = symmetry.invariants(layout, mixture.alike, values)
        return np.vstack([log_likelihood, stable, watch(coefficients)]).T

    work = sweep.labelling.work + mixture.remainder_work
    branches = int(
        np.clip(_BRANCH_WORK // (work * request.chains), _FEWEST_BRANCHES, _MOST_BRANCHES)
    )
    branches = max(min(branches, request.draws // _BRANCH_DRAWS), 1)
    warm = _warm_up(
        sweep,
        state,
        branches,
        work,
        lambda x: series_of(x.values, x.log_likelihood, sweep.coefficients(x)),
        rng,
    )
    sweep, groups = warm.sweep, warm.groups
    if not warm.is_resolved:  # short runs would hide how slowly it mixes
        state = groups[0].joined(groups[1:]).take(slice(None, None, branches))
        groups, branches = _grouped(state, work), 1
    cost = request.draws / branches * (_SWEEP_OVERHEAD + work * branches * request.chains)
    thin = int(np.clip(round(warm.time / 1.6), 1, max(_RUN_WORK // cost, 1)))
    steps = max(int(_WARM_UP_WORK // (_SWEEP_OVERHEAD + work * branches * request.chains)), 1)
    chains = Chains(sweep, groups, rng, steps, thin=thin, branches=branches)
    is_row = warm.slowest > layout.size
    watch = Watch(sweep, rng, watch.rows[warm.slowest[is_row] - layout.size - 1])
    chosen = np.append(warm.slowest[~is_row], layout.size + 1 + np.arange(is_row.sum()))
    with_labels = not request.needed.isdisjoint(mixture.labels.explicit)

    def record(state: State) -> dict[str, Array]:
        return {"values": state.values.T, "log_likelihood": state.log_likelihood}

    @np.errstate(all="ignore")
    def finish(chunk: Chunk) -> Chunk:
        values, log_likelihood = (end_to_end(x).T for x in chunk.draws.values())
        if not np.isfinite(log_likelihood).all() or any(
            is_lost(sweep, x).any() for x in chains.groups
        ):
            raise numerical_refusal(mixture.names, _COLLAPSED)
        step = max(limits.CHUNK_STACK // len(sweep.parameters.kind), 1)
        pieces = [piece(values[:, x], log_likelihood[x]) for x in spans(values.shape[1], step)]
        whole = Chunk.joined(pieces, axis=0)
        stats = by_chain(whole.stats, request.chains)
        return Chunk(by_chain(whole.draws, request.chains), {"lp": stats["lp"]}, stats[""])

    def piece(values: Array, log_likelihood: Array) -> Chunk:
        drawn, log_prior, coefficients = mixture.relabelled(np.ascontiguousarray(values), rng)
        variables = layout.split(drawn)
        if with_labels:
            labels = sweep.labelling.draw_labels(coefficients, rng)
            variables |= {name: labels[:, x] for name, x in mixture.labels.explicit.items()}
        series = series_of(values, log_likelihood, coefficients)[:, chosen]
        return Chunk(variables, {"lp": log_likelihood + log_prior, "": series})

    def review(series: Array) -> tuple[Array, list[Quantity]]:
        if branches > 1 and _has_outlier(series, request.draws // branches):
            _log.warning(
                "A few stretches of the chains are in another mode of %s, which is seldom entered "
                "or left. The draws may not give it its true weight.",
                quoted(layout.shapes),
            )
        return series, [mixture.quantity(index, request.names) for index in chosen.tolist()]

    chunks = chains.chunks(request.draws, record, request.step)
    return Stream(map(finish, chunks), review, math.ceil(warm.sweeps / thin))


def _grouped(state: State, work: float) -> list[State]:
    """A group for each thread, if a sweep is long enough to share."""
    pieces = np.array_split(np.arange(len(state.roots)), 2 if work > _THREAD_WORK else 1)
    return [state.take(piece) for piece in pieces if len(piece)]


def _warm_up(
    sweep: Sweep,
    state: State,
    branches: int,
    work: float,
    series_of: Callable[[State], Array],
    rng: np.random.Generator,
) -> _Warm:
    """Windows double until the branches of a chain agree, as they do if one spans several times."""
    chains = len(state.roots)
    groups = _grouped(state.take(np.repeat(np.arange(chains), branches)), work)
    cost, window, sweeps = _SWEEP_OVERHEAD + work * chains * branches, _WINDOW, _WINDOW // 2
    runs = Chains(sweep, groups, rng)
    if runs.warm_up(sweeps)[0].stats["relabelled"].mean() < _RARE:
        sweep = replace(sweep, relabelling=0.2)
    while True:
        runs = Chains(sweep, runs.groups, rng, window, thin=window // _WINDOW)
        [chunk] = runs.warm_up(_WINDOW, lambda x: {"": series_of(x)})
        series, sweeps = chunk.draws[""], sweeps + window
        times = _times(series.reshape(chains, branches, *series.shape[1:])) * runs.thin
        chance = 1 + math.sqrt(4 * math.log(len(times)) / max(chains * (branches - 1), 1) / 2)
        time = float(times.max() / chance)
        is_resolved = _TIMES * time <= window
        if is_resolved or 2 * sweeps * cost > _WARM_UP_WORK + 128 * cost:
            disputed = trials.most_disputed(series.reshape(chains, -1, len(times)), _MONITORED // 2)
            slowest = np.unique([0, *np.argsort(-times)[: _MONITORED // 2], *disputed])
            return _Warm(sweep, runs.groups, time, sweeps, slowest, is_resolved)
        window *= 2


def _times(series: Array) -> Array:
    """Autocorrelation times, from how much the means of a chain's branches differ.

    `series` is (chain, branch, draw, quantity). A single branch is cut in two.
    """
    if series.shape[1] == 1:
        series = series.reshape(len(series), 2, -1, series.shape[3])
    between = series.mean(2).var(1, ddof=1).mean(0)
    return np.asarray(np.nan_to_num(between / series.var((1, 2)).mean(0)) * series.shape[2])


def _has_outlier(series: Array, length: int) -> bool:
    """Whether some stretch as long as a branch is far from all the others, in its ranks' scores."""
    count = series.shape[2] // length
    stretches = series[..., : count * length].reshape(len(series), -1, length)
    centres = np.median(stretches, axis=2)
    gaps = np.abs(centres - np.median(centres, axis=1, keepdims=True))
    lower, upper = np.quantile(stretches, [0.25, 0.75], axis=(1, 2))[..., None]
    usual = 1.5 * np.median(gaps, axis=1, keepdims=True)
    return bool(np.any(gaps > np.maximum(2 * _OUTLYING * usual, 3 * (upper - lower)) + 1e-9))
