"""Proves the form of an expression, op by op. An op with no rule here makes it opaque."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import scipy
from pytensor.compile.builders import OpFromGraph
from pytensor.conditional.op import IfElse
from pytensor.graph.traversal import walk
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg import Cholesky, MatrixInverse, Solve, SolveTriangular
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.special import Softmax

from conjmc import limits
from conjmc.forms import affine, algebra, matrices
from conjmc.forms.algebra import Value, as_affine, as_monomial, shape_of
from conjmc.forms.base import Form, Opaque, Unsupported
from conjmc.forms.monomial import Ratio
from conjmc.graph.evaluate import interpreter, rearrange
from conjmc.graph.evaluate.interpreter import core_op, op_name, reduced_axes
from conjmc.graph.evaluate.regions import Region
from conjmc.graph.evaluate.stable import StableWalker
from conjmc.graph.read.givens import SUMS, Deferred
from conjmc.graph.walk import Node, Symbol
from conjmc.numerics.arrays import Array
from conjmc.numerics.dense import checked_cholesky

type GenericPoints = Callable[[], Array]  # two unremarkable values for every slot
type Rule = Callable[..., Value]

_RULES: dict[type, Rule] = {}
# The rules for these allow for the batch axes that `Elemwise` and `Blockwise` add.
_BATCHED = {ps.Cast, ps.Second, Dot, MatrixInverse, Cholesky, Solve, SolveTriangular}
# The rules for these do no arithmetic, so can keep the shape of an opaque input.
_ACCEPT_OPAQUE = {ps.Second, Shape, Shape_i, IfElse}
_ELEMENTWISE: dict[type, Any] = {
    ps.Identity: lambda x: x,
    ps.Add: lambda *terms: functools.reduce(algebra.add, terms),
    ps.Sub: lambda x, y: algebra.add(x, algebra.negative(y)),
    ps.Neg: algebra.negative,
    ps.Mul: lambda *factors: functools.reduce(algebra.multiply, factors),
    ps.TrueDiv: algebra.divide,
    ps.Pow: algebra.power,
    ps.Reciprocal: lambda x: algebra.power(x, -1.0),
    ps.Sqr: lambda x: algebra.power(x, 2.0),
    ps.Sqrt: lambda x: algebra.power(x, 0.5),
    ps.Abs: lambda x: algebra.of_factors(x, np.abs, 1.0),
    ps.Sign: lambda x: algebra.of_factors(x, np.sign, 0.0),
    ps.Log: algebra.log,
    ps.Log1p: lambda x: algebra.log(algebra.add(x, 1.0)),
    ps.Exp: algebra.exp,
    ps.Sigmoid: algebra.sigmoid,
}


class FormReader:
    """Reads expressions as forms, given the forms of the variables in `leaves`."""

    def __init__(
        self,
        leaves: Mapping[Symbol, Value],
        aliases: Mapping[Symbol, Symbol],
        generic_points: GenericPoints,
    ) -> None:
        self._walker = StableWalker(
            leaves, self._apply, interpreter.leaf_value, aliases, self._accepts
        )
        self._aliases, self._generic_points = aliases, generic_points

    def __call__(self, symbols: Sequence[Symbol]) -> list[Value]:
        values = self._walker(symbols)
        return [_opaque_ratio(x) if isinstance(x, Ratio) else x for x in values]

    def define(self, symbol: Symbol, form: Value) -> None:
        self._walker.values[symbol] = form

    def resolve(self, value: Value, linear: bool = False) -> Value:
        """Give keys to an expression in the remainder. Any other form stays as it is."""
        if not isinstance(value, Deferred):
            return value
        return value.givens.resolve(value, self._forms, linear)

    def _accepts(self, region: Region) -> bool:
        """Whether to read it as rewritten: only for the sake of constants and given values."""
        values = self._walker.values

        def expand(symbol: Symbol) -> Sequence[Symbol]:
            stops = symbol.owner is None or symbol in values or symbol in self._aliases
            return () if stops else symbol.owner.inputs

        arguments = [x for source in region.sources for x in source.inputs]
        found = map(values.get, walk(arguments or region.inputs, expand))
        forms = [x for x in found if isinstance(x, Form)]
        # As exp(a + x), the product exp(a) * exp(x) would take a key for each row.
        aligned = len({x.type.broadcastable for x in arguments}) < 2
        return not forms or (aligned and all(isinstance(x, Deferred) for x in forms))

    def _apply(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        forms = [x for x in inputs if isinstance(x, Form)]
        if isinstance(node.op, RNGConsumerOp):
            through = f"the random op `{op_name(node.op)}`"
            return [Opaque(_names(forms), through)] * len(node.outputs)
        try:
            if not forms:
                return interpreter.run(node, inputs)
            deferred = [x for x in forms if isinstance(x, Deferred)]
            if len(deferred) == len(forms) and not _uses_shapes_only(node, inputs):
                givens = deferred[0].givens
                return [Deferred(_names(forms), s, givens, inputs) for s in node.outputs]
            if deferred and not any(isinstance(x, Opaque) for x in forms):
                inputs = self._resolved(node, inputs)
            return [algebra.simplified(x) for x in self._forms(node, inputs)]
        except (Unsupported, NotImplementedError) as error:
            through = str(error) if isinstance(error, Unsupported) else ""
            return [_opaque(node, inputs, through, output) for output in node.outputs]

    def _resolved(self, node: Node, inputs: list[Value]) -> list[Value]:
        if _uses_shapes_only(node, inputs):
            return inputs
        adds = isinstance(core_op(node.op), SUMS) or bool(rearrange.moved_inputs(node))
        linear = adds and any(isinstance(x, affine.Affine) for x in inputs)
        skipped = int(isinstance(core_op(node.op), ps.Second))
        return [*inputs[:skipped], *(self.resolve(x, linear) for x in inputs[skipped:])]

    def _forms(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        """The forms of the node's outputs."""
        op, kind = node.op, _rule_key(node.op)
        if isinstance(op, rearrange.IDENTITIES):
            return inputs[:1]
        if rearrange.moved_inputs(node):
            return _moved(node, inputs)
        if kind in _RULES:
            is_opaque = any(isinstance(x, Opaque) for x in inputs)
            is_complex = node.outputs[0].dtype.startswith("complex")
            if (is_opaque or is_complex) and kind not in _ACCEPT_OPAQUE:
                raise Unsupported
            result = _RULES[kind](node, self._generic_points, *inputs)
            return result if isinstance(result, list) else [result]
        if isinstance(op, OpFromGraph) and not any(isinstance(x, Deferred) for x in inputs):
            leaves = dict(zip(op.inner_inputs, inputs, strict=True))
            return type(self)(leaves, {}, self._generic_points)._walker(op.inner_outputs)
        raise Unsupported


