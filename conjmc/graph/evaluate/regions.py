"""Finds the parts of a graph that PyTensor's stabilising rewrites may change.

As written, `log(1 + exp(x))` is infinite from x = 710 on, and `1 - sigmoid(x)` is 0 from x = 37.
Each such expression has a *source*, which overflows or saturates, and some arithmetic that leads to
a *sink*, which undoes that. Together they are a *region*.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import SymbolicOp
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import Constant
from pytensor.tensor import basic, linalg, math, special, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.reshape import JoinDims
from pytensor.tensor.shape import Reshape, SpecifyShape

from conjmc.graph.walk import Node, Symbol

_SOURCES = {
    *(ps.Exp, ps.Expm1, ps.Sigmoid, ps.Erf, ps.Erfc, ps.Ive, ps.Kve),
    *(special.Softmax, math.Prod, linalg.Det),
}
_LOGS = {ps.Log, ps.Log1p, special.XLogY, special.XLog1PY}
_SUMS = {ps.Add, ps.Sub, math.Sum}
_PRODUCTS = {ps.Mul, ps.TrueDiv, ps.Reciprocal, ps.Pow, ps.Sqrt}
_COPIES = {ViewOp, ps.Identity, ps.Cast}
# These are sources only for an inverse that is applied to them directly.
_INVERTIBLE = {ps.Softplus, ps.Log1mexp, ps.Tanh, ps.Sinh, ps.Cosh}
_INVERSES = {ps.Expm1, ps.Log1mexp, ps.ArcTanh, ps.ArcSinh, ps.ArcCosh}
# Rewrites look into these even where no source is behind them.
_ALWAYS_INSIDE = {*_COPIES, ps.Neg, ps.Abs, ps.Sqr, ps.Second, DimShuffle, basic.Alloc}
_BETWEEN = {
    *(*_SUMS, *_PRODUCTS, *_ALWAYS_INSIDE),
    *(subtensor.Subtensor, subtensor.AdvancedSubtensor, basic.Join, basic.MakeVector),
    *(Reshape, SpecifyShape, JoinDims),
}
_SINKS = {*_LOGS, *_INVERSES, *_PRODUCTS, ps.Add, ps.Sub}
# The depth of a region, so that a step of an unrolled recursion does not take in all the others.
_DEPTH, _DEPTH_OF_PRODUCT = 150, 25
_MOST_AXES = 16


class Step(NamedTuple):
    """An `op` on the earlier steps at `uses`, or a `number`, or one of the region's inputs."""

    type: Any
    op: Any = None
    uses: tuple[int, ...] = ()
    number: float | None = None
    input: int | None = None


@dataclass(frozen=True)
class Region:
    """The `steps` from `sources` to a sink, equal for regions that differ only in `inputs`."""

    steps: tuple[Step, ...]
    inputs: Sequence[Symbol]
    sources: Sequence[Node]


