"""The continuous remainder as a point in unconstrained space, with its own terms of the density."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions import transforms
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.pytensorf import resolve_shapes
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import applys_between
from pytensor.tensor.random.op import RandomVariable

from conjmc.graph.compat import default_transform
from conjmc.graph.density.dequantised import Dequantised
from conjmc.graph.density.forward import can_draw
from conjmc.graph.density.logp import pooled_logp, runnable
from conjmc.graph.density.row_scales import RowScales
from conjmc.graph.density.variable import Density
from conjmc.graph.distributions import display_name, distribution_of, is_builtin
from conjmc.graph.evaluate.batched import Batch, batch_evaluator, per_draw
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array, Shape

# The transforms of PyMC that are one to one, with a Jacobian that is right in every constant.
_BIJECTIONS = {
    transforms.CholeskyCorrTransform,
    transforms.CholeskyCovPacked,
    transforms.CholeskyCovTransform,
    transforms.Interval,
    transforms.IntervalTransform,
    transforms.LogExpM1,
    transforms.LogOddsTransform,
    transforms.LogTransform,
    transforms.Ordered,
    transforms.SimplexTransform,
    transforms.ZeroSumTransform,
}
WITH_ATOMS = ("Censored", "Hurdle", "DiracDelta")


@dataclass(frozen=True)
class Axis:
    """One variable's share of the coordinates. `value` and `log_jacobian` follow from `free`.

    `forward` is `free` as a function of the variable.
    """

    variable: Variable
    span: slice
    shape: Shape
    free: Symbol
    forward: Symbol
    value: Symbol
    log_jacobian: Symbol
    transform: Any


class Coordinates:
    """The named variables, unconstrained and laid end to end in one vector."""

    def __init__(
        self,
        graph: ModelGraph,
        names: Iterable[str],
        shapes: Mapping[str, Shape],
        supports: Mapping[str, range | None] | None = None,
    ) -> None:
        """`supports` has the values of each discrete variable among the `names`."""
        self.axes: list[Axis] = []
        self.dimension = 0
        self._graph = graph
        self._terms: dict[tuple[str, ...], tuple[list[Symbol], dict[Symbol, Symbol]]] = {}
        known = graph.known({name: np.zeros(shape) for name, shape in shapes.items()})
        for variable in (graph.variables[name] for name in names):
            transform, symbol = _transform(variable), variable.symbol
            if variable.label == "LKJCholeskyCov" and variable.transform is None:
                transform = RowScales(math.isqrt(2 * shapes[variable.name][-1]))
            if supports and (support := supports.get(variable.name)):
                transform = Dequantised(support, symbol.dtype)
            forward = transform.forward(symbol, *symbol.owner.inputs) if transform else symbol
            known[symbol] = Batch(np.zeros((1, *shapes[variable.name])))
            [example] = batch_evaluator(known, 1, None, graph.observations)([forward])
            shape = per_draw(example, 1).shape[1:]
            dtype = "float64" if isinstance(transform, Dequantised) else symbol.dtype
            free = pt.tensor(dtype=dtype, shape=forward.type.shape)
            value = transform.backward(free, *symbol.owner.inputs) if transform else free
            log_jacobian = transform.log_jac_det(free, *symbol.owner.inputs) if transform else 0.0
            span = slice(self.dimension, self.dimension + math.prod(shape))
            self.axes.append(
                Axis(variable, span, shape, free, forward, value, pt.sum(log_jacobian), transform)
            )
            self.dimension = span.stop

    @property
    def any_point(self) -> Array:
        return np.full((1, self.dimension), 0.5)

    def on(self, graph: ModelGraph) -> "Coordinates":
        """The same coordinates, with other values of the discrete remainder."""
        other = copy.copy(self)
        other._graph = graph
        return other

    def log_terms(self, variables: Sequence[Variable]) -> tuple[list[Symbol], dict[Symbol, Symbol]]:
        """The log densities of these variables and the Potentials, with the aliases they need."""
        names = tuple(variable.name for variable in variables)
        if names not in self._terms:
            potentials = [p.symbol.sum() for p in self._graph.potentials.values()]
            terms, aliases = runnable(self._graph, potentials)
            for variable in (v for v in variables if v.node is not None):
                term, needed = _log_term(self._graph, variable)
                terms.append(term)
                aliases |= needed
            self._terms[names] = terms, aliases
        terms, aliases = self._terms[names]
        return terms, aliases | self.aliases()

    def split(self, points: Array) -> dict[Symbol, Array]:
        return {x.free: points[:, x.span].reshape(len(points), *x.shape) for x in self.axes}

    def aliases(self) -> dict[Symbol, Symbol]:
        """Makes expressions in the variables functions of the coordinates."""
        return {axis.variable.symbol: axis.value for axis in self.axes}

    def values(self, points: Array) -> dict[str, Array]:
        known = {**self._graph.data, **{s: Batch(x) for s, x in self.split(points).items()}}
        aliases = {**self._graph.observations, **self.aliases()}
        evaluate = batch_evaluator(known, len(points), None, aliases)
        return {x.variable.name: per_draw(evaluate([x.value])[0], len(points)) for x in self.axes}

    def scatter(
        self, rng: np.random.Generator, count: int, given: Mapping[str, Array] | None = None
    ) -> Array:
        """Points from the prior where it can be drawn from, and of many sizes where it cannot.

        Variables keep what is `given`, one value for each point, if that is in their support.
        """
        points = rng.standard_normal((count, self.dimension)) * 10 ** rng.uniform(0, 2, (count, 1))
        known = dict(self._graph.data)
        for axis in self.axes:
            symbol = axis.variable.symbol
            if given and axis.variable.name in given:
                known[symbol] = Batch(given[axis.variable.name])
            evaluate = batch_evaluator(known, count, rng, self._graph.observations)
            unobstructed = dataclasses.replace(axis.variable, obstacle="")
            if symbol in known or can_draw(unobstructed, self._graph):
                with contextlib.suppress(ValueError, NotImplementedError):  # invalid parameters
                    drawn = per_draw(evaluate([axis.forward])[0], count).reshape(count, -1)
                    points[:, axis.span] = np.where(np.isfinite(drawn), drawn, points[:, axis.span])
            known[axis.free] = Batch(self.split(points)[axis.free])
            evaluate = batch_evaluator(known, count, None, self._graph.observations)
            [known[symbol]] = evaluate([axis.value])
        return points


def _log_term(graph: ModelGraph, variable: Variable) -> tuple[Symbol, dict[Symbol, Symbol]]:
    """A prior with fixed parameters has no overflow in them to undo, so a general graph serves."""
    parameters = variable.parameters.values()
    is_fixed = not (variable.parents or variable.support_ndim or graph.random_nodes(parameters))
    if not variable.observed and (is_fixed or variable.distribution is None):
        return Density(variable, graph).total_at(variable.symbol)
    return pooled_logp(graph, variable)


def can_remain(variable: Variable) -> bool:
    """Whether a continuous variable's density can be written in unconstrained coordinates."""
    if variable.obstacle and variable.transform is None:
        return False
    transform = _transform(variable)
    steps = transform.transform_list if type(transform) is transforms.Chain else [transform]
    return transform is None or all(type(step) in _BIJECTIONS for step in steps)


