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
    """Reads expressions as forms, given the forms of the variables in `leaves`.

    `generic_points` gives two unremarkable values for every slot.
    """

    def __init__(
        self,
        leaves: Mapping[Symbol, Value],
        aliases: Mapping[Symbol, Symbol],
        generic_points: Callable[[], Array],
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
        return (
            value.givens.resolve(value, self._rule, linear)
            if isinstance(value, Deferred)
            else value
        )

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
                return [
                    Deferred(_names(forms), s, deferred[0].givens, inputs) for s in node.outputs
                ]
            if deferred and not any(isinstance(x, Opaque) for x in forms):
                inputs = self._resolved(node, inputs)
            return [algebra.simplified(x) for x in self._rule(node, inputs)]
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

    def _rule(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        op, core, first = node.op, core_op(node.op), inputs[0]
        if isinstance(op, rearrange.IDENTITIES):
            return [first]
        if isinstance(op, Shape | Shape_i):
            return interpreter.run(node, [np.broadcast_to(0.0, shape_of(first))])
        if isinstance(core, ps.Second) and not isinstance(inputs[1], Deferred):
            return [algebra.broadcast(inputs[1], np.broadcast_shapes(*map(shape_of, inputs)))]
        if rearrange.moved_inputs(node):
            return _moved(node, inputs)
        if isinstance(op, Softmax):
            return [algebra.softmax(first, reduced_axes(node), self._generic_points())]
        if isinstance(op, OpFromGraph) and not any(isinstance(x, Deferred) for x in inputs):
            leaves = dict(zip(op.inner_inputs, inputs, strict=True))
            return FormReader(leaves, {}, self._generic_points)._walker(op.inner_outputs)
        if isinstance(op, IfElse) and not isinstance(first, Form):
            return interpreter.run(node, inputs)
        if any(isinstance(x, Opaque) for x in inputs) or node.outputs[0].dtype.startswith(
            "complex"
        ):
            raise Unsupported
        if isinstance(core, ps.Cast) and node.outputs[0].dtype.startswith("float"):
            return [first]
        if isinstance(op, Elemwise) and type(core) in _ELEMENTWISE:
            interpreter.check_broadcast(
                node.inputs, [np.broadcast_to(0, shape_of(x)) for x in inputs]
            )
            return [_ELEMENTWISE[type(core)](*inputs)]
        return [self._linear_algebra(node, inputs)]

    def _linear_algebra(self, node: Node, inputs: list[Value]) -> Value:
        op, core, first = node.op, core_op(node.op), inputs[0]
        matmul = functools.partial(algebra.matmul, generic_points=self._generic_points())
        if type(op) is Sum and not rearrange.truncates(node):
            return algebra.total(first, reduced_axes(node), self._generic_points())
        if type(core) is Dot:
            return matmul(*inputs)
        if type(op).__module__.startswith("pytensor.sparse") and type(op).__name__ in (
            "Dot",
            "StructuredDot",
        ):
            return _sparse_product(*inputs)
        if type(core) is MatrixInverse:
            return matrices.inverse(as_monomial(first))
        if type(core) is Cholesky:
            factor = interpreter.fixed_factor if core.lower else interpreter.cholesky
            lower = matrices.root(as_monomial(first), factor)
            return lower if core.lower else matrices.transpose(lower)
        if type(core) in (Solve, SolveTriangular):
            return _solve(core, first, inputs[1], matmul)
        if type(op) is CumOp and op.mode == "add" and op.axis is not None:
            return _cumsum(as_affine(first), op.axis)
        if rearrange.adds_at(node):
            _require_constant(inputs[2:])
            targets = rearrange.update_targets(node, shape_of(first), inputs[2:])
            return algebra.add(
                first, affine.scatter_add(as_affine(inputs[1]), targets, shape_of(first))
            )
        raise Unsupported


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


def _solve(op: Any, matrix: Value, values: Value, matmul: Callable[[Value, Value], Value]) -> Value:
    inverse: Value
    if type(op) is Solve and op.assume_a not in ("gen", "pos", "sym"):  # it ignores some entries
        raise Unsupported
    if isinstance(matrix, Form):
        if type(op) is not Solve:
            raise Unsupported
        inverse = matrices.inverse(as_monomial(matrix))
    elif type(op) is SolveTriangular and not op.unit_diagonal:
        inverse = np.linalg.inv(np.tril(matrix) if op.lower else np.triu(matrix))
    elif type(op) is Solve and (op.assume_a == "gen" or np.array_equal(matrix, matrix.mT)):
        inverse = np.linalg.inv(matrix)
    else:
        raise Unsupported
    if op.b_ndim == 2:
        return matmul(inverse, values)
    solved = matmul(inverse, algebra.rearranged(values, lambda x: x[..., None]))
    return algebra.rearranged(solved, lambda x: x[..., 0])


def _sparse_product(left: Any, right: Any) -> Value:
    if scipy.sparse.issparse(left):
        return affine.map_first_axis(scipy.sparse.csr_array(left), as_affine(right))
    if not scipy.sparse.issparse(right):
        raise Unsupported
    transposed = as_affine(left).rearranged(np.transpose)
    return affine.map_first_axis(scipy.sparse.csr_array(right.T), transposed).rearranged(
        np.transpose
    )


def _cumsum(form: affine.Affine, axis: int) -> Value:
    length = form.shape[axis]
    if length > limits.MAX_CUMSUM:
        raise Unsupported(f"a `cumsum` of {length:,} terms")
    terms = form.rearranged(lambda x: np.moveaxis(x, axis, -1)[..., None, :])
    return affine.contract(terms, np.tri(length)).rearranged(lambda x: np.moveaxis(x, -1, axis))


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
