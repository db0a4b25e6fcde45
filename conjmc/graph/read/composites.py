"""Composite distributions as products of ordinary densities, each of some function of the value.

The guard checks the product against PyMC's density of the whole.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.multivariate import CARRV, ICARRV, MatrixNormalRV
from pymc.distributions.timeseries import AutoRegressiveRV, EulerMaruyamaRV, RandomWalkRV
from pytensor.graph.traversal import applys_between

from conjmc import limits
from conjmc.errors import Kind, Refused
from conjmc.families.support import check_support, require
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.distributions import distribution_of
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph, Variable, with_parameters
from conjmc.graph.read.areal import Factor, car, icar
from conjmc.graph.read.rebuild import at_rows
from conjmc.graph.walk import Node, Symbol
from conjmc.numerics.arrays import Shape

# The chance of lasting until t, as that of a count of zero.
_SURVIVAL: dict[str | None, Callable[..., Symbol]] = {
    "Exponential": lambda t, scale: pm.Poisson.dist(t / scale),
    "Weibull": lambda t, alpha, beta: pm.Poisson.dist((t / beta) ** alpha),
    "Geometric": lambda t, p: pm.Binomial.dist(t - 1, p),
}
# The inputs that are themselves distributions.
_COMPONENTS = {
    AutoRegressiveRV: (2,),
    CARRV: (),
    EulerMaruyamaRV: (0,),
    ICARRV: (),
    MatrixNormalRV: (),
    RandomWalkRV: (0, 1),
}


def is_gaussian_composite(variable: Variable) -> bool:
    """Whether it is a series, a map or a matrix, and normal all through.

    Only reading its terms shows whether an SDE is linear.
    """
    node = variable.node
    if node is None or type(node.op) not in _COMPONENTS:
        return False
    components = (node.inputs[i].owner.op for i in _COMPONENTS[type(node.op)])
    return all(_kind(op) in ("Normal", "MvNormal") for op in components)


def is_composite(variable: Variable) -> bool:
    return type(variable.op) in _FACTORS


def densities_of(graph: ModelGraph, variable: Variable) -> list[Variable]:
    """Observed variables whose densities multiply to this one's; none, if there are no such."""
    if variable.node is None or not is_composite(variable):
        return []
    whole = variable.value if variable.observed else variable.symbol
    factors = _FACTORS[type(variable.op)](graph, variable.node, whole)
    return [_observing(graph, variable, node, value) for node, value in factors]


def _observing(graph: ModelGraph, variable: Variable, node: Node, value: Symbol) -> Variable:
    distribution, symbol = distribution_of(node.op), node.default_output()
    inputs = node.op.dist_params(node) if distribution else node.inputs
    parents = frozenset(free_ancestors(graph, [value, *inputs]))
    return dataclasses.replace(
        variable, symbol=symbol, node=node, distribution=distribution, value=value, parents=parents
    )


def require_affordable(graph: ModelGraph, variable: Variable, shape: Shape) -> None:
    """Refuse a MatrixNormal whose cells would all depend on each other, if they are many."""
    node, cells = variable.node, math.prod(shape[-2:])
    most = limits.MAX_OBSERVED_MATRIX_CELLS if variable.observed else limits.MAX_FREE_MATRIX_CELLS
    if node is None or type(node.op) is not MatrixNormalRV or cells <= most:
        return
    _, row_chol, _ = node.op.dist_params(node)
    is_fixed = not free_ancestors(graph, [row_chol])
    if not is_fixed or (
        not variable.observed and np.tril(graph.evaluator()([row_chol])[0], -1).any()
    ):
        raise Refused(
            variable.parents if variable.observed else [variable.name],
            f"`{variable.name}` (MatrixNormal) has {cells:,} cells that all depend on each other, "
            f"and the limit is {most:,}",
            kind=Kind.TOO_EXPENSIVE,
        )


