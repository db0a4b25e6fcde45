"""Runs a mixture's chains: a search for each, then branches from where each one's search ended."""

import logging
import math

import numpy as np

from conjmc import limits
from conjmc.errors import numerical_refusal, quoted
from conjmc.mcmc import trials
from conjmc.mcmc.branches import has_outlier
from conjmc.mcmc.convergence import Quantity
from conjmc.mcmc.driver import Chains
from conjmc.mcmc.stream import Chunk, Request, Stream, by_chain, end_to_end
from conjmc.numerics.arrays import Array, spans
from conjmc.routes.mixture.model import Mixture
from conjmc.routes.mixture.search import MixtureExplorer, Watch
from conjmc.routes.mixture.shrinking import is_lost
from conjmc.routes.mixture.sweep import MixtureState
from conjmc.routes.mixture.warm_up import SWEEP_OVERHEAD, WARM_UP_WORK, grouped, warm_up

_BRANCH_DRAWS, _MOST_BRANCHES, _FEWEST_BRANCHES = 31, 32, 4
_BRANCH_WORK, _RUN_WORK = 500_000, 6e9  # of a sweep of all the branches, and of all the draws
_DISPUTED = 0.05  # of the variance within chains is between them, if they are in different modes
_COMPARED_ROWS = 20
_COLLAPSED = (
    "A component of {} shrinks onto a few rows, as on equal values, where the posterior may be "
    "improper"
)

_log = logging.getLogger("conjmc")


def start(mixture: Mixture, request: Request, rng: np.random.Generator) -> Stream:
    try:
        with np.errstate(all="ignore"):
            return _start(mixture, request, rng)
    except np.linalg.LinAlgError:
        raise numerical_refusal(mixture.names, _COLLAPSED) from None


def _start(mixture: Mixture, request: Request, rng: np.random.Generator) -> Stream:
    sweep, layout = mixture.sweep, mixture.layout
    explorer = MixtureExplorer(sweep, mixture.invariants, request.starts, rng)
    found, watch = trials.explore(explorer, request.chains), Watch(sweep, rng)
    if is_lost(sweep, found.ends[0].joined(found.ends[1:])).any():
        raise numerical_refusal(mixture.names, _COLLAPSED)

    def series_of(values: Array, log_likelihood: Array, coefficients: Array) -> Array:
        stable = mixture.invariants(values)
        return np.vstack([log_likelihood, stable, watch(coefficients)]).T

    work = mixture.work
    branches = int(
        np.clip(_BRANCH_WORK // (work * request.chains), _FEWEST_BRANCHES, _MOST_BRANCHES)
    )
    branches = max(min(branches, request.draws // _BRANCH_DRAWS), 1)
    warm = warm_up(
        mixture,
        explorer,
        found,
        branches,
        lambda x: series_of(x.values, x.log_likelihood, sweep.coefficients(x)),
        rng,
    )
    groups = warm.groups
    if not warm.is_resolved:  # short runs would hide how slowly it mixes
        state = groups[0].joined(groups[1:]).take(slice(None, None, branches))
        groups, branches = grouped(state, work), 1
    cost = warm.sweeps * (SWEEP_OVERHEAD + work * branches * request.chains)
    most = 1 if warm.is_stuck else max(_RUN_WORK // (cost * request.draws / branches), 1)
    thin, steps = int(np.clip(round(warm.time / 1.6), 1, most)), max(int(WARM_UP_WORK // cost), 1)
    chains = Chains(warm.kernel, groups, rng, steps, thin=thin, branches=branches)
    is_row = warm.slowest > layout.size
    few = Watch(sweep, rng, watch.rows[:_COMPARED_ROWS])
    watch = Watch(sweep, rng, watch.rows[warm.slowest[is_row] - layout.size - 1])
    chosen = np.append(warm.slowest[~is_row], layout.size + 1 + np.arange(is_row.sum()))
    with_labels = not request.needed.isdisjoint(mixture.labels.explicit)
    branch_of = list[Array]()

    def record(state: MixtureState) -> dict[str, Array]:
        return {"values": state.values.T, "log_likelihood": state.log_likelihood}

    @np.errstate(all="ignore")
    def finish(chunk: Chunk) -> Chunk:
        values, log_likelihood = (end_to_end(x).T for x in chunk.draws.values())
        if not np.isfinite(log_likelihood).all() or any(
            is_lost(sweep, x).any() for x in chains.groups
        ):
            raise numerical_refusal(mixture.names, _COLLAPSED)
        branch_of.append(chains.branch_numbers(chunk.length))
        step = max(limits.CHUNK_STACK // len(sweep.parameters.kind), 1)
        pieces = [piece(values[:, x], log_likelihood[x]) for x in spans(values.shape[1], step)]
        whole = Chunk.joined(pieces, axis=0)
        stats = by_chain(whole.stats, request.chains)
        return Chunk(by_chain(whole.draws, request.chains), {"lp": stats["lp"]}, stats["monitored"])

    def piece(values: Array, log_likelihood: Array) -> Chunk:
        mixture.check_actions(values := np.ascontiguousarray(values), few, rng)
        drawn, log_prior, coefficients = mixture.relabelled(values, rng)
        variables = layout.split(drawn)
        if with_labels:
            labels = sweep.labelling.draw_labels(coefficients, rng)
            variables |= {name: labels[:, x] for name, x in mixture.labels.explicit.items()}
        series = series_of(values, log_likelihood, coefficients)[:, chosen]
        return Chunk(variables, {"lp": log_likelihood + log_prior, "monitored": series})

    def review(series: Array) -> tuple[Array, list[Quantity]]:
        by_draw, numbers = np.moveaxis(series, 0, -1), np.concatenate(branch_of)[: series.shape[2]]
        is_short = series.shape[2] < 2 * _BRANCH_DRAWS
        are_apart = not is_short and len(trials.most_disputed(by_draw, 1, _DISPUTED))
        if warm.is_stuck or are_apart or has_outlier(series, numbers):
            _log.warning(
                "The chains seldom pass between the modes of %s, so the draws may not give each "
                "its true weight, however many there are. Narrower priors, or another number of "
                "components, may leave a single mode.",
                quoted(layout.shapes),
            )
        return series, [mixture.quantity(index, request.names) for index in chosen.tolist()]

    chunks = chains.chunks(request.draws, record, request.step)
    return Stream(map(finish, chunks), review, math.ceil(warm.steps / thin))
