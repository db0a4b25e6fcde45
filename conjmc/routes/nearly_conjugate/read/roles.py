"""Tells the hyperparameters from the field, by the graph alone.

The field's prior is Gaussian, or a product over its elements, given the hyperparameters, and it
enters each predictor linearly. A parameter of a likelihood, such as a dispersion, joins the field
on its unconstrained scale. So do the positive multipliers of `multipliers.py`.
"""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
from pymc.distributions import transforms
from pymc.distributions.continuous import TruncatedNormalRV
from pytensor.compile.builders import OpFromGraph
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg import Solve, SolveTriangular
from pytensor.tensor.math import Dot, Prod, Sum
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import Shape as ShapeOp
from pytensor.tensor.shape import Shape_i
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax

from conjmc.eliminate import causes
from conjmc.graph.compat import default_transform
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.evaluate import rearrange
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.composites import densities_of, is_gaussian_composite
from conjmc.graph.read.likelihoods import likelihood_of
from conjmc.graph.walk import Node, Walker
from conjmc.numerics.arrays import Shape
from conjmc.routes.nearly_conjugate.read.multipliers import FEWEST, crossed

type Names = frozenset[str]

_SUMS = (ps.Add, ps.Sub, ps.Neg, ps.Cast, ps.Identity, *rearrange.IDENTITIES)
_CONTRACTIONS = (Sum, CumOp, *rearrange.UPDATES)
_PRODUCTS = (ps.Mul, ps.TrueDiv, Dot, Solve, SolveTriangular)
_LINKS = (Elemwise, Prod, Softmax, LogSoftmax, LogSumExp, LogAddExp)


@dataclass(frozen=True)
class _Uses:
    """The field's variables in an expression: affine in it, under a link, or of bounded support."""

    linear: Names = frozenset()
    linked: Names = frozenset()
    bounded: Names = frozenset()

    def __or__(self, other: "_Uses") -> "_Uses":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return _Uses(*(a | b for a, b in pairs))

    @property
    def curved(self) -> Names:
        return self.linked | self.bounded

    @property
    def names(self) -> Names:
        return self.linear | self.curved


def is_ordered(variable: Variable) -> bool:
    """Whether its one obstacle is that its elements increase."""
    transform = variable.transform
    is_plain = type(transform) is transforms.Ordered and vars(transform) == vars(transforms.ordered)
    return is_plain and not variable.support_ndim and transform_of(variable) is None


def interval_of(graph: ModelGraph, variable: Variable) -> tuple[float, float] | None:
    """The ends of a Uniform or a TruncatedNormal, if they are fixed, and the lower is finite."""
    if variable.kind != "Uniform" and type(variable.op) is not TruncatedNormalRV:
        return None
    bounds = variable.op.dist_params(variable.node)[-2:]
    if free_ancestors(graph, bounds) or not all(all(x.broadcastable) for x in bounds):
        return None
    lower, upper = (float(np.asarray(x).item()) for x in graph.evaluator()(bounds))
    is_proper = math.isfinite(upper) or variable.kind != "Uniform"
    return (lower, upper) if -math.inf < lower < upper and is_proper else None


def _has_empty_category(graph: ModelGraph, cutpoints: Variable, shape: Shape) -> bool:
    """Then nothing keeps two cutpoints apart, and no Gaussian fits a density with a wall."""
    children = (v for v in graph.observed if cutpoints.name in v.parents)
    labels = [graph.observed_value(v).ravel() for v in children if v.kind == "Categorical"]
    inner = np.arange(1, sum(shape[-1:]))
    return bool(labels) and not np.isin(inner, np.concatenate(labels)).all()


def transform_of(variable: Variable) -> str | None:
    transform = default_transform(variable.symbol.owner.op, variable.symbol)
    return None if transform is None else str(transform.name)


def is_linear_gaussian(variable: Variable) -> bool:
    """Whether an observation's density is left to the code that integrates Gaussians out."""
    return variable.kind in ("MvNormal", "ZeroSumNormal") or is_gaussian_composite(variable)


