"""Proofs that a posterior is improper, made before any search so that rounding cannot sway them.

Each is sufficient, and none is necessary: what is not shown improper goes on to its solver.
"""

import contextlib

import numpy as np

from conjmc.forms.base import Unsupported
from conjmc.graph.distributions import is_builtin
from conjmc.graph.model import ModelGraph
from conjmc.graph.products import free_ancestors
from conjmc.linking import connected
from conjmc.planning.improper.exact_fit import check_exact_fit, scale_of
from conjmc.planning.improper.flat import check_flat
from conjmc.planning.improper.linear import MOST_ENTRIES
from conjmc.planning.improper.regression import LOCATION_SCALE
from conjmc.planning.plan import Plan
from conjmc.planning.remainder import all_shapes


def check_algebraically(plan: Plan) -> None:
    """Raise `ImproperError` if that can be shown."""
    graph = plan.graph
    solved = set(plan.closed_form.forms).union(*(p.graph.variables for p in plan.latent))
    integrated = solved.union(*(part.integrated for part in plan.parts))
    # A closed form finds Flat ridges itself, and a proper conjugate prior keeps a scale from 0.
    flat = [v for v in graph.free if v.kind == "Flat" and v.name not in plan.closed_form.forms]
    scales = {v.name for v in graph.free if v.name not in integrated or v.kind == "HalfFlat"}
    outcomes = [
        v
        for v in graph.variables.values()
        if v.observed
        and v.kind in LOCATION_SCALE
        and v.parents & scales
        and free_ancestors(graph, [scale_of(v)]) & scales
    ]
    if graph.unreadable or not (flat or outcomes):
        return
    drawn = {variable.name for variable in plan.forward}
    links = [{v.name, *v.parents} for v in graph.variables.values() if v.name not in drawn]
    links += [{name, *potential.parents} for name, potential in graph.potentials.items()]
    for names in connected(links):
        part = graph.restricted(names)
        for check, variables in ((check_exact_fit, outcomes), (check_flat, flat)):
            own = [variable for variable in variables if variable.name in names]
            if own and _is_readable(part):
                with (
                    contextlib.suppress(Unsupported, NotImplementedError),
                    np.errstate(all="ignore"),
                ):
                    check(part, all_shapes(part, plan.shapes), own)


def _is_readable(graph: ModelGraph) -> bool:
    return graph.input_size <= MOST_ENTRIES and all(
        not v.obstacle and v.node is not None and (v.distribution or is_builtin(v.node.op))
        for v in graph.variables.values()
    )
