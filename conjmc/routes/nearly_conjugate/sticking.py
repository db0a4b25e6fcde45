"""Judges a finished run by where its chains stuck."""

import numpy as np

from conjmc import limits
from conjmc.mcmc.search.conflicts import top_priors
from conjmc.mcmc.stream import Chunk
from conjmc.routes.nearly_conjugate.far_scales import CLOSED, outer_draws, outer_reach
from conjmc.routes.nearly_conjugate.guide import PoorGuide
from conjmc.routes.nearly_conjugate.joint import Joint
from conjmc.routes.nearly_conjugate.warm_up import DIVERGENT_SHARE, POINTS

_PRIOR_FALL = 4.0  # in log density, over one standard deviation
_STICKY = 0.22  # of the usual acceptance rate; below it, simulated models lost over 1% of the mass
_MOST_REACH = 1.6  # times the usual; above it, simulated models lost up to 30% of the mass


def require_free(joint: Joint, chunk: Chunk, time: float) -> None:
    """Refuse chains that were stuck, or that often met what cannot be computed."""
    stats = chunk.stats
    stuck = np.mean(stats["idle"] > 30 + 15 * time)
    if stuck > 0.002 or stats["divergent_share"].mean() > 4 * DIVERGENT_SHARE:
        raise PoorGuide("Some chains stick where the Gaussian model is a poor guide to {}")
    if np.mean(stats.get("undefined_share", 0)) > 5 * limits.MAX_UNDEFINED_SHARE:
        raise PoorGuide("Rounding hides the density of {} where it may have mass")
    require_open_tails(joint, chunk)


def require_open_tails(joint: Joint, chunk: Chunk) -> None:
    """Refuse draws of a hyperparameter that stick at one end, unless its prior ends there too.

    What is hard to leave is as hard to enter, so no diagnostic would show the mass beyond. Binary
    data may say little against a huge spread of effects, though the Gaussian model does. With few
    groups the draws need not stick, but their noise lies far out under every guide.
    """
    if "scale_acceptance_rate" not in chunk.stats:
        return
    rates, reach = (chunk.stats[name].ravel() for name in ("scale_acceptance_rate", "reach"))
    points = chunk.draws[POINTS].reshape(len(rates), -1)
    if outer_reach(points, reach).max() > _MOST_REACH:
        raise PoorGuide(CLOSED)
    for sign, outer in zip((-1, 1), outer_draws(points), strict=True):
        for axis in np.flatnonzero(rates[outer].mean(0) < _STICKY * rates.mean()):
            ends = np.tile(points[outer[:, axis]].mean(0), (2, 1))
            ends[1, axis] += sign * points[:, axis].std()
            priors = top_priors(joint.marginal, ends)
            if not priors[0] - priors[1] > _PRIOR_FALL:
                raise PoorGuide(CLOSED)
