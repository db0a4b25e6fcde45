"""The log evidence, by annealed importance sampling from the Gaussian model to the true one."""

import math
from collections.abc import Set

import numpy as np

from conjmc.mcmc.importance import Estimate, log_mean_weight
from conjmc.numerics.arrays import Array, spans
from conjmc.numerics.parallel import in_chunks
from conjmc.routes.nearly_conjugate.kernel import Correction, State
from conjmc.routes.nearly_conjugate.warm_up import Tuned, is_cheap

_STAGES_PER_VARIANCE = 6  # of the excess, which leaves the log weights a variance of about 0.3
_SPARE_STAGES = 24


def log_evidence(tuned: Tuned, names: Set[str], rng: np.random.Generator) -> Estimate:
    kernel, joint = tuned.kernel, tuned.kernel.guide.joint
    count = 256 if is_cheap(joint) else 32
    spread = 0.0
    for state in tuned.groups:  # from a turn with no kicks, the change in the excess
        _, errors = Correction(kernel.guide, 0, None).turn(state, rng)
        spread = max(spread, float(np.median(np.minimum(np.abs(errors), 1e3))))
    # A variance beyond the field's size is from draws that overshoot a cliff, and have no weight.
    stages = min(math.ceil(_STAGES_PER_VARIANCE * spread**2), _SPARE_STAGES + joint.size)
    kernel = Correction(kernel.guide, max(kernel.steps, 1), kernel.proposal)

    def batch(task: tuple[slice, np.random.Generator]) -> Array:
        with np.errstate(all="ignore"):
            return _log_weights(kernel, stages, task[0].stop - task[0].start, task[1])

    def log_weights(total: int) -> Array:
        pieces = list(spans(total, count))
        return np.concatenate(
            in_chunks(batch, list(zip(pieces, rng.spawn(len(pieces)), strict=True)))
        )

    work = (joint.work + joint.whitener.work) * (1 + (stages - 1) * (2 * kernel.steps + 1))
    return log_mean_weight(log_weights, names, work + joint.factor_work * bool(joint.dimension))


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
    # A formula is NaN where its parameters are invalid, as cutpoints out of order are.
    return np.where(np.isnan(total) & np.isfinite(state.x).all(0), -np.inf, total)