class RegionFinder:
    """Finds regions. They end at `known` symbols, and at `aliases` of anything but a sigmoid."""

    def __init__(self, known: Mapping[Symbol, Any], aliases: Mapping[Symbol, Symbol]) -> None:
        self._known, self._aliases = known, aliases
        self._traced: dict[Symbol, bool | None] = {}

    def __call__(self, symbol: Symbol) -> Region | None:
        """The region of which this is the sink, if it is one."""
        kind = self._kind(symbol)
        return self._region(symbol) if kind in _SINKS and self._is_sink(symbol, kind) else None

    def _node(self, symbol: Symbol) -> Node | None:
        """What computes it, if a region may hold that."""
        if symbol not in self._aliases:
            return None if symbol in self._known else symbol.owner
        # A variable on the unit interval is the sigmoid of its coordinate, so rounds to 1 from 37.
        target = self._aliases[symbol]
        node = None if target is symbol else self._node(target)
        is_sigmoid = node and type(getattr(node.op, "scalar_op", None)) is ps.Sigmoid
        return node if is_sigmoid else None

    def _kind(self, symbol: Symbol) -> type | None:
        """The class of that node's op, if its result is real."""
        if (node := self._node(symbol)) is None:
            return None
        op = node.op
        if type(op) is Elemwise:
            op = op.scalar_op
        elif type(op) is Blockwise and type(op.core_op) is linalg.Det:
            op = op.core_op
        return type(op) if is_real(symbol) else None

    def _is_sink(self, symbol: Symbol, kind: type | None) -> bool:
        inputs = symbol.owner.inputs
        if kind in _LOGS:
            has_source = self._trace(inputs[-1]) is not None
            return has_source or (kind is ps.Log and self._adds_one(inputs[0]))
        if kind in _INVERSES:
            return self._kind(self._unwrapped(inputs[0])) in _INVERTIBLE
        if self._trace(symbol) is None:
            return False
        if kind in _SUMS:
            return self._adds_one(symbol)
        # To divide by a bare `exp`, as a Normal does by its scale, needs no rewrite.
        divides = kind in (ps.TrueDiv, ps.Reciprocal) or (
            kind is ps.Pow and (self._number(inputs[1]) or 0) < 0
        )
        if divides and self._trace(inputs[kind is ps.TrueDiv]):
            return True
        return sum(self._trace(x) is not None for x in inputs) > 1

    def _trace(self, symbol: Symbol) -> bool | None:
        """None if no source is behind it, and else whether a sum lies in between."""
        traced, pending = self._traced, [symbol]
        while symbol not in traced:  # a loop, as graphs outgrow the call stack
            kind = self._kind(top := pending[-1])
            if kind not in _BETWEEN:
                traced[pending.pop()] = False if kind in _SOURCES else None
            elif missing := [x for x in top.owner.inputs if x not in traced]:
                pending += missing
            else:
                found = [traced[x] for x in top.owner.inputs if traced[x] is not None]
                traced[pending.pop()] = (kind in _SUMS or any(found)) if found else None
        return traced[symbol]

    def _adds_one(self, symbol: Symbol) -> bool:
        symbol = self._unwrapped(symbol)
        return self._kind(symbol) in (ps.Add, ps.Sub) and any(
            self._number(self._unwrapped(term)) in (1, -1) for term in symbol.owner.inputs
        )

    def _unwrapped(self, symbol: Symbol) -> Symbol:
        """What it is a copy or a broadcast of."""
        while (kind := self._kind(symbol)) in (*_COPIES, ps.Second, basic.Alloc, DimShuffle):
            symbol = symbol.owner.inputs[kind is ps.Second]
        return symbol

    def _number(self, symbol: Symbol) -> float | None:
        """Its value, if it is a constant with one element, or all ones."""
        if symbol.owner and type(symbol.owner.op) is DimShuffle and symbol not in self._known:
            symbol = symbol.owner.inputs[0]
        value = self._known.get(symbol, symbol.data) if isinstance(symbol, Constant) else None
        if not (isinstance(value, np.ndarray) and value.size and value.dtype.kind in "fiu"):
            return None
        first = float(value.flat[0])
        return first if value.size == 1 or (first == 1 and np.all(value == 1)) else None

    def _region(self, sink: Symbol) -> Region:
        steps: dict[Step, int] = {}
        places: dict[tuple[Symbol, bool, bool], int] = {}
        inputs: list[Symbol] = []
        sources: list[Node] = []
        # `log(1 + x)` has no source.
        forced = {sink, *filter(self._adds_one, [self._unwrapped(sink.owner.inputs[-1])])}

        def place(symbol: Symbol, real: bool, past_source: bool, depth: int) -> int:
            if (symbol, real, past_source) not in places:
                places[symbol, real, past_source] = add(symbol, real, past_source, depth)
            return places[symbol, real, past_source]

        def add(symbol: Symbol, real: bool, past_source: bool, depth: int) -> int:
            kind, node = self._kind(symbol), self._node(symbol)
            general = _general(symbol.type, real)
            inside = (
                kind in _ALWAYS_INSIDE
                or kind in _INVERTIBLE
                or (not past_source and (symbol in forced or self._trace(symbol) is not None))
            )
            if real and (number := self._number(symbol)) is not None:
                step = Step(_tensor_type("float64", symbol.type.shape), number=number)
            elif node is None or not inside or depth > _DEPTH:
                same = (i for i, x in enumerate(inputs) if self._are_same(x, symbol))
                if (index := next(same, len(inputs))) == len(inputs):
                    inputs.append(symbol)
                step = Step(general, input=index)
            elif kind in _COPIES:
                return place(node.inputs[0], True, past_source, depth + 1)
            else:
                if kind in _SOURCES:
                    sources.append(node)
                    past_source = kind is not math.Prod  # its log needs its terms' signs
                depth += _DEPTH_OF_PRODUCT if kind in _PRODUCTS else 1
                casts = isinstance(node.op, Elemwise | SymbolicOp)
                uses = [place(x, casts or is_real(x), past_source, depth) for x in node.inputs]
                step = Step(general, node.op, tuple(uses))
                if kind is ps.Reciprocal:  # in a product, PyTensor finds a sigmoid only in 1 / x
                    one = Step(_tensor_type("float64", (1,) * general.ndim), number=1.0)
                    step = Step(general, pt.true_div, (steps.setdefault(one, len(steps)), *uses))
            return steps.setdefault(step, len(steps))

        place(sink, True, False, 0)
        return Region(tuple(steps), inputs, sources)

    def _are_same(self, first: Symbol, second: Symbol, depth: int = 8) -> bool:
        """Whether they are one expression written twice, which PyTensor would merge."""
        if first is second or first.type != second.type:
            return first is second
        both = first, second
        if all(isinstance(x, Constant) for x in both):
            values = [self._known.get(x, x.data) for x in both]
            dense = all(isinstance(x, np.ndarray | np.generic) for x in values)
            return dense and np.array_equal(*values)
        left, right = map(self._node, both)
        if not depth or left is None or right is None:
            return False
        if (left.op, first.index, len(left.inputs)) != (right.op, second.index, len(right.inputs)):
            return False
        pairs = zip(left.inputs, right.inputs, strict=True)
        return all(self._are_same(x, y, depth - 1) for x, y in pairs)


def is_real(symbol: Symbol) -> bool:
    return isinstance(symbol.type, pt.TensorType) and symbol.type.dtype[0] == "f"


def _general(given: Any, real: bool) -> Any:
    """The type without its lengths, and if `real` in float64, as the evaluator computes."""
    if not isinstance(given, pt.TensorType):
        return given
    if not real and given.ndim == 1 and (given.shape[0] or 0) <= _MOST_AXES:  # it may be a shape
        return given
    lengths = tuple(1 if stretches else None for stretches in given.broadcastable)
    return _tensor_type("float64" if real else given.dtype, lengths)


@functools.lru_cache(maxsize=256)
def _tensor_type(dtype: str, shape: tuple[int | None, ...]) -> Any:
    return pt.TensorType(dtype, shape=shape)
