"""Reads elementwise functions of affine forms, which the other rules leave opaque."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
import pytensor.scalar as ps
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Dot, Prod, Sum
from pytensor.tensor.special import LogAddExp, LogSoftmax, LogSumExp, Softmax

from conjmc import limits
from conjmc.forms import nonlinear
from conjmc.forms.affine import Affine
from conjmc.forms.algebra import Value, shape_of
from conjmc.forms.base import Form, Opaque, Unsupported
from conjmc.forms.expression import (
    Expression,
    addends,
    call,
    combination,
    nodes,
    normal_cdf,
    of,
    power,
    product,
    sigmoid,
    sign,
)
from conjmc.forms.nonlinear import Nonlinear, form_of, formula_of
from conjmc.graph.evaluate import interpreter, rearrange
from conjmc.graph.read.rules import FormReader
from conjmc.graph.walk import Node

_ROOT_TWO = math.sqrt(2)
_TOO_LONG = f"a nonlinear sum of over {limits.MAX_CATEGORIES} terms"


def _equals(left: Expression, right: Expression) -> Expression:
    """Only constants make a value infinite. Equality elsewhere is taken to have no mass."""
    if right.number is not None and math.isinf(right.number):
        terms, number = addends(left)
        fixed = combination([x for x in terms if x[0].is_constant], number)
        return of(fixed.value == right.number)
    return of(0.0 if (known := sign(left - right)) is None else known == 0)


def _named(name: str) -> Callable[..., Expression]:
    return functools.partial(call, name)


_SCALAR_OPS: dict[type, Callable[..., Expression]] = {
    ps.Identity: lambda x: x,
    ps.Second: lambda _, x: x,
    ps.Add: lambda *terms: combination((x, 1.0) for x in terms),
    ps.Sub: lambda x, y: x - y,
    ps.Neg: lambda x: -x,
    ps.Mul: lambda *factors: product(factors),
    ps.TrueDiv: lambda x, y: x / y,
    ps.Pow: power,
    ps.Reciprocal: lambda x: power(x, of(-1.0)),
    ps.Sqr: lambda x: power(x, of(2.0)),
    ps.Sqrt: lambda x: power(x, of(0.5)),
    ps.Abs: _named("abs"),
    ps.Sign: _named("sign"),
    ps.Exp: _named("exp"),
    ps.Expm1: lambda x: call("exp", x) - 1,
    ps.Log: _named("log"),
    ps.Log1p: lambda x: call("log", x + 1),
    ps.Log1mexp: _named("log1mexp"),
    ps.Sigmoid: sigmoid,
    ps.Softplus: _named("softplus"),
    ps.Erf: lambda x: normal_cdf(x * _ROOT_TWO) * 2 - 1,
    ps.Erfc: lambda x: normal_cdf(x * -_ROOT_TWO) * 2,
    ps.GammaLn: _named("gammaln"),
    ps.GammaInc: _named("gammainc"),
    ps.GammaIncC: _named("gammaincc"),
    ps.BetaInc: _named("betainc"),
    ps.GT: lambda x, y: call("is_positive", x - y),
    ps.LT: lambda x, y: call("is_positive", y - x),
    ps.GE: lambda x, y: call("is_nonnegative", x - y),
    ps.LE: lambda x, y: call("is_nonnegative", y - x),
    ps.EQ: _equals,
    ps.AND: lambda x, y: x * y,
    ps.OR: lambda x, y: 1 - (1 - x) * (1 - y),
    ps.Switch: _named("switch"),
}


def elementwise(node: Node, operands: Sequence[Expression]) -> Expression:
    """The formula of an elementwise op's result."""
    op, dtype = node.op.scalar_op, node.outputs[0].dtype
    if all(x.is_constant for x in operands):
        function = interpreter.broadcasting_function(node)
        assert function is not None
        kinds = (float if x.dtype[0] == "f" else x.dtype for x in node.inputs)
        return of(function(*map(np.asarray, (x.value for x in operands), kinds)))
    if type(op) is ps.Cast and dtype.startswith("float"):
        return operands[0]
    if type(op) not in _SCALAR_OPS or dtype.startswith("complex"):
        raise Unsupported(f"`{interpreter.op_name(node.op)}`")
    return _SCALAR_OPS[type(op)](*operands)


