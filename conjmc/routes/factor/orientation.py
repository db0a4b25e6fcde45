"""A factor model's arbitrary orientation: random ones, and what can be compared in any."""

from collections.abc import Mapping

import numpy as np

from conjmc.graph.density.forward import compute_deterministics
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.invariants import Selection
from conjmc.routes.factor.read.component import FactorComponent

_COLUMNS = 100


def oriented_names(part: FactorComponent, graph: ModelGraph) -> set[str]:
    """The variables and Deterministics that change when components are rotated or reordered."""
    model, rng = part.model, np.random.default_rng(0)
    loadings = np.where(model.free, rng.standard_normal(model.free.shape), model.centre)[None]
    scores = rng.standard_normal((1, *part.places.scores.shape))
    tau = np.append(1, rng.uniform(0.5, 2, model.unknowns - 1))[None]
    size = model.free.shape[1]
    rotations = [random_rotations(model.blocks, size, 1, rng)]
    # Half the random rotations of a lone component leave it as it is, so reflect each block too.
    rotations += [np.diag(np.where(np.arange(size) == b[0], -1.0, 1.0))[None] for b in model.blocks]
    other_tau = tau.copy()
    other_tau[:, _by_component(part)] *= 2
    states = [(loadings, tau, scores)] + [
        (loadings @ turn, other_tau, scores @ turn[:, : model.latent, : model.latent])
        for turn in rotations
    ]
    draws = [part.variables(*state, np.random.default_rng(0)) for state in states]
    reach = {name: free_ancestors(graph, [x]) for name, x in graph.deterministics.items()}
    inside = [name for name, used in reach.items() if used <= draws[0].keys()]
    first, *others = (x | compute_deterministics(graph, inside, x, 1) for x in draws)
    changed = {
        name
        for name in first
        if not all(np.allclose(first[name], other[name], equal_nan=True) for other in others)
    }
    return changed | {name for name in reach.keys() - inside if reach[name] & changed}


def _by_component(part: FactorComponent) -> Array:
    """The precisions that belong to some components of a block, and not to the others."""
    model, found = part.model, [np.empty(0, dtype=int)]
    for block in model.blocks:
        indices = np.vstack([model.score_prior.index[block], model.loading_prior.index[:, block]])
        found.append(indices[np.ptp(indices, axis=1) > 0].ravel())
    return np.setdiff1d(np.concatenate(found), 0)


def implied_moments(part: FactorComponent, draws: Mapping[str, Array]) -> dict[str, Array]:
    """Variances and covariances that the loadings imply, if `draws` has what they need."""
    names = part.owners(part.places.loadings) | {v.name for v in part.reading.scales}
    if not names <= draws.keys():
        return {}
    loadings, tau = part.arrays({name: draws[name] for name in names})
    values = Selection.of(part.model, _COLUMNS).implied(loadings, tau)
    return {f"implied_{name}": values[name] for name in ("common_variance", "covariance")}


def random_rotations(sets: list[Array], size: int, count: int, rng: np.random.Generator) -> Array:
    """Matrices (count, size, size), each uniformly orthogonal within each set of components."""
    rotations = np.tile(np.eye(size), (count, 1, 1))
    for members in sets:
        basis, triangle = np.linalg.qr(rng.standard_normal((count, len(members), len(members))))
        signs = np.sign(np.diagonal(triangle, axis1=1, axis2=2))
        rotations[:, members[:, None], members] = basis * signs[:, None]
    return rotations
