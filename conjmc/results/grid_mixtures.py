"""Mixes distributions over quadrature grids, refined as far as moments and smoothness need."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.eliminate.marginal import Evaluation
from conjmc.eliminate.remainder import Case
from conjmc.families.base import Frozen
from conjmc.families.hurdle import Hurdle
from conjmc.families.mixture import Mixture, Nodes
from conjmc.numerics.arrays import Array, Shape
from conjmc.routes.quadrature.far_modes import FarRegion, with_far_modes
from conjmc.routes.quadrature.grid import Grid, OverBudget, fill, to_points
from conjmc.routes.quadrature.integration import Quadrature, Region

type _Component = Callable[[Case, Evaluation], tuple[Frozen, Shape, bool]]

_DEPTH = 30.0
_MOST_NODES = 400_000
_LARGEST_JUMP, _BUMPY_SHARE = 1.7, 0.02
_SHELLS = (12.0, 22.0)  # nodes are grouped by depth, so that a cdf can skip the lightest


@dataclass(frozen=True)
class QuadratureRule:
    """Grids that cover a part's posterior, with their shares of its mass."""

    quadrature: Quadrature
    grids: Sequence[tuple[Region, Grid]]

    @functools.cached_property
    def shares(self) -> Array:
        return np.asarray(scipy.special.softmax([grid.log_mass for _, grid in self.grids]))

    def refined(self, wanted: Array) -> "QuadratureRule":
        """With each axis's spacing times `wanted`, or as near to that as the number of nodes
        allows, and the tails followed far down."""
        grids = []
        for (region, grid), ratio in zip(self.grids, wanted, strict=True):
            if len(grid.spacing):
                depth = max(grid.depth, _DEPTH)
                growth = _MOST_NODES / grid.significant(depth).sum()
                if growth * ratio.prod() < 1:
                    if growth < 4:
                        raise OverBudget
                    ratio = ratio ** (np.log(2 / growth) / np.log(ratio.prod()))
                parts = np.where(ratio == 1, 1, (1 / ratio).astype(int) + 1)
                seeds = grid.subdivided(depth, parts)
                spacing = grid.spacing * ratio
                grid = fill(region.log_density, grid.mode, spacing, seeds, depth, _MOST_NODES)
            grids.append((region, grid))
        return QuadratureRule(self.quadrature, grids)

    def states(self, size: int) -> Iterator[tuple[Nodes, Case, Evaluation, int, Array]]:
        """The model at the nodes, in chunks that allow for `size` more numbers a node.

        Also yields which grid they are on, and their places in it.
        """
        for which, ((region, grid), share) in enumerate(zip(self.grids, self.shares, strict=True)):
            depths = grid.log_weights.max() - grid.log_weights
            shells = np.digitize(depths, _SHELLS)
            depths = np.maximum(depths - max(grid.depth - _DEPTH, 0), 0)  # below its lowest mode
            shells[(depths >= _DEPTH) | (share == 0)] = -1
            for shell in range(len(_SHELLS) + 1):
                members = np.flatnonzero(shells == shell)
                for chunk in region.case.marginal.chunks(len(members), size, limits.CHUNK_DENSE):
                    places = members[chunk]
                    nodes = Nodes(share * grid.weights[places], depths[places])
                    state = region.case.marginal.at(to_points(grid.mode, grid.t[places])[0])
                    yield nodes, region.case, state, which, places


def deep_rule(quadrature: Quadrature) -> QuadratureRule:
    rule = QuadratureRule(quadrature, quadrature.region_grids)
    try:
        rule = rule.refined(np.ones((len(rule.grids), quadrature.marginalised.dimension)))
    except OverBudget:
        return rule
    return QuadratureRule(quadrature, with_far_modes(quadrature, rule.grids, _DEPTH))


def mix(rule: QuadratureRule, size: int, component: _Component) -> Mixture:
    """Average a distribution over the remainder.

    `component` gives it at a batch of nodes, with its shape and whether it is of vectors. If it
    moves by more than its sd from node to node, the sum would be bumpy; the nodes are
    then brought closer, as far as their number allows.
    """
    for _ in range(4):
        parts, jumps = [], np.zeros((len(rule.grids), rule.quadrature.marginalised.dimension))
        for nodes, case, state, which, places in rule.states(size):
            frozen, shape, vector = component(case, state)
            parts.append((nodes, frozen))
            region, grid = rule.grids[which]
            if not isinstance(region, FarRegion) and grid.significant(3)[places].any():
                density = frozen.positive if isinstance(frozen, Hurdle) else frozen
                jumps[which] = np.maximum(jumps[which], _largest_jumps(grid, places, density))
        if jumps.max(initial=0) <= _LARGEST_JUMP:
            break
        try:
            rule = rule.refined(1 / np.clip(jumps / (0.85 * _LARGEST_JUMP), 1, 10))
        except OverBudget:
            break
    return Mixture(parts, shape, vector)


def _largest_jumps(grid: Grid, places: Array, frozen: Frozen) -> Array:
    """How far the worst element's mean moves between neighbouring nodes along each axis, in sds.

    The nodes that move most are left out, up to a small weight: in the neck of a funnel the sd
    shrinks without end, and no spacing would do.
    """
    with np.errstate(all="ignore"):
        mean, sd = (np.reshape(x, (len(places), -1)) for x in (frozen.mean(), frozen.std()))
        largest = np.zeros(len(grid.spacing))
        for axis, ahead in enumerate(grid.beside[:, 1, places]):
            there = np.minimum(np.searchsorted(places, ahead), len(places) - 1)
            paired = places[there] == ahead
            weights = grid.weights[places] * paired
            moves = np.abs(mean[there] - mean) / np.maximum(sd, sd[there])
            if paired.any() and moves.size:
                moves = np.nan_to_num(moves, posinf=0)
                typical = np.quantile(
                    moves, 1 - _BUMPY_SHARE, axis=0, weights=weights, method="inverted_cdf"
                )
                largest[axis] = typical.max()
    return largest
