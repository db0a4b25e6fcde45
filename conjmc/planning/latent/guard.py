"""Checks the Gibbs sampler's conditionals against PyMC's own log density."""

import numpy as np

from conjmc.arrays import Array
from conjmc.errors import Refused, quoted
from conjmc.factors.conditionals import Conditionals
from conjmc.planning.guard import LARGE, log_joint, tolerance
from conjmc.planning.latent.part import LatentPart


def check_conditionals(part: LatentPart, loadings: Array, u: Array) -> None:
    """Redraw each block in turn; PyMC's density must change as the block's conditional does.

    On a large table the three changes are checked as one.
    """
    model, rng = part.model, np.random.default_rng(0)
    given, loadings, u = Conditionals(model, model.table), loadings[None], u[None]
    score_noise = rng.standard_normal((2, 1, len(model.table.values), model.latent))
    loading_noise = rng.standard_normal((2, *loadings.shape)) * model.free
    first, scores = (given.scores(loadings, u, noise) for noise in score_noise)
    design = given.with_fixed(scores)
    second, third = (given.loadings(design, u, noise) for noise in loading_noise)
    squares = given.squares(design, third)
    later = part.prior.update(u, model.tallies, squares, rng) if model.unknowns > 1 else u
    before, after = (part.prior.log_conditional(np.log(x[:, 1:]), model.tallies, squares).sum() for x in (u, later))

    def pymc(loadings: Array, u: Array, scores: Array) -> tuple[float, float]:
        point = part.variables(loadings, u, scores, np.random.default_rng(0))
        log_density, size = log_joint(part.graph, {name: x[0, ...] for name, x in point.items()})
        return log_density + part.log_correction(u[0], scores[0]), size

    changes = {
        "scores": ((loadings, u, first), (loadings, u, scores), _noise_change(score_noise)),
        "loadings": ((second, u, scores), (third, u, scores), _noise_change(loading_noise)),
        "precisions": ((third, u, scores), (third, later, scores), after - before),
    }
    for block, (start, end, expected) in changes.items():
        (one, size), (other, _) = pymc(*start), pymc(*end)
        if not abs(gap := other - one - expected) <= tolerance(size):
            names = [variable.name for variable in part.graph.free]
            raise Refused(names, f"The conditional of the {block} differs from PyMC's log density by {gap:.3g}, so it is not used")


def _noise_change(noise: Array) -> float:
    return float(np.sum(noise[0] ** 2) - np.sum(noise[1] ** 2)) / 2
