"""Applies each PyTensor op to NumPy arrays, in float64."""

import contextlib
import functools
import pkgutil
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph, SymbolicOp
from pytensor.conditional.op import IfElse
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.tensor.basic import AllocEmpty
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg import Cholesky, MatrixInverse, Solve, SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.signal.conv import Convolve1d
from scipy import special

from conjmc.forms.functions import log1mexp
from conjmc.graph.evaluate.stable import StableWalker
from conjmc.graph.walk import Node, Symbol, Visit, Walker
from conjmc.numerics import dense
from conjmc.numerics.arrays import Array

_MANY = 2**12

# A `scan` keeps one compiled step with its storage, which threads would overwrite for each other.
_inner_graph_lock = threading.RLock()


def leaf_value(symbol: Symbol) -> Any:
    if isinstance(symbol, Constant):
        return widened(symbol.data)
    if not hasattr(symbol, "get_value"):
        raise NotImplementedError(f"`{symbol}` has no value")
    return widened(symbol.get_value(borrow=True))


def widened(value: Any) -> Any:
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return value.astype(float, copy=False) if is_float else value


def run(node: Node, inputs: list[Any]) -> Sequence[Any]:
    """Apply one op to arrays."""
    op = node.op
    # Most ops are of these two classes, and `isinstance` is slow on PyTensor's.
    if type(op) is DimShuffle:
        return perform(node, inputs)
    if type(op) is Elemwise and len(node.outputs) == 1:
        check_broadcast(node.inputs, inputs)
        return [_elementwise(node)(*inputs)]
    if isinstance(op, RNGConsumerOp):
        raise NotImplementedError(f"`{op_name(op)}` is random")
    if isinstance(op, Elemwise) and len(inputs) > 1:
        check_broadcast(node.inputs, inputs)
    if type(core := core_op(op)) is Cholesky:
        return [fixed_factor(inputs[0]) if core.lower else fixed_factor(inputs[0].mT).mT]
    if (function := broadcasting_function(node)) is not None:
        return [function(*inputs)]
    if isinstance(op, OpFromGraph):
        return walk_inside(op, inputs, run)
    if isinstance(op, Blockwise):
        return _loop_over_blocks(node, inputs)
    if isinstance(op, IfElse):
        count = len(node.outputs)
        return inputs[1 : 1 + count] if inputs[0] else inputs[1 + count :]
    if isinstance(op, AllocEmpty):
        return [np.zeros([int(length) for length in inputs], dtype=op.dtype)]
    return perform(node, inputs)


def evaluator(
    known: Mapping[Symbol, Any], aliases: Mapping[Symbol, Symbol] | None = None, apply: Visit = run
) -> Walker:
    return StableWalker(known, apply, leaf_value, aliases)


def walk_inside(op: Any, inputs: Sequence[Any], apply: Visit) -> list[Any]:
    """The outputs of an op that holds a graph."""
    # PyTensor's own are stable already, and that of `logsumexp` would be rewritten to itself.
    walker = Walker if isinstance(op, SymbolicOp) else StableWalker
    known = dict(zip(op.inner_inputs, inputs, strict=True))
    return walker(known, apply, leaf_value)(op.inner_outputs)


def perform(node: Node, inputs: Sequence[Any]) -> list[Any]:
    """Apply an op by its own Python implementation."""
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    with _inner_graph_lock if isinstance(node.op, HasInnerGraph) else contextlib.nullcontext():
        node.op.perform(node, list(inputs), storage)
    return [widened(cell[0]) for cell in storage]


def core_op(op: Any) -> Any:
    """The scalar or matrix op that `op` applies over its batch axes."""
    if isinstance(op, Elemwise):
        return op.scalar_op
    return op.core_op if isinstance(op, Blockwise) else op


def casts_to_integer(node: Node) -> bool:
    return isinstance(core_op(node.op), ps.Cast) and node.outputs[0].dtype[0] in "iu"


def op_name(op: Any) -> str:
    return str(getattr(core_op(op), "name", None) or type(core_op(op)).__name__).lower()


def reduced_axes(node: Node) -> tuple[int, ...]:
    """The axes of a reduction or a softmax. PyTensor lets one name the last axis of a scalar."""
    ndim, axes = node.inputs[0].type.ndim, node.op.axis
    return tuple(range(ndim)) if axes is None or not ndim else tuple(int(x) % ndim for x in axes)


