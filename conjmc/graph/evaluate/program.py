"""A graph prepared for being run on many batches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.extra_ops import Unique
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor

from conjmc.graph.evaluate import overflow, scans
from conjmc.graph.evaluate.batched import batched_function
from conjmc.graph.evaluate.familiar import require_familiar
from conjmc.graph.evaluate.interpreter import run, walk_inside
from conjmc.graph.evaluate.rearrange import UPDATES
from conjmc.graph.evaluate.recording import Call, Recording, Register
from conjmc.graph.walk import Node, Symbol
from conjmc.numerics.arrays import Array


@dataclass(frozen=True)
class Outputs:
    """A run's outputs, and for each the draws at which anything behind it `overflowed`."""

    outputs: list[Array]
    overflowed: list[Array | None]
    underflowed: bool


class Program(Recording):
    """Maps batches of `inputs` to batches of `outputs`, each along a first axis.

    One trial run, on the values that `inputs` holds, computes all that does not depend on them and
    chooses a NumPy call for every other node. `work` counts the elements that one draw computes,
    and `peak` the most in one array.
    """

    def __init__(
        self,
        inputs: Mapping[Symbol, Array],
        outputs: Sequence[Symbol],
        known: Mapping[Symbol, Any],
        aliases: Mapping[Symbol, Symbol],
    ) -> None:
        self.work, self.peak = 0, 1
        super().__init__(inputs, outputs, known, aliases, inputs.values())
        self._silent = {call.node for call in self._calls if overflow.overflows_silently(call.node)}

    def __call__(self, inputs: Sequence[Array], count: int) -> list[Array]:
        return self.run(inputs, count).outputs

    def run(self, inputs: Sequence[Array], count: int, saturate: bool = False) -> Outputs:
        """Run on `count` draws. With `saturate`, nothing overflows to inf or underflows to 0."""
        overflowed: dict[int, Array] = {}

        def monitored(call: Call, arguments: list[Any]) -> Sequence[Array]:
            results: Sequence[Array] = call.function(*arguments)
            masks = [overflowed[i] for i in call.uses if i in overflowed] if overflowed else []
            if flags.overflow or call.node in self._silent:
                masks += filter(np.any, map(overflow.has_infinity, results))
                results = list(map(overflow.capped, results)) if saturate else results
                flags.overflow = False
            if saturate:
                results = [overflow.floored(call.node, arguments, x) for x in results]
            if masks:
                registers = range(len(self._constants))[cast(slice, call.sets)]
                overflowed.update(dict.fromkeys(registers, functools.reduce(np.logical_or, masks)))
            return results

        with (flags := overflow.FloatErrors()).active():
            values = self.replay(inputs, monitored)
        outputs = [
            x if self._constants[index] is None else np.broadcast_to(x, (count, *np.shape(x)))
            for index, x in zip(self._outputs, values, strict=True)
        ]
        return Outputs(outputs, list(map(overflowed.get, self._outputs)), flags.underflow)

    def _register(self, trial: Array) -> Register:
        self.work, self.peak = self.work + trial.size, max(self.peak, trial.size)
        return super()._register(trial)

    def _record(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        require_familiar([node])
        batched = [isinstance(x, Register) for x in inputs]
        if not any(batched):
            return run(node, inputs)
        if isinstance(node.op, OpFromGraph):
            return walk_inside(node.op, inputs, self._record)
        arrays = [x.trial if isinstance(x, Register) else x for x in inputs]
        if isinstance(node.op, Shape | Shape_i):
            return run(node, [arrays[0][0]])
        # A mask that depends on the inputs makes shapes do so too, which one trial cannot tell.
        if isinstance(node.op, Nonzero | Unique) or (
            isinstance(node.op, (AdvancedSubtensor, *UPDATES))
            and any(x.trial.dtype == bool for x in inputs[1:] if isinstance(x, Register))
        ):
            raise NotImplementedError("a shape depends on the value of a free variable")
        if scans.may_stop_early(node):
            raise NotImplementedError("the length of a `scan` depends on a free variable")
        if scans.can_unroll(node, inputs, _length):
            return self._unroll(node, inputs)
        return self._try(node, batched_function(node, arrays, batched), inputs)

    def _unroll(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        def row(values: Any, index: int) -> Any:
            if not isinstance(values, Register):
                return values[index, ...]
            return self._try(node, lambda x: [x[:, index]], [values])[0]

        def stack(*rows: Array) -> list[Array]:
            return [np.stack(np.broadcast_arrays(*rows), axis=1)]

        step = functools.partial(walk_inside, node.op, apply=self._record)
        return [
            self._try(node, stack, rows)[0]
            if any(isinstance(x, Register) for x in rows)
            else np.stack(rows)
            for rows in scans.unrolled(node.op, inputs, row, step)
        ]

    def _try(self, node: Node, function: Callable[..., Any], inputs: list[Any]) -> list[Register]:
        """Add a call, and make it on the trial values."""
        trials = function(*(x.trial if isinstance(x, Register) else x for x in inputs))
        return self._add(node, function, inputs, list(map(self._register, trials)))


def _length(value: Any) -> int:
    return len(value.trial[0] if isinstance(value, Register) else value)