class NonlinearReader(FormReader):
    def _forms(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        is_opaque = any(isinstance(x, Opaque) for x in inputs)
        if not is_opaque and type(node.op) in (Softmax, LogSoftmax, LogSumExp):
            return [_over_axis(node, inputs[0])]
        if not is_opaque and type(node.op) is LogAddExp:
            shape = np.broadcast_shapes(*map(shape_of, inputs))
            return [form_of(call("logsumexp", *map(formula_of, inputs)), shape)]
        try:
            results = super()._forms(node, inputs)
        except Unsupported:
            if is_opaque:
                raise
            results = [_nonlinear(node, inputs)]
        return [form_of(x.formula, x.shape) if isinstance(x, Nonlinear) else x for x in results]


def _nonlinear(node: Node, inputs: list[Value]) -> Value:
    shapes, moved = list(map(shape_of, inputs)), rearrange.moved_inputs(node)
    if len(moved) > 1 and not any(isinstance(x, Form) for x in inputs[: moved.start]):
        if any(isinstance(x, Form) for x in inputs[moved.stop :]):
            raise Unsupported
        sources = slice(moved.start, moved.stop)
        [places] = rearrange.origins(node, inputs, shapes[sources])
        return nonlinear.gather(inputs[sources], shapes[sources], places)
    if type(node.op) in (Sum, Prod) and isinstance(inputs[0], Nonlinear):
        return _over_axis(node, inputs[0])
    if type(node.op) is CumOp and isinstance(inputs[0], Nonlinear):
        return _cumulative(node.op, inputs[0])
    is_product = type(interpreter.core_op(node.op)) is Dot
    if is_product and {type(x) for x in inputs} == {Affine, Nonlinear}:
        return _matrix_product(*inputs)
    if type(node.op) is not Elemwise or len(node.outputs) > 1:
        raise Unsupported
    operands = list(map(formula_of, inputs))
    # On rows where a predictor is constant, a user's test of equality may well hold.
    if type(node.op.scalar_op) is ps.EQ and sign(operands[0] - operands[1]) is None:
        raise Unsupported
    # A sign is known only where there is a value, which a logarithm may lack.
    is_comparison = isinstance(node.op.scalar_op, ps.LogicalComparison)
    if is_comparison and any(x.op == "log" for x in nodes(operands)):
        raise Unsupported
    interpreter.check_broadcast(node.inputs, [np.broadcast_to(0, shape) for shape in shapes])
    result = form_of(elementwise(node, operands), np.broadcast_shapes(*shapes))
    is_flag = isinstance(result, np.ndarray) and node.outputs[0].dtype[0] != "f"
    return result.astype(node.outputs[0].dtype) if is_flag else result


def _terms(x: Value, axis: int, is_product: bool = False) -> list[Expression]:
    most = limits.MAX_FACTORS if is_product else limits.MAX_CATEGORIES
    if not 0 < (shape := shape_of(x))[axis] <= most:
        raise Unsupported(f"a product of over {most} factors" if is_product else _TOO_LONG)
    return nonlinear.slices(x, shape, axis)


def _cumulative(op: CumOp, x: Nonlinear) -> Value:
    if op.mode != "add" or op.axis is None:
        raise Unsupported
    places = np.indices(x.shape, sparse=True)[op.axis]
    first, *others = itertools.accumulate(_terms(x, op.axis))
    for place, total in enumerate(others, 1):
        first = call("switch", places == place, total, first)
    return Nonlinear(first, x.shape)


def _matrix_product(left: Form, right: Form) -> Value:
    """Over a short inner axis, such as the traits of an item response model."""
    pairs = zip(_terms(left, -1), _terms(right, -2), strict=True)
    shape = np.broadcast_shapes((*left.shape[:-1], 1), (*right.shape[:-2], 1, right.shape[-1]))
    return Nonlinear(combination((x * y, 1.0) for x, y in pairs), shape)


def _over_axis(node: Node, x: Value) -> Value:
    """A sum, a product or a softmax along one short axis."""
    shape, axes = shape_of(x), interpreter.reduced_axes(node)
    if len(axes) != 1:
        raise Unsupported(_TOO_LONG)
    [axis] = axes
    terms = _terms(x, axis, type(node.op) is Prod)
    if type(node.op) is Prod:
        total = product(terms)
    elif type(node.op) is Sum:
        total = combination((term, 1.0) for term in terms)
    else:
        total = call("logsumexp", *terms)
    if type(node.op) in (Sum, Prod, LogSumExp):
        kept = Nonlinear(total, (*shape[:axis], 1, *shape[axis + 1 :]))
        return kept.rearranged(lambda values: values.squeeze(axis))
    logs = formula_of(x) - total
    return Nonlinear(call("exp", logs) if type(node.op) is Softmax else logs, shape)
