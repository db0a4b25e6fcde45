"""Records a graph as a list of NumPy calls, to be replayed on new inputs."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytensor.tensor.elemwise import Elemwise

from conjmc.graph.evaluate.interpreter import broadcasting_function, check_broadcast, evaluator, run
from conjmc.graph.walk import Node, Symbol
from conjmc.numerics.arrays import Array


@dataclass(frozen=True)
class Register:
    """Where a value that depends on the inputs is kept, and its value in a trial run, if any."""

    index: int
    trial: Any


@dataclass(frozen=True, slots=True)
class Call:
    """`registers[sets] = function(*registers[uses])`, after which those `spent` are freed."""

    node: Node
    function: Callable[..., Any]
    uses: list[int]
    sets: int | slice
    spent: list[int] = field(default_factory=list)


class Recording:
    """Computes once what does not depend on `inputs`, and lists the calls that compute the rest.

    The calls suit inputs of any length. A subclass may fit them to `trials` of the inputs instead.
    """

    def __init__(
        self,
        inputs: Iterable[Symbol],
        outputs: Sequence[Symbol],
        known: Mapping[Symbol, Any],
        aliases: Mapping[Symbol, Symbol],
        trials: Iterable[Array] = (),
    ) -> None:
        self._constants: list[Any] = []  # by register, with None for what varies
        self._calls: list[Call] = []
        start = {x: self._register(trial) for x, trial in itertools.zip_longest(inputs, trials)}
        results = evaluator({**known, **start}, aliases, self._record)(outputs)
        self._outputs = list(map(self._index, results))
        last_use = {index: call for call in self._calls for index in call.uses}
        for index in last_use.keys() - set(self._outputs):
            last_use[index].spent.append(index)

    def replay(self, inputs: Sequence[Array]) -> list[Any]:
        values = [*inputs, *self._constants[len(inputs) :]]
        for call in self._calls:
            values[call.sets] = call.function(*[values[index] for index in call.uses])
            for index in call.spent:
                values[index] = None
        return [values[index] for index in self._outputs]

    def _record(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        """The node's outputs, as registers or constants."""
        if not any(isinstance(value, Register) for value in inputs):
            return run(node, inputs)
        results = [self._register(None) for _ in node.outputs]
        if (function := broadcasting_function(node)) is None:
            return self._add(node, lambda *arrays: run(node, list(arrays)), inputs, results)
        stretching = [x for x in node.inputs if not all(x.type.broadcastable)]
        if isinstance(node.op, Elemwise) and len(stretching) > 1:
            function = functools.partial(_checked, node, function)
        self._calls.append(Call(node, function, list(map(self._index, inputs)), results[0].index))
        return results

    def _add(
        self, node: Node, function: Callable[..., Any], inputs: list[Any], results: list[Register]
    ) -> list[Register]:
        """Add the call of a function that returns a sequence."""
        sets = slice(results[0].index, results[-1].index + 1)
        self._calls.append(Call(node, function, list(map(self._index, inputs)), sets))
        return results

    def _register(self, trial: Any) -> Register:
        self._constants.append(None)
        return Register(len(self._constants) - 1, trial)

    def _index(self, value: Any) -> int:
        if isinstance(value, Register):
            return value.index
        self._constants.append(value)
        return len(self._constants) - 1


def _checked(node: Node, function: Callable[..., Array], *inputs: Array) -> Array:
    check_broadcast(node.inputs, inputs)
    return function(*inputs)