class Roles:
    """
    Attributes
    ----------
    hyperparameters, bilinear
        The second are those among the first that multiply a predictor, and have either sign.
    field, multipliers, scores
        The other variables, and those among them that are crossed in products.
    """

    def __init__(self, graph: ModelGraph, shapes: Mapping[str, Shape]) -> None:
        self._graph, self._shapes = graph, shapes
        self.multipliers, self.scores = set[str](), set[str]()
        count = -1
        # A multiplier may have been taken for a scale before it was met with its scores.
        while count < len(self.multipliers):
            count = len(self.multipliers)
            self._find_hyperparameters()
        self.field = frozenset(variable.name for variable in graph.free) - self.hyperparameters
        self.multipliers &= self.field

    def _find_hyperparameters(self) -> None:
        graph, self.hyperparameters, self.bilinear = self._graph, set[str](), set[str]()
        leaves = {variable.name: self._leaf(variable) for variable in graph.free}
        terms = {
            v.name: densities_of(graph, v) or [v]
            for v in graph.variables.values()
            if (is_linear_gaussian(v) if v.observed else causes.is_gaussian(v))
        }
        count = -1
        while count < len(self.hyperparameters):
            count = len(self.hyperparameters)
            for variable in reversed(graph.free):
                if variable.name in self.hyperparameters:
                    self.hyperparameters |= variable.parents
            known = dict.fromkeys(graph.symbols, _Uses())
            known |= {v.symbol: leaves[v.name] for v in graph.free if self._in_field(v)}
            self._walk = Walker(known, self._apply, lambda _: _Uses())
            for variable in filter(self._in_field, graph.variables.values()):
                self._child = variable
                self._visit(variable, terms.get(variable.name))

    def _in_field(self, variable: Variable) -> bool:
        return variable.name not in self.hyperparameters

    def _leaf(self, variable: Variable) -> _Uses:
        name = frozenset([variable.name])
        shape = self._shapes[variable.name]
        is_spaced = is_ordered(variable) and not _has_empty_category(self._graph, variable, shape)
        if variable.node is not None and (not variable.obstacle or is_spaced):
            if causes.is_gaussian(variable):
                return _Uses(linear=name)
            if interval_of(self._graph, variable):
                return _Uses(bounded=name)
            if (likelihood := likelihood_of(variable.op)) and not likelihood.whole:
                if (transform := transform_of(variable)) is None:
                    return _Uses(linear=name)
                if transform in ("log", "logodds"):
                    return _Uses(bounded=name)
        self.hyperparameters |= name
        return _Uses()

    def _visit(self, variable: Variable, gaussian_terms: Sequence[Variable] | None) -> None:
        if variable.observed and gaussian_terms is None:
            self._walk(variable.inputs)
            return
        for term in gaussian_terms or [variable]:
            symbols = term.op.dist_params(term.node)
            likelihood = likelihood_of(term.op)
            mean = 0 if "mu" in term.parameters and gaussian_terms else None
            mean = likelihood.location if likelihood and not gaussian_terms else mean
            mean = 0 if term.kind == "LogNormal" else mean
            for index, uses in enumerate(self._walk(symbols)):
                self.hyperparameters |= uses.curved if index == mean else uses.names
            if term.value is not None:
                self.hyperparameters |= self._walk([term.value])[0].curved

    def _apply(self, node: Node, inputs: list[_Uses]) -> Sequence[_Uses]:
        op = core_op(node.op)
        # The reader refuses a comparison unless its result is the same for all values.
        if isinstance(op, ShapeOp | Shape_i | RNGConsumerOp | ps.LogicalComparison):
            return [_Uses()] * len(node.outputs)
        inputs = inputs[1:] if isinstance(op, ps.Second) else inputs
        live = [x for x in inputs if x.names]
        if live and isinstance(op, OpFromGraph) and not isinstance(op, _LINKS):
            known = dict(zip(op.inner_inputs, inputs, strict=True))
            return Walker(known, self._apply, lambda _: _Uses())(op.inner_outputs)
        if type(op) in (ps.Mul, Dot) and live[1:] and self._has_multipliers(node, inputs):
            return [_Uses(linked=frozenset[str]().union(*(x.names for x in live)))]
        return [self._of_op(node, live) if live else _Uses()] * len(node.outputs)

    def _of_op(self, node: Node, live: list[_Uses]) -> _Uses:
        op, whole = core_op(node.op), live[0]
        for uses in live[1:]:
            whole |= uses
        if rearrange.moved_inputs(node) or isinstance(op, (*_SUMS, *_CONTRACTIONS, ps.Second)):
            if whole.linear or isinstance(op, _CONTRACTIONS):
                self.hyperparameters |= whole.bounded
            if whole.linked & self.multipliers:  # as in a * theta - b, which is no longer linear
                return _Uses(linked=whole.linked | whole.linear, bounded=whole.bounded)
            return whole
        if isinstance(op, _PRODUCTS):
            if whole.linear or not isinstance(node.op, Elemwise):
                return self._keep_one_factor(live)
            return whole
        if isinstance(op, ps.Log):  # so that log(alpha) - eta leaves alpha in the field
            return _Uses(linked=whole.names)
        if isinstance(node.op, _LINKS):
            return _Uses(linked=whole.linear | whole.linked, bounded=whole.bounded)
        self.hyperparameters |= whole.names
        return _Uses()

    def _has_multipliers(self, node: Node, factors: list[_Uses]) -> bool:
        """Whether one factor is a linear predictor of discrete data, crossed with the others."""
        symbols = node.inputs
        if type(core_op(node.op)) is Dot:
            symbols = [symbols[0][..., None], symbols[1][..., None, :, :]]
        child, pairs = self._child, list(zip(symbols, factors, strict=True))
        linear = [(symbol, uses) for symbol, uses in pairs if uses.linear]
        is_plain = child.observed and child.discrete and child.label != "Mixture"
        if not is_plain or len(linear) != 1 or linear[0][1].curved:
            return False
        [(predictor, uses)] = linear
        others = {symbol: x.names for symbol, x in pairs if x.names and not x.linear}
        names = {name for x in others.values() for name in x if self.size({name}) >= FEWEST}
        if names and not (names <= self.multipliers and uses.linear <= self.scores):
            scores = set(crossed(self._graph, self._shapes, [*others], predictor, uses.linear))
            self.scores |= scores
            self.multipliers |= names if scores else set()
        return bool(names) and names <= self.multipliers

    def _keep_one_factor(self, factors: list[_Uses]) -> _Uses:
        """The one with the most unknowns."""
        *others, kept = sorted(factors, key=lambda uses: self.size(uses.linear))
        self.hyperparameters |= kept.curved
        for uses in others:
            self.hyperparameters |= uses.names
            self.bilinear |= uses.linear if self._child.observed else set()
        return _Uses(linear=kept.linear)

    def size(self, names: Set[str]) -> int:
        return sum(math.prod(self._shapes[name]) for name in names)
