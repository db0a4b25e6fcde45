"""Writes a parameter as a sum of terms, each some data times an element of a *feature*.

A feature is an expression of the free variables alone, such as `mu + tau * z`. The rows then bear
on the variables only through sums of their weights, whatever route the model takes.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.linalg import MatrixInverse
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.special import Softmax
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from conjmc.arrays import Array
from conjmc.forms.base import Unsupported
from conjmc.graph.evaluate import core_op
from conjmc.graph.model import ModelGraph
from conjmc.graph.rearrange import IDENTITIES, moved_inputs
from conjmc.graph.walk import Node, Symbol, Walker

# f(a * b) = f(a) * f(b)
_MULTIPLICATIVE = (ps.Reciprocal, ps.Sqr, ps.Sqrt, ps.Abs, ps.Sign, ps.Pow)
_MOST_TERMS = 5000


@dataclass(frozen=True)
class Feature:
    """`size` scalars, vectors or matrices. `at` writes the expression of those with given codes.

    Only the codes that data names are ever written, so `size` may be huge.
    """

    size: int
    at: Callable[[Array], Symbol]

    def __post_init__(self) -> None:
        if self.size >= 2**62:
            raise Unsupported


@dataclass(frozen=True)
class Term:
    """`weight * feature[code]`, summed over a first axis if `summed`.

    `weight` and `code` are expressions of the data that broadcast to the parameter's shape.
    A term that is data alone has no feature, and None is a weight of 1.
    """

    weight: Symbol
    feature: Feature | None = None
    code: Symbol = None
    summed: bool = False

    def moved(self, move: Callable[[Symbol], Symbol], summed: bool | None = None) -> "Term":
        weight, code = (None if x is None else move(x) for x in (self.weight, self.code))
        return Term(weight, self.feature, code, self.summed if summed is None else summed)


class _Uses(NamedTuple):
    free: bool
    data: bool


class FeatureReader:
    """Reads expressions of the free variables and the `inputs`, or raises `Unsupported`.

    `core` is the number of last axes that a feature holds whole: 1 for a vector, 2 for a matrix.
    """

    def __init__(
        self, graph: ModelGraph, inputs: Iterable[Symbol], point: Mapping[str, Array]
    ) -> None:
        known = dict.fromkeys(inputs, _Uses(False, True))
        known |= {variable.symbol: _Uses(True, False) for variable in graph.free}
        self._uses = Walker(known, _combined_uses, lambda _: _Uses(False, False))
        self._evaluate = graph.evaluator(point)
        self._elements: dict[tuple[Symbol, int], Term | None] = {}

    def is_data(self, symbol: Symbol) -> bool:
        return not self._uses([symbol])[0].free

    def terms(self, symbol: Symbol, core: int) -> list[Term]:
        """A sum."""
        if not all(self._uses([symbol])[0]):
            return [self.product(symbol, core)]
        node = symbol.owner
        op, inputs = core_op(node.op), node.inputs
        if passed := _passed_on(node, core):
            return passed.of(self.terms(passed.symbol, passed.core))
        if isinstance(op, ps.Add):
            return [term for x in inputs for term in self.terms(x, core)]
        if isinstance(op, ps.Sub | ps.Neg):
            kept = self.terms(inputs[0], core) if len(inputs) > 1 else []
            return kept + _products(self.terms(inputs[-1], core), [Term(pt.constant(-1.0))])
        if isinstance(op, ps.Mul):
            return functools.reduce(_products, (self.terms(x, core) for x in inputs))
        if isinstance(op, ps.TrueDiv):
            below = _applied(pt.reciprocal, self.product(inputs[1], core))
            return _products(self.terms(inputs[0], core), [below])
        if isinstance(op, ps.Switch) and self.is_data(inputs[0]):
            masks = (Term(test(inputs[0], 0).astype("float64")) for test in (pt.neq, pt.eq))
            pairs = zip(inputs[1:], masks, strict=True)
            return [term for x, mask in pairs for term in _products(self.terms(x, core), [mask])]
        if type(op) is Sum and op.axis is not None and len(op.axis) == 1:
            return self._summed(inputs[0], op.axis[0] % inputs[0].ndim, core)
        if type(op) is Dot and core < 2 and (not core or self.is_data(inputs[0])):
            rows = [t.moved(lambda x: x[..., None]) for t in self._summed(inputs[0], -1, 0)]
            columns = [
                t.moved(lambda x: x[..., None, :]) for t in self._summed(inputs[1], -2, core)
            ]
            return _products(rows, columns, along_one_sum=True)
        return [self.product(symbol, core)]

    def product(self, symbol: Symbol, core: int) -> Term:
        """One term."""
        uses = self._uses([symbol])[0]
        if not uses.free and (uses.data or core < 2):
            return Term(symbol.astype("float64"))
        if element := self._try_element(symbol, core):
            return element
        node = symbol.owner
        op, (first, *others) = core_op(node.op), node.inputs
        if passed := _passed_on(node, core):
            return passed.of([self.product(passed.symbol, passed.core)])[0]
        if isinstance(op, ps.Mul):
            return functools.reduce(_product, (self.product(x, core) for x in node.inputs))
        if isinstance(op, ps.TrueDiv):
            return self.product(first * pt.reciprocal(others[0]), core)
        if isinstance(op, ps.Exp) and first.owner and isinstance(core_op(first.owner.op), ps.Add):
            return self.product(pt.mul(*map(pt.exp, first.owner.inputs)), core)
        if isinstance(op, _MULTIPLICATIVE) and not any(any(self._uses([x])[0]) for x in others):
            exponents = [np.unique(x) for x in self._evaluate(others)]
            if all(len(x) == 1 for x in exponents):
                scalars = [pt.constant(float(x[0]), dtype="float64") for x in exponents]
                return _applied(lambda x: node.op(x, *scalars), self.product(first, core))
        if type(op) is MatrixInverse and core == 2:
            term = self.product(first, core)
            inverse = _applied(pt.linalg.inv, dataclasses.replace(term, weight=None))
            return _product(inverse, _applied(pt.reciprocal, Term(scalar_weight(term, core))))
        raise Unsupported

    def element(self, symbol: Symbol, core: int) -> Term:
        """One term with no weight."""
        if (found := self._try_element(symbol, core)) is None:
            raise Unsupported
        return found

    def _try_element(self, symbol: Symbol, core: int) -> Term | None:
        if (symbol, core) not in self._elements:
            try:
                self._elements[symbol, core] = self._element(symbol, core)
            except Unsupported:
                self._elements[symbol, core] = None
        return self._elements[symbol, core]

    def _element(self, symbol: Symbol, core: int) -> Term:
        if not self._uses([symbol])[0].data:
            return _leaf(symbol, np.shape(self._evaluate([symbol])[0]), core)
        if (node := symbol.owner) is None:
            raise Unsupported
        op, moved = node.op, moved_inputs(node)
        if passed := _passed_on(node, core):
            return passed.of([self.element(passed.symbol, passed.core)])[0]
        if moved:
            if not (_keeps_core(node, core) and len(node.outputs) == 1):
                raise Unsupported
            return self._moved(node, moved, core)
        if isinstance(op, Softmax) and core == 1 and op.axis in (-1, (-1,), (symbol.ndim - 1,)):
            function = functools.partial(pt.special.softmax, axis=-1)
            return _combined(function, [self.element(node.inputs[0], core)])
        whole = isinstance(op, Blockwise) and {*map(len, op.inputs_sig + op.outputs_sig)} == {core}
        if (isinstance(op, Elemwise) or whole) and len(node.outputs) == 1:
            return _combined(op, [self.element(x, core) for x in node.inputs])
        raise Unsupported

    def _moved(self, node: Node, moved: range, core: int) -> Term:
        """An op that moves elements moves their codes alike."""
        inputs, features = list(node.inputs), list[Feature]()
        if not all(self.is_data(x) for i, x in enumerate(inputs) if i not in moved):
            raise Unsupported
        for i in moved:
            term = self.element(inputs[i], core)
            assert term.feature is not None
            start = sum(feature.size for feature in features)
            inputs[i] = _filling(inputs[i], term.code + start if start else term.code, core)
            features.append(term.feature)
        return Term(None, _joined(features, core), node.op(*inputs))

    def _summed(self, symbol: Symbol, axis: int, core: int) -> list[Term]:
        terms, axis = self.terms(symbol, core), axis % symbol.ndim
        if axis >= symbol.ndim - core or any(term.summed for term in terms):
            raise Unsupported

        def first(x: Symbol) -> Symbol:
            x = pt.shape_padleft(x, symbol.ndim - x.ndim)
            if x.type.broadcastable[axis]:  # it counts once for each element of the sum
                length = [symbol.shape[axis] if i == axis else 1 for i in range(symbol.ndim)]
                x = pt.second(pt.zeros(length), x)
            return pt.moveaxis(x, axis, 0)

        return [term.moved(first, summed=True) for term in terms]


def scalar_weight(term: Term, core: int) -> Symbol:
    """The weight, which must be the same all through each vector or matrix."""
    weight = pt.constant(1.0, dtype="float64") if term.weight is None else term.weight
    if term.feature is not None and not all(weight.type.broadcastable[::-1][:core]):
        raise Unsupported
    return weight


def _combined_uses(node: Node, inputs: list[_Uses]) -> list[_Uses]:
    by_value = inputs[1:] if isinstance(core_op(node.op), ps.Second | Shape | Shape_i) else inputs
    uses = _Uses(any(x.free for x in by_value), any(x.data for x in inputs))
    return [uses] * len(node.outputs)


@dataclass(frozen=True)
class _Passed:
    """An op that hands on one input, perhaps with its axes in a new `order`."""

    symbol: Symbol
    core: int
    order: Sequence[Any] | None = None
    added: int = 0

    def of(self, terms: list[Term]) -> list[Term]:
        return terms if self.order is None else list(map(self._shuffled, terms))

    def _shuffled(self, term: Term) -> Term:
        assert self.order is not None
        order = [*[0][: term.summed], *(i if i == "x" else i + term.summed for i in self.order)]
        ndim = self.symbol.ndim + term.summed
        term = term.moved(lambda x: pt.shape_padleft(x, ndim - x.ndim).dimshuffle(order))
        if term.feature is None or not self.added:
            return term
        widened = _mapped(functools.partial(pt.shape_padright, n_ones=self.added), [term.feature])
        return dataclasses.replace(term, feature=widened)


def _passed_on(node: Node, core: int) -> _Passed | None:
    op, first = core_op(node.op), node.inputs[0]
    floats = isinstance(op, ps.Cast) and node.outputs[0].dtype == "float64"
    if floats or isinstance(op, (*IDENTITIES, ps.Identity, SpecifyShape, CheckAndRaise)):
        return _Passed(first, core)
    if isinstance(op, ps.Second):
        return _Passed(node.inputs[1], core)
    if isinstance(op, Alloc):
        order = [*"x" * (node.outputs[0].ndim - first.ndim), *range(first.ndim)]
    elif isinstance(op, DimShuffle):
        order = list(op.new_order)
    else:
        return None
    last = order[len(order) - core :]
    if last == ["x"] * core:
        return _Passed(first, 0, order, core)
    if last != list(range(first.ndim - core, first.ndim)):
        raise Unsupported
    return _Passed(first, core, order)


def _keeps_core(node: Node, core: int) -> bool:
    if isinstance(node.op, Subtensor | AdvancedSubtensor):
        entries = node.op.idx_list[node.inputs[0].ndim - core :]
        return all(entry == slice(None) for entry in entries)
    is_switch = isinstance(core_op(node.op), ps.Switch)
    return not core or (is_switch and all(node.inputs[0].type.broadcastable[-core:]))


def _filling(symbol: Symbol, code: Symbol, core: int) -> Symbol:
    batch = tuple(symbol.shape)[: symbol.ndim - core]
    return pt.second(pt.zeros((*batch, *[1] * core)) if core else symbol, code)


def _leaf(symbol: Symbol, shape: tuple[int, ...], core: int) -> Term:
    batch, own = shape[: len(shape) - core], shape[len(shape) - core :]
    size = math.prod(batch)

    def at(codes: Array) -> Symbol:
        if size == 1:
            return pt.reshape(symbol, (1,) * codes.ndim + own)
        return pt.reshape(symbol, (size, *own))[codes]

    return Term(None, Feature(size, at), pt.constant(np.arange(size).reshape(batch + (1,) * core)))


def _mapped(function: Callable[..., Symbol], features: Sequence[Feature]) -> Feature:
    """A function of every combination of the features' elements, numbered in C order."""
    sizes = [feature.size for feature in features]

    def at(codes: Array) -> Symbol:
        pairs = zip(features, np.unravel_index(codes, sizes), strict=True)
        return function(*(feature.at(own) for feature, own in pairs))

    return Feature(math.prod(sizes), at)


