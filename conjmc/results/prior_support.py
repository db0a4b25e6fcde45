"""Whether a prior, which may be an earlier posterior, reaches invalid values."""

import functools
from collections.abc import Mapping, Set

import numpy as np

from conjmc import limits
from conjmc.eliminate.remainder import Marginalised
from conjmc.graph.density.cut_off import why_cut_off
from conjmc.graph.density.forward import can_draw
from conjmc.graph.model import ModelGraph
from conjmc.mcmc.stream import lengths
from conjmc.numerics.arrays import Array
from conjmc.plan import Plan, plan_without_sampling


def why_prior_is_cut_off(plan: Plan) -> str:
    """A conjugate prior is valid for its children throughout, so only a remainder can be."""
    reasons = (_why(quadrature.marginalised, plan.any_point) for quadrature in plan.quadratures)
    return next(filter(None, reasons), "")


def _why(part: Marginalised, point: Mapping[str, Array]) -> str:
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
    chunks = (plan.draw(rng, length) for length in lengths(count, limits.CHUNK_DENSE // size + 1))
    kept = [{name: chunk[name] for name in names} for chunk in chunks]
    return {name: np.concatenate([chunk[name] for chunk in kept]) for name in names}