def form_rule(*op_types: type) -> Callable[[Rule], Rule]:
    """Register `rule(node, generic_points, *inputs)` for ops of exactly these types.

    A rule returns the output's form, or a list of them. It raises `Unsupported` where it does
    not apply, with the cause unless the op's name says it all.
    """

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _rule_key(op: Any) -> type:
    if type(op).__module__.startswith("pytensor.sparse"):  # PyMC does not import that package
        return _SparseDot if type(op).__name__ in ("Dot", "StructuredDot") else type(op)
    return kind if (kind := type(core_op(op))) in _BATCHED else type(op)


class _SparseDot:
    """The key of PyTensor's products with a sparse matrix."""


@form_rule(Elemwise)
def _elementwise(node: Node, _: GenericPoints, *inputs: Value) -> Value:
    if (function := _ELEMENTWISE.get(type(node.op.scalar_op))) is None:
        raise Unsupported
    interpreter.check_broadcast(node.inputs, [np.broadcast_to(0, shape_of(x)) for x in inputs])
    return function(*inputs)


@form_rule(ps.Cast)
def _cast(node: Node, _: GenericPoints, x: Value) -> Value:
    if not node.outputs[0].dtype.startswith("float"):
        raise Unsupported
    return x


@form_rule(ps.Second)
def _fill(node: Node, _: GenericPoints, like: Value, x: Value) -> Value:
    return algebra.broadcast(x, np.broadcast_shapes(shape_of(like), shape_of(x)))


@form_rule(Shape, Shape_i)
def _shape(node: Node, _: GenericPoints, x: Value) -> Value:
    return interpreter.run(node, [np.broadcast_to(0.0, shape_of(x))])[0]


@form_rule(IfElse)
def _branch(node: Node, _: GenericPoints, condition: Value, *branches: Value) -> list[Value]:
    _require_constant([condition])
    return list(interpreter.run(node, [condition, *branches]))


@form_rule(Softmax)
def _softmax(node: Node, generic_points: GenericPoints, x: Value) -> Value:
    return algebra.softmax(x, reduced_axes(node), generic_points())


@form_rule(Sum)
def _sum(node: Node, generic_points: GenericPoints, x: Value) -> Value:
    if rearrange.truncates(node):
        raise Unsupported("a sum that is cast to integers")
    return algebra.total(x, reduced_axes(node), generic_points())


@form_rule(CumOp)
def _cumsum(node: Node, _: GenericPoints, x: Value) -> Value:
    if node.op.mode != "add" or (axis := node.op.axis) is None:
        raise Unsupported("a cumulative product, or a flattened `cumsum`")
    form = as_affine(x)
    length = form.shape[axis]
    if length > limits.MAX_CUMSUM:
        raise Unsupported(
            f"a `cumsum` of {length:,} terms, where the limit is {limits.MAX_CUMSUM:,}"
        )
    terms = form.rearranged(lambda x: np.moveaxis(x, axis, -1)[..., None, :])
    return affine.contract(terms, np.tri(length)).rearranged(lambda x: np.moveaxis(x, -1, axis))


@form_rule(*rearrange.UPDATES)
def _increment(node: Node, _: GenericPoints, x: Value, added: Value, *indices: Value) -> Value:
    if not rearrange.adds_at(node):
        raise Unsupported
    _require_constant(indices)
    targets = rearrange.update_targets(node, shape_of(x), indices)
    return algebra.add(x, affine.scatter_add(as_affine(added), targets, shape_of(x)))