def _joined(features: Sequence[Feature], core: int) -> Feature:
    """The features' elements, end to end."""
    if len(features) == 1:
        return features[0]
    first, rest = features[0], _joined(features[1:], core)

    def at(codes: Array) -> Symbol:
        own = codes < first.size
        choices = first.at(np.where(own, codes, 0)), rest.at(np.where(own, 0, codes - first.size))
        return pt.switch(own.reshape(own.shape + (1,) * core), *choices)

    return Feature(first.size + rest.size, at)


def _combined(function: Callable[..., Symbol], terms: Sequence[Term]) -> Term:
    features = [term.feature for term in terms if term.feature is not None]
    feature, code = _mapped(function, features), terms[0].code
    for term, own in zip(terms[1:], features[1:], strict=True):
        code = code * np.int64(own.size) + term.code if own.size > 1 else code
    return Term(None, feature, code)


def _applied(function: Callable[[Symbol], Symbol], term: Term) -> Term:
    weight = None if term.weight is None else function(term.weight)
    return Term(weight, term.feature and _mapped(function, [term.feature]), term.code)


def _product(left: Term, right: Term) -> Term:
    live = [term for term in (left, right) if term.feature is not None]
    both = _combined(operator.mul, live) if len(live) > 1 else (*live, Term(None))[0]
    weights = [term.weight for term in (left, right) if term.weight is not None]
    weight = functools.reduce(operator.mul, weights) if weights else None
    return Term(weight, both.feature, both.code, left.summed or right.summed)


def _products(left: list[Term], right: list[Term], along_one_sum: bool = False) -> list[Term]:
    two_sums = any(term.summed for term in left) and any(term.summed for term in right)
    if (two_sums and not along_one_sum) or len(left) * len(right) > _MOST_TERMS:
        raise Unsupported
    return list(itertools.starmap(_product, itertools.product(left, right)))
