"""Proofs that a posterior is improper, made before any search so that rounding cannot sway them.

Each is sufficient, and none is necessary: what is not shown improper goes on to its solver.
"""

import contextlib
from collections.abc import Mapping, Sequence, Set

import numpy as np

from conjmc.eliminate.improper.concentration import SHAPED, check_concentration
from conjmc.eliminate.improper.covariance import check_collinear
from conjmc.eliminate.improper.exact_fit import check_exact_fit, outcomes_of, scale_of
from conjmc.eliminate.improper.flat import check_flat
from conjmc.eliminate.improper.linear import MOST_ENTRIES, Linear
from conjmc.eliminate.remainder import all_shapes
from conjmc.forms.base import Unsupported
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.distributions import is_builtin
from conjmc.graph.model import ModelGraph, Variable
from conjmc.numerics.arrays import Shape
from conjmc.numerics.linking import connected


def check_algebraically(
    graph: ModelGraph,
    shapes: Mapping[str, Shape],
    integrated: Set[str],
    conjugate: Set[str],
    drawn: Set[str],
) -> None:
    """Raise `ImproperError` if that can be shown.

    The sets have the variables that are integrated out, that are conjugate given the rest, and
    that are drawn forward.
    """
    # A closed form finds Flat ridges itself, and a proper conjugate prior keeps a scale from 0.
    flat = [v for v in graph.free if v.kind == "Flat"]
    flat = [] if all(v.name in integrated for v in flat) else flat
    scales = {v.name for v in graph.free if v.name not in conjugate or v.kind == "HalfFlat"}
    outcomes = []
    for variable in graph.variables.values():
        if variable.observed and variable.parents & scales:
            terms = outcomes_of(graph, variable)
            outcomes += terms if free_ancestors(graph, map(scale_of, terms)) & scales else []
            outcomes += [variable] if variable.kind in SHAPED else []
    if not (flat or outcomes):
        return
    links = [{v.name, *v.parents} for v in graph.variables.values() if v.name not in drawn]
    links += [{name, *potential.parents} for name, potential in graph.potentials.items()]
    for names in connected(links):
        component = graph.restricted(names)
        its_outcomes, its_flat = ([v for v in vs if v.name in names] for vs in (outcomes, flat))
        if (its_outcomes or its_flat) and _is_readable(component):
            with _unless_unsupported(), np.errstate(all="ignore"):
                linear = Linear(component, all_shapes(component, shapes), {})
                if not any(variable.discrete for variable in component.free):
                    _check_scales(linear, its_outcomes)
                check_flat(linear, its_flat)


def _check_scales(linear: Linear, outcomes: Sequence[Variable]) -> None:
    with _unless_unsupported():
        check_exact_fit(linear, [v for v in outcomes if v.kind not in SHAPED])
    with _unless_unsupported():
        check_concentration(linear, [v for v in outcomes if v.kind in SHAPED])
    for outcome in outcomes:
        # The density of a time series' other term would be left out.
        if outcome.kind == "MvNormal" == linear.graph.variables[outcome.name].kind:
            with _unless_unsupported():
                check_collinear(linear, outcome)


def _unless_unsupported() -> contextlib.suppress:
    return contextlib.suppress(Unsupported, NotImplementedError, np.linalg.LinAlgError)


def _is_readable(graph: ModelGraph) -> bool:
    return graph.input_size <= MOST_ENTRIES and all(
        not v.obstacle and v.node is not None and (v.distribution or is_builtin(v.node.op))
        for v in graph.variables.values()
    )