def broadcasting_function(node: Node, nonempty: bool = False) -> Callable[..., Array] | None:
    """A NumPy function for the node that also accepts further leading axes, if there is one."""
    op, core = node.op, core_op(node.op)
    if isinstance(op, Elemwise) and len(node.outputs) == 1:
        return _elementwise(node)
    if isinstance(op, CAReduce) and getattr(op.scalar_op, "nfunc_spec", None):
        # With `initial`, a maximum of no elements has a value, which the op itself knows.
        needs_op = getattr(op, "initial", False) and not nonempty
        return None if needs_op else functools.partial(_reduce, node)
    if type(core) is Dot:
        return _matmul
    if type(core) is Convolve1d and node.outputs[0].dtype[0] == "f":
        full = pt.get_underlying_scalar_constant_value(node.inputs[2], raise_not_constant=False)
        return None if isinstance(full, Variable) else lambda x, y, _: _convolve(x, y, bool(full))
    if type(core) is MatrixInverse:
        return np.linalg.inv
    if type(core) is Cholesky:
        return _lower_factor if core.lower else lambda matrix: _lower_factor(matrix.mT).mT
    if (type(core) is SolveTriangular and not core.unit_diagonal) or (
        type(core) is Solve and core.assume_a == "gen"
    ):
        return functools.partial(_solve, core)
    return None


def fixed_factor(matrix: Array) -> Array:
    """The lower factor of a matrix that is symmetric, or is given by its lower triangle alone."""
    return dense.checked_cholesky(matrix) if np.triu(matrix, 1).any() else _lower_factor(matrix)


def _lower_factor(matrix: Array) -> Array:
    """PyTensor's op, which reads the lower triangle only."""
    return dense.checked_cholesky(np.where(np.tri(matrix.shape[-1], dtype=bool), matrix, matrix.mT))


def check_broadcast(symbols: Sequence[Symbol], values: Sequence[Any]) -> None:
    """PyTensor stretches only the axes that were known to have length 1 when it built the graph."""
    shapes = [x.shape if type(x) is np.ndarray else np.shape(x) for x in values]
    if len(set(shapes)) == 1:
        return
    for symbol, shape in zip(symbols, shapes, strict=True):
        if 1 not in shape:
            continue
        for axis, stretches in enumerate(symbol.type.broadcastable, -symbol.type.ndim):
            if not stretches and shape[axis] == 1 and any(other[axis] != 1 for other in shapes):
                raise ValueError(f"shapes {shapes} do not match")


def _hyp2f1(a: Array, b: Array, c: Array, x: Array) -> Array:
    """At a NaN `x` and huge parameters, SciPy's recurses until the process crashes."""
    gaps = np.isnan(x)
    return np.where(gaps, np.nan, special.hyp2f1(a, b, c, np.where(gaps, 0, x)))


_SCALAR_FUNCTIONS: dict[type, Callable[..., Any]] = {
    ps.Cast: lambda x: x,
    ps.Identity: lambda x: x,
    ps.Second: lambda like, x: np.broadcast_arrays(like, x)[1],
    ps.Clip: lambda x, low, high: np.where(x < low, low, np.where(x > high, high, x)),
    ps.Hyp2F1: _hyp2f1,
    ps.Softplus: lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    ps.Log1mexp: log1mexp,
}


@functools.cache
def _numpy_function(name: str) -> Any:
    return pkgutil.resolve_name(name if "." in name else f"numpy.{name}")


def real_ufunc(node: Node) -> np.ufunc | None:
    """The ufunc of an elementwise op with a real result. A long sum or product takes it in turn."""
    if not isinstance(node.op, Elemwise) or type(node.op.scalar_op) in _SCALAR_FUNCTIONS:
        return None
    spec = getattr(node.op.scalar_op, "nfunc_spec", None)
    if not spec or any(x.dtype[0] == "c" for x in node.inputs) or node.outputs[0].dtype[0] != "f":
        return None
    function = _numpy_function(spec[0])
    is_real = isinstance(function, np.ufunc) and "d" * function.nin + "->d" in function.types
    return function if is_real and len(node.inputs) >= function.nin else None


def _elementwise(node: Node) -> Callable[..., Array]:
    scalar_op, dtypes = node.op.scalar_op, [x.type.dtype for x in (*node.outputs, *node.inputs)]
    spec = getattr(scalar_op, "nfunc_spec", None)
    kind: type = type(scalar_op)
    if spec or kind in _SCALAR_FUNCTIONS:
        return _by_numpy(kind, spec and tuple(spec), *dtypes)
    return _casting(np.frompyfunc(scalar_op.impl, len(node.inputs), 1), kind, *dtypes)


