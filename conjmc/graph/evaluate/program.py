"""A graph prepared for being run on many batches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.extra_ops import Unique
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor

from conjmc.graph.evaluate import overflow, scans
from conjmc.graph.evaluate.batched import batched_function
from conjmc.graph.evaluate.familiar import require_familiar
from conjmc.graph.evaluate.interpreter import leaf_value, run
from conjmc.graph.evaluate.rearrange import UPDATES
from conjmc.graph.evaluate.stable import StableWalker, walk_inside
from conjmc.graph.walk import Node, Symbol
from conjmc.numerics.arrays import Array


@dataclass(frozen=True)
class _Register:
    """Where a value that differs between draws is kept, and its value in the trial run."""

    index: int
    trial: Array


@dataclass(frozen=True)
class _Step:
    node: Node
    function: Callable[..., Sequence[Array]]
    uses: list[Any]
    sets: list[int]
    silent: bool  # it may overflow without a flag


@dataclass(frozen=True)
class Outputs:
    """`overflowed` has, for each output, the draws at which anything behind it overflowed."""

    outputs: list[Array]
    overflowed: list[Array | None]
    underflowed: bool


class Program:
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
        self._steps: list[_Step] = []
        self._registers, self.work, self.peak = 0, 0, 1
        start = {symbol: self._register(value) for symbol, value in inputs.items()}
        results = StableWalker({**known, **start}, self._record, leaf_value, aliases)(outputs)
        self.trial = [x.trial if isinstance(x, _Register) else np.asarray(x)[None] for x in results]
        self._outputs = [_place(x) for x in results]
        last_use = {
            x.index: i
            for i, step in enumerate(self._steps)
            for x in step.uses
            if isinstance(x, _Place)
        }
        kept = {x.index for x in self._outputs if isinstance(x, _Place)}
        self._spent: list[list[int]] = [[] for _ in self._steps]
        for index in last_use.keys() - kept:
            self._spent[last_use[index]].append(index)

    def __call__(self, inputs: Sequence[Array], count: int) -> list[Array]:
        return self.run(inputs, count).outputs

    def run(self, inputs: Sequence[Array], count: int, saturate: bool = False) -> Outputs:
        """With `saturate`, what overflows is the largest float, and what underflows is not zero."""
        values: dict[int, Array] = dict(enumerate(inputs))
        overflowed: dict[int, Array] = {}
        with (watch := overflow.FloatErrors()).active():
            for step, spent in zip(self._steps, self._spent, strict=True):
                uses = [values[x.index] if type(x) is _Place else x for x in step.uses]
                results, masks = step.function(*uses), []
                if overflowed:
                    earlier = (x.index for x in step.uses if type(x) is _Place)
                    masks = [overflowed[index] for index in earlier if index in overflowed]
                if watch.overflow or step.silent:
                    masks += filter(np.any, map(overflow.has_infinity, results))
                    results = list(map(overflow.capped, results)) if saturate else results
                    watch.overflow = False
                if saturate:
                    results = [overflow.floored(step.node, uses, x) for x in results]
                if masks:
                    overflowed |= dict.fromkeys(step.sets, functools.reduce(np.logical_or, masks))
                values.update(zip(step.sets, results, strict=True))
                for index in spent:
                    del values[index]
        outputs = [
            values[x.index] if isinstance(x, _Place) else np.broadcast_to(x, (count, *np.shape(x)))
            for x in self._outputs
        ]
        behind = [overflowed.get(x.index) if isinstance(x, _Place) else None for x in self._outputs]
        return Outputs(outputs, behind, watch.underflow)

    def _register(self, trial: Array) -> _Register:
        self._registers += 1
        self.work, self.peak = self.work + trial.size, max(self.peak, trial.size)
        return _Register(self._registers - 1, trial)

    def _record(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        require_familiar([node])
        batched = [isinstance(x, _Register) for x in inputs]
        if not any(batched):
            return run(node, inputs)
        if isinstance(node.op, OpFromGraph):
            return walk_inside(node.op, inputs, self._record, leaf_value)
        arrays = [x.trial if isinstance(x, _Register) else x for x in inputs]
        if isinstance(node.op, Shape | Shape_i):
            return run(node, [arrays[0][0]])
        # A mask that depends on the inputs makes shapes do so too, which one trial cannot tell.
        if isinstance(node.op, Nonzero | Unique) or (
            isinstance(node.op, (AdvancedSubtensor, *UPDATES))
            and any(x.trial.dtype == bool for x in inputs[1:] if isinstance(x, _Register))
        ):
            raise NotImplementedError("a shape depends on the value of a free variable")
        if scans.may_stop_early(node):
            raise NotImplementedError("the length of a `scan` depends on a free variable")
        if scans.can_unroll(node, inputs, _length):
            return self._unroll(node, inputs)
        return self._add(node, batched_function(node, arrays, batched), inputs)

    def _unroll(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        def row(values: Any, index: int) -> Any:
            if not isinstance(values, _Register):
                return values[index, ...]
            return self._add(node, lambda x: [x[:, index]], [values])[0]

        def stack(*rows: Array) -> list[Array]:
            return [np.stack(np.broadcast_arrays(*rows), axis=1)]

        step = functools.partial(walk_inside, node.op, apply=self._record, leaf=leaf_value)
        return [
            self._add(node, stack, rows)[0]
            if any(isinstance(x, _Register) for x in rows)
            else np.stack(rows)
            for rows in scans.unrolled(node.op, inputs, row, step)
        ]

    def _add(
        self, node: Node, function: Callable[..., Sequence[Array]], inputs: Sequence[Any]
    ) -> list[_Register]:
        trials = function(*(x.trial if isinstance(x, _Register) else x for x in inputs))
        results = list(map(self._register, trials))
        uses, sets = list(map(_place, inputs)), [x.index for x in results]
        self._steps.append(_Step(node, function, uses, sets, overflow.overflows_silently(node)))
        return results


@dataclass(frozen=True)
class _Place:
    index: int


def _length(value: Any) -> int:
    return len(value.trial[0] if isinstance(value, _Register) else value)


def _place(value: Any) -> Any:
    return _Place(value.index) if isinstance(value, _Register) else value
