"""Decides whether a component is a regression or hierarchy with a link, and reads it if so."""

import math
from collections.abc import Mapping, Set

from conjmc import limits
from conjmc.eliminate import causes
from conjmc.eliminate.marginal import Marginal
from conjmc.errors import Kind, Refused, quoted
from conjmc.gaussian.cholesky import TooLarge
from conjmc.graph.density.coordinates import Coordinates, can_remain, may_have_atoms
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.likelihoods import is_zero_inflated, likelihood_of
from conjmc.graph.read.multimodality import phases
from conjmc.numerics.arrays import Shape
from conjmc.routes.affordable import require_affordable
from conjmc.routes.nearly_conjugate.joint import Joint
from conjmc.routes.nearly_conjugate.read.field import Field
from conjmc.routes.nearly_conjugate.read.roles import Roles, is_linear_gaussian, transform_of

_HEAVY_TAILED = ("StudentT", "Cauchy")


def is_candidate(graph: ModelGraph) -> bool:
    """A first look, at the kinds of the variables alone."""
    observed = [v for v in graph.variables.values() if v.observed and v.parents]
    return (
        not any(potential.parents for potential in graph.potentials.values())
        and not any(v.discrete or v.node is None for v in graph.free)
        and all(is_linear_gaussian(v) or likelihood_of(v.op) for v in observed)
        and not any(v.label == "Mixture" and not is_zero_inflated(v.node) for v in observed)
        and bool(observed)
    )


def has_link(graph: ModelGraph, field: Set[str]) -> bool:
    """Whether variables of either sign reach the data other than as the mean of a Normal."""
    signed = {name for name in field if _is_signed(graph.variables[name])}
    for variable in graph.variables.values():
        if variable.observed and not is_linear_gaussian(variable):
            is_normal = variable.kind in ("Normal", "LogNormal")
            symbols = [variable.parameters["sigma"]] if is_normal else variable.inputs
            if signed & free_ancestors(graph, symbols):
                return True
    return False


def field_of(graph: ModelGraph, shapes: Mapping[str, Shape]) -> Roles | None:
    """None if the model is left to routes that search harder for its modes."""
    roles = Roles(graph, shapes)
    field = roles.field
    is_robust = any(v.observed and v.kind in _HEAVY_TAILED for v in graph.variables.values())
    is_small = not roles.hyperparameters and roles.size(field) <= limits.MAX_STUDENT_T_REGRESSION
    is_small = is_small and graph.input_size <= limits.MAX_STUDENT_T_INPUTS
    if roles.bilinear or (is_robust and is_small) or free_ancestors(graph, phases(graph)):
        return None
    return roles if any(_is_signed(graph.variables[name]) for name in field) else None


def read(graph: ModelGraph, shapes: Mapping[str, Shape], roles: Roles) -> Joint | None:
    field = roles.field
    hyper = [variable for variable in graph.free if variable.name not in field]
    names = [variable.name for variable in hyper]
    if not all(can_remain(v) and not may_have_atoms(graph, v) for v in hyper):
        return None
    count = sum(math.prod(shapes[name]) for name in names)
    if count <= 2 * limits.MAX_COLLAPSED:  # constraints may take half
        count = (coordinates := Coordinates(graph, names, shapes)).dimension
    if count > limits.MAX_COLLAPSED:
        raise Refused(
            names,
            f"{causes.having(set(names))} {count:,} unknowns that are neither Normal nor in a "
            f"linear predictor, and the limit is {limits.MAX_COLLAPSED}",
            kind=Kind.TOO_MANY_UNKNOWNS,
        )
    read_field = Field(graph, roles, coordinates.values(coordinates.any_point))
    if read_field.has_curve:
        raise Refused(names, f"A curve in some of {quoted(names)} gives each row its own value")
    try:
        joint = Joint(read_field, Marginal(graph, coordinates, read_field))
    except TooLarge as error:
        reason = f"The Gaussian model nearest to that of {quoted(field)} {error}"
        raise Refused(field, reason, kind=Kind.TOO_EXPENSIVE) from None
    _require_affordable(graph, joint, field)
    return joint if joint.size and joint.blocks else None


def _is_signed(variable: Variable) -> bool:
    return causes.is_gaussian(variable) or transform_of(variable) is None


def _require_affordable(graph: ModelGraph, joint: Joint, field: Set[str]) -> None:
    work = joint.factor_work - limits.NUTS_WORK_PER_VALUE * joint.marginal.conjugate.tape.count
    work *= limits.MARGINAL_EVALUATIONS if joint.dimension else 1
    require_affordable(graph, work, field, "The Gaussian model nearest to that of {}")
