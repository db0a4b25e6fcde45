"""Whether a part's prior, which may be an earlier posterior, reaches invalid values."""

import functools
from collections.abc import Mapping, Set

import numpy as np

from conjmc import limits
from conjmc.eliminate.remainder import Marginalised
from conjmc.graph.density.cut_off import why_cut_off
from conjmc.graph.density.forward import can_draw
from conjmc.graph.model import ModelGraph
from conjmc.numerics.arrays import Array, spans
from conjmc.plan import plan_without_sampling


def why_part_is_cut_off(part: Marginalised, point: Mapping[str, Array]) -> str:
    """An earlier posterior is slow to draw from, so its old prior answers where that is valid."""
    graph = part.graph
    carried = [graph.variables[name] for name in part.remainder & graph.carried.names]
    reason = why_cut_off(graph, part.remainder, point)
    if carried and (reason or not all(can_draw(variable, graph) for variable in carried)):
        draw = functools.partial(_draw, graph.restricted(graph.carried.names))
        return why_cut_off(graph, part.remainder, point, draw)
    return reason


def _draw(graph: ModelGraph, names: Set[str], count: int) -> dict[str, Array]:
    plan, rng = plan_without_sampling(graph), np.random.default_rng(0)
    size = sum(values.size for values in plan.any_point.values())
    pieces = (
        plan.draw(rng, x.stop - x.start) for x in spans(count, limits.CHUNK_DENSE // size + 1)
    )
    kept = [{name: piece[name] for name in names} for piece in pieces]
    return {name: np.concatenate([piece[name] for piece in kept]) for name in names}
