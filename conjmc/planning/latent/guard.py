"""Checks the Gibbs sampler's conditionals against PyMC's own log density."""

import itertools

import numpy as np

from conjmc.arrays import Array
from conjmc.errors import Refused
from conjmc.factors.conditionals import Conditionals
from conjmc.planning.guard import log_joint, tolerance
from conjmc.planning.latent.part import LatentPart


def check_conditionals(part: LatentPart, loadings: Array, u: Array) -> None:
    """Redraw each block in turn; PyMC's density must change as the block's conditional does."""
    model, rng = part.model, np.random.default_rng(0)
    given, loadings, u = Conditionals(model, model.table), loadings[None], u[None]
    score_noise = rng.standard_normal((2, 1, len(model.table.values), model.latent))
    loading_noise = rng.standard_normal((2, *loadings.shape)) * model.free
    first, scores = (given.scores(loadings, u, noise) for noise in score_noise)
    design = given.with_fixed(scores)
    second, third = (given.loadings(design, u, noise) for noise in loading_noise)
    squares = given.squares(design, third)
    later = part.prior.update(u, model.tallies, squares, rng) if model.unknowns > 1 else u
    before, after = (
        part.prior.log_conditional(np.log(x[:, 1:]), model.tallies, squares).sum()
        for x in (u, later)
    )

    def pymc(loadings: Array, u: Array, scores: Array) -> tuple[float, float]:
        point = part.variables(loadings, u, scores, np.random.default_rng(0))
        log_density, size = log_joint(part.graph, {name: x[0, ...] for name, x in point.items()})
        return log_density + part.log_correction(u[0], scores[0]), size

    states = [
        (loadings, u, first),
        (loadings, u, scores),
        (second, u, scores),
        (third, u, scores),
        (third, later, scores),
    ]
    heights, sizes = zip(*itertools.starmap(pymc, states), strict=True)
    gaps = {
        "scores": heights[1] - heights[0] - _noise_change(score_noise),
        "loadings": heights[3] - heights[2] - _noise_change(loading_noise),
        "precisions": heights[4] - heights[3] - (after - before),
    }
    # Data at a large offset leaves each residual with fewer digits.
    digits = np.finfo(float).eps * np.sqrt(
        np.einsum("nd,nd->d", model.table.values, model.table.values) @ model.noise.at(u)[0]
    )
    for block, gap in gaps.items():
        if not abs(gap) <= tolerance(max(sizes)) + 256 * digits:
            names = [variable.name for variable in part.graph.free]
            raise Refused(
                names,
                f"The conditional of the {block} differs from PyMC's log density "
                f"by {gap:.3g}, so it is not used",
            )


def _noise_change(noise: Array) -> float:
    return float(np.sum(noise[0] ** 2) - np.sum(noise[1] ** 2)) / 2
