"""Whether a prior, which may be an earlier posterior, reaches invalid values."""

import functools
from collections.abc import Mapping, Set

import numpy as np

from conjmc import limits
from conjmc.eliminate.remainder import all_shapes
from conjmc.graph.density.coordinates import Coordinates
from conjmc.graph.density.cut_off import why_cut_off
from conjmc.graph.density.forward import can_draw
from conjmc.graph.model import ModelGraph
from conjmc.mcmc.stream import lengths
from conjmc.numerics.arrays import Array, Shape
from conjmc.plan import Plan, plan_without_sampling


def why_prior_is_cut_off(plan: Plan) -> str:
    """A conjugate prior is valid for its children throughout, so only a remainder can be."""
    if plan.needs_sampler:
        graph = plan.split
        parents = set[str]().union(*(variable.parents for variable in graph.variables.values()))
        remainder = parents.difference(*(part.integrated for part in plan.parts))
        return _why(graph, remainder, _any_point(graph, plan.context.shapes))
    parts = (quadrature.marginalised for quadrature in plan.quadratures)
    return next(filter(None, (_why(x.graph, x.remainder, plan.any_point) for x in parts)), "")


@np.errstate(all="ignore")
def _any_point(graph: ModelGraph, known: Mapping[str, Shape]) -> dict[str, Array]:
    """A value of each free variable, for where the posterior is not at hand to give one."""
    shapes = all_shapes(graph, known)
    discrete = {v.name: np.ones(shapes[v.name], dtype=int) for v in graph.free if v.discrete}
    continuous = [variable.name for variable in graph.free if not variable.discrete]
    coordinates = Coordinates(graph.observing(discrete), continuous, shapes)
    return discrete | {k: x[0, ...] for k, x in coordinates.values(coordinates.any_point).items()}


def _why(graph: ModelGraph, remainder: Set[str], point: Mapping[str, Array]) -> str:
    """An earlier posterior is slow to draw from, so its old prior answers where that is valid."""
    carried = [graph.variables[name] for name in remainder & graph.carried.names]
    reason = why_cut_off(graph, remainder, point)
    if carried and (reason or not all(can_draw(variable, graph) for variable in carried)):
        draw = functools.partial(_draw, graph.restricted(graph.carried.names))
        return why_cut_off(graph, remainder, point, draw)
    return reason


def _draw(graph: ModelGraph, names: Set[str], count: int) -> dict[str, Array]:
    plan, rng = plan_without_sampling(graph), np.random.default_rng(0)
    size = sum(values.size for values in plan.any_point.values())
    chunks = (plan.draw(rng, length) for length in lengths(count, limits.CHUNK_DENSE // size + 1))
    kept = [{name: chunk[name] for name in names} for chunk in chunks]
    return {name: np.concatenate([chunk[name] for chunk in kept]) for name in names}
