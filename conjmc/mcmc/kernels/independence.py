"""Independence Metropolis-Hastings. No proposal depends on the state, so they come in batches."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from conjmc.mcmc.kernels.base import ChainState, Info, Kernel, Record
from conjmc.mcmc.stream import Chunk, by_chain
from conjmc.numerics.arrays import Array


class Proposal(Protocol):
    def draw_points(self, rng: np.random.Generator, count: int) -> Array: ...

    def log_density(self, points: Array) -> Array: ...


@dataclass(frozen=True)
class Weights:
    """A summary of the importance weights of all proposals so far, which tells of a poor fit."""

    count: int = 0
    undefined: int = 0
    log_max: float = -np.inf
    log_sum: float = -np.inf

    def added(self, logp: Array, log_weights: Array) -> "Weights":
        return Weights(
            self.count + len(logp),
            self.undefined + int(np.isnan(logp).sum()),
            max(self.log_max, log_weights.max()),
            float(np.logaddexp.reduce(log_weights, initial=self.log_sum)),
        )


@dataclass(frozen=True)
class IndependenceState(ChainState):
    points: Array
    values: dict[str, Array]
    logp: Array
    log_weight: Array
    proposal: Proposal
    weights: Weights = field(default_factory=Weights)


@dataclass(frozen=True)
class Independence(Kernel[IndependenceState]):
    """The kernel. `evaluate` gives any values to keep with a batch of points, and their logp."""

    evaluate: Callable[[Array, np.random.Generator], tuple[dict[str, Array], Array]]

    def init(
        self, points: Array, proposal: Proposal, rng: np.random.Generator
    ) -> IndependenceState:
        values, logp = self.evaluate(points, rng)
        log_weight = np.fmax(logp - proposal.log_density(points), -np.inf)
        return IndependenceState(points, values, logp, log_weight, proposal)

    def step(
        self, state: IndependenceState, rng: np.random.Generator
    ) -> tuple[IndependenceState, Info]:
        state, chunk = self.scan(state, rng, 1, 1, lambda _: {})
        return state, {name: x[:, 0] for name, x in chunk.stats.items()}

    def scan(
        self,
        state: IndependenceState,
        rng: np.random.Generator,
        draws: int,
        thin: int,
        record: Record[IndependenceState],
    ) -> tuple[IndependenceState, Chunk]:
        chains, proposal = len(state.points), state.proposal
        pool = self.init(proposal.draw_points(rng, chains * draws * thin), proposal, rng)
        pool = replace(state, weights=state.weights.added(pool.logp, pool.log_weight)).joined(
            [pool]
        )
        visited = _visited(pool.log_weight, chains, rng).reshape(chains, draws, thin)
        accepted = visited == chains + np.arange(visited.size).reshape(visited.shape)
        kept = visited[..., -1]
        stats = {"lp": pool.logp[kept], "acceptance_rate": accepted.mean(-1)}
        return pool.take(kept[:, -1]), Chunk(
            by_chain(record(pool.take(kept.ravel())), chains), stats
        )


def _visited(log_weights: Array, chains: int, rng: np.random.Generator) -> Array:
    """The index of the state after each proposal. The first `chains` weights are the starts'."""
    weights, states = log_weights.tolist(), []
    for state, proposals in enumerate(np.arange(chains, len(weights)).reshape(chains, -1)):
        slacks = rng.standard_exponential(len(proposals))
        for proposal, slack in zip(proposals.tolist(), slacks.tolist(), strict=True):
            if weights[proposal] + slack > weights[state]:
                state = proposal
            states.append(state)
    return np.array(states)
