"""The log evidence, by annealed importance sampling from the Gaussian model to the true one.

Annealing seldom reaches a long tail or a second mode. So it weighs only the *bulk*, which the
Gaussian covers, and the chains say what share of the mass that is.
"""

import math
from collections.abc import Callable, Set
from dataclasses import replace

import numpy as np

from conjmc import limits
from conjmc.errors import numerical_refusal
from conjmc.mcmc.driver import Chains
from conjmc.mcmc.importance import Estimate, log_mean_weight
from conjmc.mcmc.stream import Chunk
from conjmc.numerics.arrays import Array, spans
from conjmc.numerics.parallel import in_chunks
from conjmc.routes.nearly_conjugate.kernel import Correction, State
from conjmc.routes.nearly_conjugate.sticking import require_open_tails
from conjmc.routes.nearly_conjugate.tails import axes
from conjmc.routes.nearly_conjugate.warm_up import POINTS, Tuned, is_cheap

_STAGES_PER_VARIANCE = 6  # of the excess, which leaves the log weights a variance of about 0.3
_SPARE_STAGES, _TRIAL_DRAWS = 24, 4000
_BULK = 2.0  # standard deviations along one axis, and more along each of many
_ROUND, _MOST_PASSES = 100, 20_000  # a chain's draws between two looks, and its most densities


def log_evidence(tuned: Tuned, names: Set[str], rng: np.random.Generator) -> Estimate:
    if tuned.kernel.proposal:  # annealing would miss whatever tail the chains cannot enter
        require_open_tails(tuned.kernel.guide.joint, _trial_run(tuned, rng))
    share = _log_share_of_bulk(tuned, rng)
    if not share.error < limits.MAX_EVIDENCE_ERROR:
        raise numerical_refusal(names, "Too much of the mass of {} is in long tails or other modes")
    log_weights, work = _annealing(tuned, rng)
    bulk = log_mean_weight(log_weights, names, work, share.error)
    return Estimate(bulk.value - share.value, bulk.error)


def _resumed(tuned: Tuned, draws: int, thin: int, rng: np.random.Generator) -> Chains[State]:
    """The chains of the warm-up, to be continued in chunks of so many draws."""
    groups = [tuned.kernel.init(state, rng) for state in tuned.groups]
    return Chains(tuned.kernel, groups, rng, draws * thin, thin=thin)


def _trial_run(tuned: Tuned, rng: np.random.Generator) -> Chunk:
    """About the run that `sample` makes by default, of the hyperparameters alone."""
    draws = _TRIAL_DRAWS // sum(len(state.logp) for state in tuned.groups)
    chains = _resumed(tuned, draws, math.ceil(tuned.time / 2), rng)
    chunks = chains.chunks(draws, lambda state: {POINTS: state.hyper.points.T})
    return Chunk.joined(list(chunks), axis=1)


def _in_bulk(kernel: Correction, state: State) -> Array:
    """Whether each chain is near the Gaussian, on the axes of the kernel's other moves."""
    places, count = kernel.guide.joint.whitener.pattern.place, len(state.logp)
    scores = [state.u[places[jump.lines.unknowns]] for jump in kernel.jumps]
    for unknown in kernel.long_tailed:
        scores.append(np.sum(axes(state.gaussian, np.full(count, unknown)) * state.u, axis=0))
    if kernel.loose:
        scores.append(state.u)
    squares = np.vstack([np.zeros(count), *scores]) ** 2
    return np.asarray(~np.any(squares > _BULK**2 + 2 * np.log(len(squares)), axis=0))


def _log_share_of_bulk(tuned: Tuned, rng: np.random.Generator) -> Estimate:
    kernel, thin = tuned.kernel, math.ceil(tuned.time)
    if not (kernel.jumps or kernel.long_tailed or kernel.loose):
        return Estimate(0.0)
    chains = _resumed(tuned, _ROUND, thin, rng)
    draws = _MOST_PASSES // (thin * (kernel.steps + 2))
    rounds = list[Array]()
    for _ in range(max(draws // _ROUND, 1)):
        chunks = chains.chunks(min(draws, _ROUND), lambda state: {"bulk": _in_bulk(kernel, state)})
        rounds.append(Chunk.joined(list(chunks), axis=1).draws["bulk"].mean(1))
        shares = np.mean(rounds, axis=0)
        error = shares.std() / shares.mean() / math.sqrt(len(shares))
        if not limits.MAX_EVIDENCE_ERROR / 2 < error < 4 * limits.MAX_EVIDENCE_ERROR:
            break
    return Estimate(np.log(shares.mean()), error)


def _annealing(tuned: Tuned, rng: np.random.Generator) -> tuple[Callable[[int], Array], float]:
    """A source of log weights for the bulk, and the work of each."""
    kernel, joint = tuned.kernel, tuned.kernel.guide.joint
    count = 256 if is_cheap(joint) else 32
    spread = 0.0
    for state in tuned.groups:  # from a turn with no kicks, the change in the excess
        _, errors = Correction(kernel.guide, 0, None).turn(state, rng)
        spread = max(spread, float(np.median(np.minimum(np.abs(errors), 1e3))))
    # A variance beyond the field's size is from draws that overshoot a cliff, and have no weight.
    stages = min(math.ceil(_STAGES_PER_VARIANCE * spread**2), _SPARE_STAGES + joint.size)
    kernel = replace(kernel, steps=max(kernel.steps, 1))

    def batch(task: tuple[slice, np.random.Generator]) -> Array:
        with np.errstate(all="ignore"):
            return _log_weights(kernel, stages, task[0].stop - task[0].start, task[1])

    def log_weights(total: int) -> Array:
        pieces = list(spans(total, count))
        return np.concatenate(
            in_chunks(batch, list(zip(pieces, rng.spawn(len(pieces)), strict=True)))
        )

    work = (joint.work + joint.whitener.work) * (1 + (stages - 1) * (2 * kernel.steps + 1))
    return log_weights, work + joint.factor_work * bool(joint.dimension)


def _log_weights(kernel: Correction, stages: int, count: int, rng: np.random.Generator) -> Array:
    joint, points, log_proposal = kernel.guide.joint, np.empty((count, 0)), np.zeros(count)
    if kernel.proposal:
        points = kernel.proposal.draw_points(rng, count)
        log_proposal = kernel.proposal.log_density(points)
    state = State.at(kernel.guide, joint.hyper(points), rng.standard_normal((joint.size, count)))
    total = state.gaussian.log_volume - log_proposal
    # Short steps first, where the excess is most uneven.
    powers = np.linspace(0, 1, max(stages, 1) + 1) ** 1.5
    for power, rise in zip(powers, np.diff(powers), strict=False):
        if power:
            state, _ = kernel.turn(state, rng, power)
        total = total + rise * state.excess
    total = np.where(_in_bulk(kernel, state), total, -np.inf)
    # A formula is NaN where its parameters are invalid, as cutpoints out of order are.
    return np.where(np.isnan(total) & np.isfinite(state.x).all(0), -np.inf, total)