@form_rule(Dot)
def _dot(node: Node, generic_points: GenericPoints, left: Value, right: Value) -> Value:
    return algebra.matmul(left, right, generic_points())


@form_rule(_SparseDot)
def _sparse_dot(node: Node, _: GenericPoints, left: Value, right: Value) -> Value:
    if scipy.sparse.issparse(left):
        return affine.map_first_axis(scipy.sparse.csr_array(left), as_affine(right))
    if not scipy.sparse.issparse(right):
        raise Unsupported
    transposed = as_affine(left).rearranged(np.transpose)
    product = affine.map_first_axis(scipy.sparse.csr_array(right.T), transposed)
    return product.rearranged(np.transpose)


@form_rule(MatrixInverse)
def _inverse(node: Node, _: GenericPoints, matrix: Value) -> Value:
    return matrices.inverse(as_monomial(matrix))


@form_rule(Cholesky)
def _cholesky(node: Node, _: GenericPoints, matrix: Value) -> Value:
    if core_op(node.op).lower:
        return matrices.root(as_monomial(matrix), interpreter.fixed_factor)
    return matrices.transpose(matrices.root(as_monomial(matrix), checked_cholesky))


@form_rule(Solve)
def _solve(node: Node, generic_points: GenericPoints, matrix: Value, b: Value) -> Value:
    structure = core_op(node.op).assume_a
    is_symmetric = isinstance(matrix, Form) or np.array_equal(matrix, matrix.mT)
    if not (structure == "gen" or (structure in ("pos", "sym") and is_symmetric)):
        raise Unsupported("a `solve` that ignores some entries of its matrix")
    if isinstance(matrix, Form):
        return _times_inverse(node, generic_points, matrices.inverse(as_monomial(matrix)), b)
    return _times_inverse(node, generic_points, np.linalg.inv(matrix), b)


@form_rule(SolveTriangular)
def _solve_triangular(node: Node, generic_points: GenericPoints, matrix: Value, b: Value) -> Value:
    op = core_op(node.op)
    if isinstance(matrix, Form) or op.unit_diagonal:
        raise Unsupported
    inverse = np.linalg.inv(np.tril(matrix) if op.lower else np.triu(matrix))
    return _times_inverse(node, generic_points, inverse, b)


def _times_inverse(node: Node, generic_points: GenericPoints, inverse: Value, b: Value) -> Value:
    product = algebra.matmul if core_op(node.op).b_ndim == 2 else algebra.matvec
    return product(inverse, b, generic_points())


def _uses_shapes_only(node: Node, inputs: list[Value]) -> bool:
    is_fill = isinstance(core_op(node.op), ps.Second) and not isinstance(inputs[1], Form)
    return is_fill or isinstance(node.op, Shape | Shape_i)


def _moved(node: Node, inputs: list[Value]) -> Sequence[Value]:
    moved = rearrange.moved_inputs(node)
    _require_constant([x for i, x in enumerate(inputs) if i not in moved])
    sources = [inputs[i] for i in moved]
    if isinstance(node.op, Alloc):
        return [algebra.broadcast(inputs[0], tuple(map(int, inputs[1:])))]
    if isinstance(node.op, rearrange.SELECTIONS):
        return [
            algebra.rearranged(inputs[0], functools.partial(_select, node, inputs[1:], output))
            for output in range(len(node.outputs))
        ]
    [places] = rearrange.origins(node, inputs, [shape_of(x) for x in sources])
    if any(isinstance(x, Opaque) for x in sources):
        blocked = _opaque(node, inputs, "", node.outputs[0])
        return [Opaque(blocked.names, blocked.through, places.shape)]
    return [algebra.gather(sources, places)]


def _select(node: Node, rest: list[Any], output: int, values: Array) -> Array:
    return np.asarray(interpreter.perform(node, [values, *rest])[output])


def _require_constant(values: Sequence[Value]) -> None:
    if any(isinstance(x, Form) for x in values):
        raise Unsupported


def _names(values: Sequence[Value]) -> frozenset[str]:
    return frozenset[str]().union(*(x.names for x in values if isinstance(x, Form)))


def _opaque_ratio(ratio: Ratio) -> Opaque:
    return Opaque(ratio.names, "`log`" if ratio.logged else "a quotient", ratio.shape)


def _opaque(node: Node, inputs: list[Value], through: str, output: Symbol) -> Opaque:
    """Keep the first cause, and the shape where it is certain."""
    static = getattr(output.type, "shape", [None])
    shape = None if None in static else tuple(static)
    opaque = [x for x in inputs if isinstance(x, Opaque)]
    if isinstance(node.op, Elemwise) and all(x.known_shape is not None for x in opaque):
        shape = np.broadcast_shapes(*map(shape_of, inputs))
    if opaque:
        cause = opaque[0].through
        return Opaque(_names([x for x in opaque if x.through == cause]), cause, shape)
    return Opaque(_names(inputs), through or f"`{op_name(node.op)}`", shape)
