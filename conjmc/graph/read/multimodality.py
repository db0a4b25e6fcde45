"""Reads from the graph how hard to search for a posterior's modes.

Nothing here proves that there is one mode. A *regular* model is a linear or generalised linear one,
with any scales and light-tailed densities: its modes are few, and have wide basins. Whatever is
not listed makes a model irregular, which costs only time.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from itertools import chain

import pytensor.scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.traversal import applys_between
from pytensor.tensor.basic import get_underlying_scalar_constant_value
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg import Cholesky, MatrixInverse
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.random.basic import VonMisesRV
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.special import Softmax

from conjmc.graph.distributions import display_name
from conjmc.graph.evaluate import rearrange
from conjmc.graph.evaluate.interpreter import casts_to_integer, core_op
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.composites import densities_of
from conjmc.graph.walk import Node, Symbol, Walker


class _Kind(enum.IntEnum):
    """How an expression depends on the free variables."""

    CONSTANT = 0
    SCALE = 1  # a product of powers of positive variables, or a covariance or its factor
    SIGNED = 2  # a variable of either sign, as it stands
    LINEAR = 3  # in the signed variables, given the scales
    LINKED = 4  # an inverse link of a linear expression
    IRREGULAR = 5


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_GAUSSIAN = _names("Normal MvNormal MatrixNormal ZeroSumNormal RandomWalk AutoRegressive CAR ICAR")
_SIGNED = _GAUSSIAN | _names("Flat Laplace Logistic Gumbel Uniform TruncatedNormal")
_POSITIVE = _names(
    "Beta Dirichlet Exponential Gamma HalfCauchy HalfFlat HalfNormal HalfStudentT InverseGamma "
    "LKJCholeskyCov LogNormal Pareto Weibull Wishart"
)
_DISCRETE = _names(
    "Bernoulli BetaBinomial Binomial Categorical DirichletMultinomial DiscreteUniform Geometric "
    "Multinomial NegativeBinomial Poisson"
)
_REGULAR = _SIGNED | _POSITIVE | _DISCRETE | {"Censored"}
_UNCHANGED = (ps.Cast, ps.Identity, *rearrange.IDENTITIES)
_POWERS = (ps.Reciprocal, ps.Sqr, ps.Sqrt, ps.Abs, ps.Sign, Cholesky, MatrixInverse)
_SUMS = (ps.Add, ps.Sub, ps.Neg, Sum, *rearrange.UPDATES)
_LINKS = (ps.Exp, ps.Sigmoid, Softmax)
_PERIODIC = (ps.Sin, ps.Cos, ps.Tan)
_KINKS = (ps.Maximum, ps.Minimum, ps.Clip, ps.Abs, ps.Switch, ps.LogicalComparison)
PEAKED = ("Laplace", "AsymmetricLaplace")
_ROUNDINGS = (ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero)


def is_regular(graph: ModelGraph) -> bool:
    """False if steps, oscillation, heavy tails, mixtures or signed products may give it modes."""
    variables = [variable for variable in graph.variables.values() if variable.node]
    if any(p.parents for p in graph.potentials.values()) or any(v.obstacle for v in variables):
        return False
    leaves = {variable.symbol: _kind_of(graph, variable) for variable in graph.free}
    leaves |= dict.fromkeys(graph.symbols - leaves.keys(), _Kind.CONSTANT)
    leaves |= dict.fromkeys(_complements(graph), _Kind.SCALE)
    kinds = Walker(leaves, _apply, lambda _: _Kind.CONSTANT)
    # The drift of an SDE is not among its inputs.
    terms = (densities_of(graph, v) if v.label == "EulerMaruyama" else [v] for v in variables)
    nodes = [v.node for v in chain(*terms) if v.node and (v.parents or not v.observed)]
    return all(_of_distribution(node, kinds(node.inputs)) != _Kind.IRREGULAR for node in nodes)


def kinked(graph: ModelGraph) -> set[str]:
    """The variables whose priors have a sharp peak, at which a Gaussian misjudges a mode's mass."""
    return {v.name for v in graph.free if v.label in PEAKED}


def may_have_kinks(graph: ModelGraph) -> bool:
    """Whether the density has one of the usual causes of a kink, such as a clip."""
    if any(v.label in PEAKED for v in graph.variables.values()):
        return True
    nodes = applys_between(graph.symbols, graph.density_inputs)
    # A regular model has these only where they do nothing, as in the `abs` of a precision.
    return any(isinstance(core_op(node.op), _KINKS) for node in nodes) and not is_regular(graph)


def is_signed(graph: ModelGraph, variable: Variable) -> bool:
    """False for a scale, a share, a covariance or its factor."""
    return _kind_of(graph, variable) is _Kind.SIGNED