def _random_walk(graph: ModelGraph, node: Node, value: Symbol) -> list[Factor]:
    start, step = (symbol.owner for symbol in node.inputs[:2])
    path = pt.moveaxis(value, -node.op.ndim_supp, 0)
    return [(start, path[:1]), (step, path[1:] - path[:-1])]


def _autoregression(graph: ModelGraph, node: Node, value: Symbol) -> list[Factor]:
    (rho, sigma, start), order = node.inputs[:3], node.op.ar_order
    terms = [rho[..., 0, None]] if node.op.constant_term else []
    for lag in range(1, order + 1):
        terms.append(rho[..., len(terms), None] * value[..., order - lag : -lag])
    step = pm.Normal.dist(pt.add(*terms), sigma[..., None])
    return [(start.owner, value[..., :order]), (step.owner, value[..., order:])]


def _euler_maruyama(graph: ModelGraph, node: Node, value: Symbol) -> list[Factor]:
    (start, _, *parameters, _), dt, before = node.inputs, node.op.dt, value[..., :-1]
    drift, diffusion = node.op.sde_fn(before, *(x[..., None] for x in parameters))
    step = pm.Normal.dist(before + dt * drift, pt.sqrt(dt) * diffusion)
    return [(start.owner, value[..., 0]), (step.owner, value[..., 1:])]


def _matrix_normal(graph: ModelGraph, node: Node, value: Symbol) -> list[Factor]:
    """Whitened rows, which are independent, and an Exponential at zero for the Jacobian."""
    mu, row_chol, column_chol = node.op.dist_params(node)
    count = row_chol.shape[-1]
    whitener = pt.linalg.solve_triangular(row_chol, pt.eye(count), lower=True, b_ndim=2)
    # PyMC reads the lower triangle alone. Masking a computed factor would hide a Wishart in it.
    steps = applys_between(graph.symbols, [column_chol])
    is_factor = any(type(core_op(step.op)) is pt.linalg.Cholesky for step in steps)
    rows = pm.MvNormal.dist(0.0, chol=column_chol if is_factor else pt.tril(column_chol))
    stretch = pm.Exponential.dist(scale=pt.diagonal(row_chol, axis1=-2, axis2=-1)[..., None])
    residual = value - mu
    return [(rows.owner, pt.tril(whitener) @ residual), (stretch.owner, pt.zeros(residual.shape))]


def _censored(graph: ModelGraph, node: Node, value: Symbol) -> list[Factor]:
    """The lifetimes that were seen to end, and those that outlasted the upper bound."""
    base, bounds = node.inputs[0].owner, node.inputs[1:3]
    kind = _kind(base.op)
    if kind not in _SURVIVAL or free_ancestors(graph, [value, *bounds]):
        return []
    y, lower, upper = map(np.atleast_1d, graph.evaluator()([value, *bounds]))
    y, lower, upper = np.broadcast_arrays(y, lower, upper)
    ended = y < upper
    check_support(kind, np.where(ended, y, 1), {})
    require(y, (lower <= y) & (y <= upper), "between `lower` and `upper`")
    if np.any((y == lower) | (y < (kind == "Geometric"))):  # these chances are not conjugate
        return []
    factors = []
    for rows in (rows for rows in (ended, ~ended) if rows.any()):
        times = pt.constant(y[rows])
        parameters = at_rows(base.op.dist_params(base), y.shape, rows)
        if rows is ended:
            factors.append((with_parameters(base, parameters), times))
        else:
            survival = _SURVIVAL[kind](times, *parameters)
            factors.append((survival.owner, pt.zeros(times.shape, "int64")))
    return factors


def _kind(op: Any) -> str | None:
    distribution = distribution_of(op)
    return distribution.name if distribution else None


_FACTORS: dict[type, Callable[[ModelGraph, Node, Symbol], list[Factor]]] = {
    AutoRegressiveRV: _autoregression,
    CARRV: car,
    CensoredRV: _censored,
    EulerMaruyamaRV: _euler_maruyama,
    ICARRV: icar,
    MatrixNormalRV: _matrix_normal,
    RandomWalkRV: _random_walk,
}