def may_have_atoms(graph: ModelGraph, variable: Variable) -> bool:
    """Whether single values may hold mass, which an integral of the density would miss."""
    if not isinstance(variable.symbol.owner.op, RandomVariable | SymbolicRandomVariable):
        return True  # an expression in another distribution, as `pymc.dims.Censored` is
    nodes = applys_between(graph.symbols - {variable.symbol}, [variable.symbol])
    symbolic = (node.op for node in nodes if isinstance(node.op, SymbolicRandomVariable))
    return any(
        display_name(op) in WITH_ATOMS or not (is_builtin(op) or distribution_of(op))
        for op in symbolic
    )


def shape_of_variable(graph: ModelGraph, variable: Variable, shapes: Mapping[str, Shape]) -> Shape:
    """A variable's shape, given the `shapes` of its parents."""
    if None not in variable.symbol.type.shape:
        return tuple(variable.symbol.type.shape)
    parents = (graph.variables[name] for name in variable.parents)
    return tuple(map(int, graph.evaluator()(symbolic_shape(variable.symbol, parents, shapes))))


def symbolic_shape(
    symbol: Symbol, variables: Iterable[Variable], shapes: Mapping[str, Shape]
) -> list[Symbol]:
    """Its lengths by PyTensor's rules, given the `shapes` of the free `variables` that it uses."""
    blank = {v.symbol: pt.zeros(shapes[v.name], dtype=v.symbol.dtype) for v in variables}
    return list(resolve_shapes(graph_replace(list(symbol.shape), blank, strict=False)))


def _transform(variable: Variable) -> Any:
    if variable.transform is not None or variable.node is None:
        return variable.transform
    default = default_transform(variable.symbol.owner.op, variable.symbol)
    # The circular transform repeats the circle without end.
    return transforms.Interval(-np.pi, np.pi) if default is transforms.circular else default