@functools.lru_cache(maxsize=1024)
def _by_numpy(kind: type, spec: Any, output: str, *inputs: str) -> Callable[..., Array]:
    if (function := _SCALAR_FUNCTIONS.get(kind)) is None:
        pairwise, variadic = _numpy_function(spec[0]), spec[1] != len(inputs)
        function = (lambda *terms: functools.reduce(pairwise, terms)) if variadic else pairwise
    return _casting(function, kind, output, *inputs)


def _casting(apply: Any, kind: type, output: str, *inputs: str) -> Callable[..., Array]:
    """Operands take the result's dtype first, else integers would wrap, or divide as integers."""
    dtype = np.dtype(float if output[0] == "f" else output)
    if dtype.kind == "b" or any(name.startswith("complex") for name in inputs):
        return lambda *operands: np.asarray(apply(*operands), dtype)
    if issubclass(kind, ps.Switch | ps.Second):
        return lambda first, *rest: np.asarray(
            apply(first, *[np.asarray(x, dtype) for x in rest]), dtype
        )
    return lambda *operands: np.asarray(apply(*[np.asarray(x, dtype) for x in operands]), dtype)


def _reduce(node: Node, values: Array) -> Array:
    ndim, dtype = node.inputs[0].type.ndim, np.dtype(node.outputs[0].dtype)
    function = _numpy_function(node.op.scalar_op.nfunc_spec[0])
    # The terms are combined in `acc_dtype`, and only the result is cast.
    working = np.dtype(node.op.acc_dtype or dtype)
    values = np.asarray(values, dtype=float if working.kind == "f" else working)
    axes = tuple(axis - ndim for axis in reduced_axes(node))
    # NumPy is slow along a short last axis, such as that of classes, and adds in this order too.
    if axes == (-1,) and values.size > _MANY and 1 < values.shape[-1] < 8:
        reduced = functools.reduce(function, np.moveaxis(values, -1, 0))
    else:
        reduced = function.reduce(values, axis=axes)
    return np.asarray(reduced, dtype=float if dtype.kind == "f" else dtype)


def _matmul(left: Array, right: Array) -> Array:
    if right.shape[-1] == 1 and right.ndim > 2 and left.size == np.prod(left.shape[-2:]):
        # One matrix times many vectors is one product, not many.
        rows = right[..., 0] @ left.reshape(left.shape[-2:]).T
        return np.asarray(rows.reshape((1,) * (left.ndim - right.ndim) + rows.shape)[..., None])
    return np.asarray(left @ right)


def _convolve(x: Array, y: Array, full: bool) -> Array:
    """Along the last axes, in a step for each element of the shorter: an adstock's lags."""
    kernel, series = sorted((x, y), key=lambda values: values.shape[-1])
    last = kernel.shape[-1] - 1
    if full:
        series = np.pad(series, [(0, 0)] * (series.ndim - 1) + [(last, last)])
    end = series.shape[-1]
    terms = (kernel[..., [lag]] * series[..., last - lag : end - lag] for lag in range(last + 1))
    return np.asarray(functools.reduce(np.add, terms))


def _solve(op: Any, matrix: Array, values: Array) -> Array:
    columns = values[..., None] if op.b_ndim == 1 else values
    if type(op) is SolveTriangular:
        solved = dense.solve_triangular(matrix, columns, op.lower)
    else:
        solved = np.linalg.solve(matrix, columns)
    return solved[..., 0] if op.b_ndim == 1 else solved


def _loop_over_blocks(node: Node, inputs: list[Any]) -> list[Array]:
    """`Blockwise.perform` may compile its core op, so loop here."""
    batch_ndim = node.op.batch_ndim(node)
    cores = [pt.tensor(dtype=s.dtype, shape=s.type.shape[batch_ndim:]) for s in node.inputs]
    core_node = node.op.core_op.make_node(*cores)
    batch = np.broadcast_shapes(*(x.shape[:batch_ndim] for x in inputs))
    inputs = [np.broadcast_to(x, batch + x.shape[batch_ndim:]) for x in inputs]
    results = [run(core_node, [x[(*at, ...)] for x in inputs]) for at in np.ndindex(batch)]
    if not results:
        raise NotImplementedError(f"`{op_name(node.op)}` of an empty array")
    stacks = map(np.stack, zip(*results, strict=True))
    return [stack.reshape(batch + stack.shape[1:]) for stack in stacks]
