"""Collapsed Gibbs sweeps over the factors (after Papaspiliopoulos, Roberts and Zanella).

Each factor is drawn jointly with the border, so the shared mean holds none of them back. Before
that its scales move with both integrated out, so there is no funnel. The block's standardised
noise is independent of those scales, so it can be carried across their move and over-relaxed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.gaussian.factor_block import FactorBlock
from conjmc.mcmc.kernels.base import ChainState, Info, Kernel
from conjmc.mcmc.proposal import Proposal
from conjmc.numerics.arrays import Array
from conjmc.routes.crossed.model import Crossed


@dataclass(frozen=True)
class State(ChainState):
    x: Array
    points: Array


@dataclass(frozen=True)
class Move:
    """Some steps of independence Metropolis-Hastings on some of the remainder's coordinates."""

    coordinates: Array
    proposal: Proposal
    steps: int


@dataclass(frozen=True)
class Sweep(Kernel[State]):
    """`moves` has one for each block, or None. `persistence` is the share of noise that is kept."""

    model: Crossed
    moves: Sequence[Move | None]
    persistence: float = 0.0

    def step(self, state: State, rng: np.random.Generator) -> tuple[State, Info]:
        x, points, rates = state.x.copy(), state.points, []
        for block, move in zip(self.model.blocks, self.moves, strict=True):
            points, logp, accepted = self._update(block, move, x, points, rng)
            rates += accepted
        return State(x, points), {"lp": logp, "acceptance_rate": np.mean(rates, axis=0)}

    def _update(
        self, block: FactorBlock, move: Move | None, x: Array, now: Array, rng: np.random.Generator
    ) -> tuple[Array, Array, list[Array]]:
        """Redraw the block in x. Returns the points, the joint logp, and who took each step."""
        chains, chosen, accepted = np.arange(len(x)), np.zeros(len(x), dtype=int), []
        points = now[:, None].repeat(1 + move.steps if move else 1, axis=1)
        if move:
            proposed = move.proposal.draw_points(rng, len(x) * move.steps)
            points[:, 1:, move.coordinates] = proposed.reshape(len(x), move.steps, -1)
        logp, conditional = self.model.at(block, block.hold(x), points)
        noise = rng.standard_normal((len(x), block.noise_size))
        if self.persistence:
            noise *= (1 - self.persistence**2) ** 0.5
            noise += self.persistence * block.uncolour(conditional.pick(), x)
        if move:
            moved = points[..., move.coordinates].reshape(logp.size, -1)
            weights = logp - move.proposal.log_density(moved).reshape(logp.shape)
            for step, slack in enumerate(rng.standard_exponential((move.steps, len(x))), 1):
                accepted.append(weights[:, step] + slack > weights[chains, chosen])
                chosen[accepted[-1]] = step
        picked = conditional.pick(chosen)
        x[:, block.unknowns] = block.colour(picked, noise)
        joint = logp[chains, chosen] + block.log_density(picked, noise)
        return points[chains, chosen], joint, accepted
