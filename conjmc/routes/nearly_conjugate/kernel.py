"""The moves that correct the Gaussian model. Each has an accept step, so draws are exact.

The state is the hyperparameters and the noise u that the Gaussian model turns into the field. If
that model were true, u would be standard normal. The *excess* is the rest of its log density.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from conjmc.gaussian.whitening import Whitening
from conjmc.mcmc.kernels.base import ChainState, Info, Kernel
from conjmc.mcmc.kernels.metropolis import accepts
from conjmc.mcmc.proposal import Blend
from conjmc.numerics.arrays import Array, spans
from conjmc.routes.nearly_conjugate.guide import Guide
from conjmc.routes.nearly_conjugate.joint import Hyper
from conjmc.routes.nearly_conjugate.jumps import Jump
from conjmc.routes.nearly_conjugate.tails import LEAP, Leap, axes

_TURN = 0.5 * np.pi, 0.7 * np.pi  # past a quarter, to make up for the rejections
_SHORT_SHARE = 0.08  # of the turns are far shorter, which frees a chain where the density is steep
_DIVERGENT = 50  # an error in the energy
_WALK = 1.5, 0.7  # in standard deviations
_MOST_LEAPS = 3  # in a step
_POOLED_ELEMENTS, _MOST_POOLED = 2**17, 16


@dataclass(frozen=True)
class State(ChainState):
    """Unlike other states, it has the chains on the last axis.

    `logp` is the joint density at the field `x`. `idle` counts the steps since each move was last
    accepted.
    """

    hyper: Hyper
    gaussian: Whitening
    u: Array
    x: Array
    logp: Array
    idle: Array
    log_proposal: Array
    proposals: Iterator[tuple[Hyper, Array]] | None = None

    @classmethod
    def at(cls, guide: Guide, hyper: Hyper, u: Array) -> "State":
        gaussian, zeros = guide.given(hyper), np.zeros((2, u.shape[1]))
        x = gaussian.colour(gaussian.centre + u)
        return cls(hyper, gaussian, u, x, guide.joint.logp(x, hyper), zeros, zeros[0])

    @property
    def excess(self) -> Array:
        return np.asarray(self.logp + np.einsum("ns,ns->s", self.u, self.u) / 2)


@dataclass(frozen=True)
class Correction(Kernel[State]):
    """Any `jumps`, a turn of u in so many `steps`, and a proposal of the hyperparameters.

    An element of u whose spread is wider than the Gaussian's may turn at greater `speeds`, which
    is to give it a smaller mass. A `loose` guide fits where a scale is huge, and gets moves too.
    """

    guide: Guide
    steps: int
    proposal: Blend | None
    long_tailed: tuple[int, ...] = ()
    jumps: Sequence[Jump | Leap] = ()
    speeds: Array | None = None
    loose: Guide | None = None

    def init(self, state: State, rng: np.random.Generator) -> State:
        if self.proposal is None:
            return state
        proposals = self._proposals(self.proposal, len(state.logp), rng.spawn(1)[0])
        log_proposal = self.proposal.log_density(state.hyper.points.T)
        return replace(state, log_proposal=log_proposal, proposals=proposals)

    def step(self, state: State, rng: np.random.Generator) -> tuple[State, Info]:
        for jump in self.jumps:
            change, gain = jump(state.x, state.hyper, rng)
            if change.any():
                u = state.u + state.gaussian.uncolour(change)
                state = replace(state, u=u, x=state.x + change, logp=state.logp + gain)
        state, error = self.turn(state, rng)
        info = {"acceptance_rate": np.exp(-np.maximum(error, 0))}
        info["divergent_share"] = 1.0 * (error > _DIVERGENT)
        for _ in range(min(len(self.long_tailed), _MOST_LEAPS)):
            state = self._leap(state, rng)
        if self.proposal:
            state, gain = self._propose(state, rng)
            info["undefined_share"], reach = 1.0 * np.isnan(gain), np.full(len(gain), np.inf)
            if self.loose:
                walked, walk_gain = self._walk(self.loose, state, rng)
                state, gain = self._under(self.guide, walked), np.fmax(gain, walk_gain)
                state = replace(state, log_proposal=self.proposal.log_density(state.hyper.points.T))
                reach = self._reach(walked)
            info["scale_acceptance_rate"] = np.exp(np.fmax(np.minimum(gain, 0), -np.inf))
            info["reach"] = np.fmin(reach, self._reach(state))
        return state, {**info, "idle": state.idle.max(0), "lp": state.logp}

    def turn(
        self, state: State, rng: np.random.Generator, power: float = 1.0
    ) -> tuple[State, Array]:
        """Hamiltonian Monte Carlo that follows the Gaussian exactly, and is kicked by the excess.

        The excess is multiplied by `power`. Returns the error in the energy too.
        """
        joint, gaussian, count = self.guide.joint, state.gaussian, len(state.logp)
        angle = rng.uniform(*_TURN, count)
        if self.steps:
            angle *= np.minimum(1, 0.1 + rng.random(count) / _SHORT_SHARE)
        # A point of the phase plane is a complex number, which a turn multiplies.
        momentum = rng.standard_normal(state.u.shape)
        phase, half = state.u + 1j * momentum, np.exp(-0.5j * angle / max(self.steps, 1))
        if self.speeds is not None:
            half, faster = np.tile(half, (joint.size, 1)), self.speeds > 1
            half[faster] = np.exp(-0.5j * np.outer(self.speeds[faster], angle / self.steps))
        before = _squares(phase)
        # The chord, not the arc: a constant force is then followed exactly, as after a jump.
        kick, whole = -2 * power * half.imag, half * half
        phase *= half
        for step in range(self.steps):
            x = gaussian.colour(gaussian.centre + phase.real)
            force = gaussian.whiten(joint.gradient(x, state.hyper))
            force += phase.real
            force *= kick
            phase.imag += force
            if step < self.steps - 1:
                phase *= whole
        phase *= half
        u = np.ascontiguousarray(phase.real)
        x = gaussian.colour(gaussian.centre + u)
        end = replace(state, u=u, x=x, logp=joint.logp(x, state.hyper))
        error = (_squares(phase) - before) / 2 - power * (end.excess - state.excess)
        error = np.where(np.isfinite(end.logp) & ~np.isnan(error), error, np.inf)
        rejected = error >= rng.standard_exponential(count)
        for new, old in ((u, state.u), (x, state.x), (end.logp, state.logp)):
            new[..., rejected] = old[..., rejected]
        return replace(end, idle=np.stack([(state.idle[0] + 1) * rejected, state.idle[1]])), error

    def _reach(self, state: State) -> Array:
        """Each chain's largest noise, but for that of the unknowns which a jump can bring back."""
        sizes, places = np.abs(state.u), self.guide.joint.whitener.pattern.place
        for jump in self.jumps:
            sizes[places[jump.lines.unknowns]] = 0
        return np.asarray(sizes.max(0))

    def _leap(self, state: State, rng: np.random.Generator) -> State:
        """An independent proposal for one of the `long_tailed` unknowns, which the rest follow."""
        gaussian, count = state.gaussian, len(state.logp)
        axis = axes(gaussian, rng.choice(self.long_tailed, count))
        old, new = np.einsum("ns,ns->s", axis, state.u), LEAP * rng.standard_cauchy(count)
        u = state.u + axis * (new - old)
        logp = self.guide.joint.logp(x := gaussian.colour(gaussian.centre + u), state.hyper)
        gain = logp - state.logp + np.log((LEAP**2 + new**2) / (LEAP**2 + old**2))
        taken = accepts(gain, rng)
        pairs = (u, state.u), (x, state.x), (logp, state.logp)
        u, x, logp = (np.where(taken, *pair) for pair in pairs)
        return replace(state, u=u, x=x, logp=logp)

    def _propose(self, state: State, rng: np.random.Generator) -> tuple[State, Array]:
        assert state.proposals is not None
        hyper, log_proposal = next(state.proposals)
        new = replace(State.at(self.guide, hyper, state.u), log_proposal=log_proposal)
        return _metropolis(state, new, rng)

    def _walk(self, loose: Guide, state: State, rng: np.random.Generator) -> tuple[State, Array]:
        """A turn, and random steps of the hyperparameters, in the noise of the `loose` guide."""
        idle, state = state.idle, self.turn(self._under(loose, state), rng)[0]
        state = replace(state, log_proposal=np.zeros(len(state.logp)))  # the steps are symmetric
        for length in _WALK:
            steps = length * loose.mode.root @ rng.standard_normal(state.hyper.points.shape)
            new = State.at(loose, loose.joint.hyper((state.hyper.points + steps).T), state.u)
            state, gain = _metropolis(state, new, rng)
        return replace(state, idle=np.minimum(idle, state.idle)), gain

    @staticmethod
    def _under(guide: Guide, state: State) -> State:
        """The same point, with the noise from which this guide makes it."""
        gaussian = guide.given(state.hyper)
        return replace(state, gaussian=gaussian, u=gaussian.uncolour(state.x) - gaussian.centre)

    def _proposals(
        self, proposal: Blend, count: int, rng: np.random.Generator
    ) -> Iterator[tuple[Hyper, Array]]:
        """Those of several steps are made at once, as a small batch is mostly overhead."""
        joint = self.guide.joint
        steps = int(np.clip(_POOLED_ELEMENTS // (count * joint.marginal.work + 1), 1, _MOST_POOLED))
        while True:
            points = proposal.draw_points(rng, steps * count)
            hyper, log_densities = joint.hyper(points), proposal.log_density(points)
            yield from ((hyper.take(x), log_densities[x]) for x in spans(len(points), count))


def _metropolis(state: State, new: State, rng: np.random.Generator) -> tuple[State, Array]:
    """Take or leave `new` hyperparameters at the same noise. Returns the log odds too."""
    gain = new.logp + new.gaussian.log_volume - new.log_proposal
    gain -= state.logp + state.gaussian.log_volume - state.log_proposal
    gain[np.isneginf(new.hyper.logp)] = -np.inf
    rejected = ~accepts(gain, rng)
    new.gaussian.overwrite(state.gaussian, rejected)
    return State(
        state.hyper.where(rejected, new.hyper),
        new.gaussian,
        state.u,
        np.where(rejected, state.x, new.x),
        np.where(rejected, state.logp, new.logp),
        np.stack([state.idle[0], (state.idle[1] + 1) * rejected]),
        np.where(rejected, state.log_proposal, new.log_proposal),
        state.proposals,
    ), gain


def _squares(phase: Array) -> Array:
    parts = phase.view(float)
    return np.asarray(np.einsum("ns,ns->s", parts, parts).reshape(-1, 2).sum(1))
