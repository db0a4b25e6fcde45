"""A graph prepared for being run many times, on inputs of any length."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytensor.tensor.elemwise import Elemwise

from conjmc.graph.evaluate.interpreter import (
    broadcasting_function,
    check_broadcast,
    leaf_value,
    run,
)
from conjmc.graph.evaluate.stable import StableWalker
from conjmc.graph.walk import Node, Symbol
from conjmc.numerics.arrays import Array


@dataclass(frozen=True)
class _Varying:
    place: int


class Recipe:
    """What does not depend on `inputs` is computed once, and the rest is a list of NumPy calls."""

    def __init__(
        self,
        inputs: Sequence[Symbol],
        outputs: Sequence[Symbol],
        known: Mapping[Symbol, Any],
        aliases: Mapping[Symbol, Symbol],
    ) -> None:
        self._start: list[Any] = [None] * len(inputs)
        self._steps: list[tuple[Callable[..., Any], list[int], int | slice]] = []
        varying = {symbol: _Varying(place) for place, symbol in enumerate(inputs)}
        results = StableWalker({**known, **varying}, self._record, leaf_value, aliases)(outputs)
        self._outputs = [self._place(result) for result in results]
        last_use = {place: i for i, (_, uses, _) in enumerate(self._steps) for place in uses}
        self._spent: list[list[int]] = [[] for _ in self._steps]
        for place in last_use.keys() - set(self._outputs):
            self._spent[last_use[place]].append(place)

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        values = [*inputs, *self._start[len(inputs) :]]
        for (function, uses, sets), spent in zip(self._steps, self._spent, strict=True):
            values[sets] = function(*[values[place] for place in uses])
            for place in spent:
                values[place] = None
        return [values[place] for place in self._outputs]

    def _place(self, value: Any) -> int:
        if isinstance(value, _Varying):
            return value.place
        self._start.append(value)
        return len(self._start) - 1

    def _record(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        if not any(isinstance(value, _Varying) for value in inputs):
            return run(node, inputs)
        uses = [self._place(value) for value in inputs]
        places = [self._place(None) for _ in node.outputs]
        if (function := broadcasting_function(node)) is not None:
            stretching = [x for x in node.inputs if not all(x.type.broadcastable)]
            if isinstance(node.op, Elemwise) and len(stretching) > 1:
                function = functools.partial(_checked, node, function)
            self._steps.append((function, uses, places[0]))
        else:
            self._steps.append(
                (functools.partial(_run, node), uses, slice(places[0], places[-1] + 1))
            )
        return [_Varying(place) for place in places]


def _checked(node: Node, function: Callable[..., Array], *inputs: Array) -> Array:
    check_broadcast(node.inputs, inputs)
    return function(*inputs)


def _run(node: Node, *inputs: Any) -> Sequence[Any]:
    return run(node, list(inputs))
