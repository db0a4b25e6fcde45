"""Expressions in the remainder alone, which forms treat as given."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.tensor.math import Dot, Sum

from conjmc.forms.algebra import Value
from conjmc.forms.base import Form, Unsupported
from conjmc.forms.monomial import Monomial
from conjmc.forms.scaled import Scaled
from conjmc.forms.tape import Columns
from conjmc.graph.evaluate import rearrange
from conjmc.graph.evaluate.batched import Batch, batch_evaluator, per_draw
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Node, Symbol
from conjmc.numerics.arrays import Array, Shape

type Rule = Callable[[Node, list[Value]], Sequence[Value]]

POWERS = (ps.Pow, ps.Reciprocal, ps.Sqr, ps.Sqrt, ps.Abs, ps.Sign)  # f(a b) = f(a) f(b)
_PRODUCTS = (ps.Mul, ps.TrueDiv, ps.Neg, ps.Second, ps.Identity, *rearrange.IDENTITIES)
SUMS = (ps.Add, ps.Sub, Sum, *rearrange.UPDATES)


@dataclass(frozen=True, eq=False)
class Deferred(Form):
    """An expression that gets keys only if a conjugate term turns out to need it."""

    names: frozenset[str]
    symbol: Symbol
    givens: "Givens"
    inputs: Sequence[Value] | None = None
    size = 0  # it holds no numbers

    @functools.cached_property
    def shape(self) -> Shape:
        return self.givens.shape(self.symbol)


class Givens:
    """Keys for expressions in the remainder, of which `reference` holds a batch of one draw."""

    def __init__(self, graph: ModelGraph, reference: Mapping[str, Array], columns: Columns) -> None:
        self.columns = columns
        symbols = {name: graph.variables[name].symbol for name in reference}
        self.leaves = {s: Deferred(frozenset([name]), s, self) for name, s in symbols.items()}
        known = graph.known({name: Batch(value) for name, value in reference.items()})
        self._evaluate = batch_evaluator(known, 1, None, graph.observations)
        self._resolved: dict[tuple[Symbol, bool], Value] = {}

    def shape(self, symbol: Symbol) -> Shape:
        return per_draw(self._evaluate([symbol])[0], 1).shape[1:]

    def cut(self, form: Deferred, function: Callable[[Array], Array] = np.asarray) -> Scaled:
        """Give each element of `function(form)` its own key."""
        key = self.columns.tape.source(form.symbol, form.shape, function)
        ones = Monomial.constant(np.broadcast_to(1.0, form.shape))
        return Scaled(form.names, ones, key, self.columns)

    def resolve(self, form: Value, rule: Rule, linear: bool) -> Value:
        """A scaled form, or if `linear` perhaps an affine one, that takes as few keys as it can.

        `sigma[group] * weights` needs a key for each group, not for each row.
        """
        if not isinstance(form, Deferred):
            return form
        if (form.symbol, linear) not in self._resolved:
            try:
                resolved = self._by_structure(form, rule, linear)
            except (Unsupported, RecursionError):
                resolved = self.cut(form)
            self._resolved[form.symbol, linear] = resolved
        return self._resolved[form.symbol, linear]

    def _by_structure(self, form: Deferred, rule: Rule, linear: bool) -> Value:
        if form.inputs is None:
            raise Unsupported
        node = form.symbol.owner
        op, moved = core_op(node.op), rearrange.moved_inputs(node)
        given = [i for i, value in enumerate(form.inputs) if isinstance(value, Form)]
        if isinstance(op, ps.Second):
            given = [1]
        if moved:
            known = set(given) <= set(moved)
        elif isinstance(op, POWERS):
            known, linear = given == [0], False
        elif isinstance(op, _PRODUCTS):
            known = True
            linear = linear and len(given) == 1 and not (isinstance(op, ps.TrueDiv) and given[0])
        else:
            known = linear and (isinstance(op, SUMS) or (type(op) is Dot and len(given) == 1))
        if not known:
            raise Unsupported
        inputs: list[Any] = [
            self.resolve(value, rule, linear) if i in given else value
            for i, value in enumerate(form.inputs)
        ]
        return rule(node, inputs)[form.symbol.index]