def phases(graph: ModelGraph) -> list[Symbol]:
    """The angles, in radians, that the density may be periodic in, as x is in x - floor(x)."""
    distributions = [v.node for v in graph.variables.values() if v.node]
    angles = []
    for node in [*applys_between(graph.symbols, graph.density_inputs), *distributions]:
        op = core_op(node.op)
        truncates = casts_to_integer(node) and node.inputs[0].dtype.startswith("float")
        if isinstance(op, _PERIODIC):
            angles.append(node.inputs[0])
        elif isinstance(op, ps.Mod | ps.IntDiv):
            angles.append(math.tau * node.inputs[0] / node.inputs[1])
        elif isinstance(op, _ROUNDINGS) or truncates:
            angles.append(math.tau * node.inputs[0])
        elif isinstance(op, VonMisesRV):
            angles.append(op.dist_params(node)[0])
    return list(dict.fromkeys(angles))


def _complements(graph: ModelGraph) -> Iterator[Symbol]:
    """Each `1 - p` of a Beta variable, which is a scale as p is: the two may share a variance."""
    shares = {variable.symbol for variable in graph.free if variable.kind == "Beta"}
    for node in applys_between(graph.symbols, graph.density_inputs):
        if isinstance(core_op(node.op), ps.Sub) and node.inputs[1] in shares:
            whole = get_underlying_scalar_constant_value(node.inputs[0], raise_not_constant=False)
            if whole == 1:
                yield node.outputs[0]


def _kind_of(graph: ModelGraph, variable: Variable) -> _Kind:
    if variable.kind == "Uniform" and not variable.parents:
        [lower] = graph.evaluator()([variable.parameters["lower"]])
        return _Kind.SCALE if (lower >= 0).all() else _Kind.SIGNED
    return _Kind.SCALE if variable.label in _POSITIVE else _Kind.SIGNED


def _of_distribution(node: Node, inputs: Sequence[_Kind]) -> _Kind:
    name = display_name(node.op)
    if name not in _REGULAR:
        return _Kind.IRREGULAR
    # A curve under normal noise is a nonlinear regression.
    if name in ("Normal", "MvNormal") and inputs[2] == _Kind.LINKED:
        return _Kind.IRREGULAR
    return max(inputs, default=_Kind.CONSTANT)


def _apply(node: Node, inputs: list[_Kind]) -> Sequence[_Kind]:
    if isinstance(node.op, RNGConsumerOp):  # a component, such as the steps of a walk
        return [_of_distribution(node, inputs)] * len(node.outputs)
    if isinstance(node.op, OpFromGraph) and any(inputs):
        known = dict(zip(node.op.inner_inputs, inputs, strict=True))
        return Walker(known, _apply, lambda _: _Kind.CONSTANT)(node.op.inner_outputs)
    return [_of_op(node, inputs)] * len(node.outputs)


def _of_op(node: Node, inputs: list[_Kind]) -> _Kind:
    op, kind = core_op(node.op), max(inputs, default=_Kind.CONSTANT)
    if isinstance(op, Shape | Shape_i):
        return _Kind.CONSTANT
    if isinstance(op, ps.Second):
        return inputs[1]
    if kind in (_Kind.CONSTANT, _Kind.IRREGULAR):
        return kind
    if moved := rearrange.moved_inputs(node):
        is_step = any(x for i, x in enumerate(inputs) if i not in moved)
        return _Kind.IRREGULAR if is_step else kind
    if isinstance(op, _UNCHANGED) and node.outputs[0].dtype.startswith("float"):
        return kind
    if isinstance(op, _SUMS) or (isinstance(op, CumOp) and op.mode == "add"):
        return _Kind.IRREGULAR if kind == _Kind.LINKED else _Kind.LINEAR
    if isinstance(op, ps.Mul | Dot) or (isinstance(op, ps.TrueDiv) and inputs[1] <= _Kind.SCALE):
        if sum(x > _Kind.SCALE for x in inputs) > 1:
            return _Kind.IRREGULAR
        return _Kind.LINEAR if kind == _Kind.SIGNED else kind
    if isinstance(op, _POWERS) or (isinstance(op, ps.Pow) and not inputs[1]):
        return kind if kind == _Kind.SCALE else _Kind.IRREGULAR
    if isinstance(op, _LINKS) and kind != _Kind.LINKED:
        return _Kind.SCALE if kind == _Kind.SIGNED else _Kind.LINKED
    if isinstance(op, ps.Log) and kind in (_Kind.SCALE, _Kind.LINKED):
        return _Kind.LINEAR
    return _Kind.IRREGULAR
