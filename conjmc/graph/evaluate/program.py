"""A graph prepared for being run on many batches."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile.builders import OpFromGraph
from pytensor.scalar import Switch
from pytensor.scalar.math import GammaLn
from pytensor.tensor.basic import Nonzero
from pytensor.tensor.extra_ops import Unique
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor

from conjmc.graph.evaluate import branches, overflow, scans
from conjmc.graph.evaluate.batched import Loop, batched_function
from conjmc.graph.evaluate.familiar import require_familiar
from conjmc.graph.evaluate.interpreter import core_op, real_ufunc, run, walk_inside
from conjmc.graph.evaluate.rearrange import UPDATES
from conjmc.graph.evaluate.recording import Call, Recording, Register
from conjmc.graph.evaluate.regions import is_real
from conjmc.graph.walk import Node, Symbol
from conjmc.numerics.arrays import Array

_NEGLIGIBLE_ROUNDING = 1e-10  # of a term, even in a hundred million rows
_NEUTRAL: dict[np.ufunc, int] = {
    np.add: 0,
    np.subtract: 0,
    np.multiply: 1,
    np.divide: 1,
    np.power: 1,
}


@dataclass(frozen=True)
class Outputs:
    """A run's outputs, and for each the draws at which anything behind it `overflowed`.

    `cancellation` is each draw's rounding error in a difference of log-gamma functions, as a mean
    over the elements, or None if that is negligible.
    """

    outputs: list[Array]
    overflowed: list[Array | None]
    underflowed: bool
    cancellation: Array | None


class Program(Recording):
    """Maps batches of `inputs` to batches of `outputs`, each along a first axis.

    One trial run, on the values that `inputs` holds, computes all that does not depend on them and
    chooses a NumPy call for every other node. `work` counts the elements that one draw computes,
    and `peak` the most in one array. `loops` counts the nodes that Python must run draw by draw.
    """

    def __init__(
        self,
        inputs: Mapping[Symbol, Array],
        outputs: Sequence[Symbol],
        known: Mapping[Symbol, Any],
        aliases: Mapping[Symbol, Symbol],
    ) -> None:
        self.work, self.peak, self.loops = 0, 1, 0
        self._shapes: dict[int, tuple[int, ...]] = {}
        super().__init__(inputs, outputs, known, aliases, inputs.values())
        self._inner = max(self._shapes.values(), key=math.prod, default=(1,))[-1]
        self._steps = list(self._scheduled())
        self._used_if = branches.conditions_of(self._calls, self._outputs, self._shapes)
        self._log_gammas = {id(x) for x in self._calls if isinstance(core_op(x.node.op), GammaLn)}

    def __call__(self, inputs: Sequence[Array], count: int) -> list[Array]:
        return self.run(inputs, count).outputs

    def run(self, inputs: Sequence[Array], count: int, saturate: bool = False) -> Outputs:
        """Run on `count` draws. With `saturate`, nothing overflows to inf or underflows to 0."""
        overflowed: dict[int, Array] = {}
        rounded: dict[int, Array] = {}
        values = [*inputs, *self._constants[len(inputs) :]]

        def monitored(call: Call, arguments: list[Any], results: Sequence[Array]) -> Any:
            masks = [overflowed[i] for i in call.uses if i in overflowed]
            if flags.overflow:
                masks += filter(np.any, map(overflow.has_infinity, results))
                results = list(map(overflow.capped, results)) if saturate else results
                flags.overflow = False
            if saturate:
                results = [overflow.floored(call.node, arguments, x) for x in results]
            if masks:
                _mark(overflowed, call, functools.reduce(np.logical_or, masks))
            return results

        # NumPy loops over the axis that is contiguous, which should be the longer one.
        order: Literal["F", "K"] = "F" if count > self._inner else "K"
        with (flags := overflow.FloatErrors()).active():
            for call, is_ufunc, spare, is_silent in self._steps:
                arguments = [values[index] for index in call.uses]
                if not is_ufunc:
                    results = call.function(*arguments)
                elif conditions := self._used_if.get(cast(slice, call.sets).start):
                    results = [branches.where_used(call, conditions, values)]
                elif spare is None or saturate:
                    results = [call.function(*arguments, dtype=float, order=order)]
                else:
                    results = [call.function(*arguments, dtype=float, out=values[spare])]
                flags.overflow |= is_silent
                if flags.overflow or saturate or not overflowed.keys().isdisjoint(call.uses):
                    results = monitored(call, arguments, results)
                if id(call) in self._log_gammas or not rounded.keys().isdisjoint(call.uses):
                    errors = _cancellation(call, arguments, results, rounded, count)
                    if errors.max(initial=0) > _NEGLIGIBLE_ROUNDING:
                        _mark(rounded, call, errors)
                values[cast(slice, call.sets)] = results
                for index in call.spent:
                    values[index] = None
        outputs = [
            values[i]
            if (x := self._constants[i]) is None
            else np.broadcast_to(x, (count, *np.shape(x)))
            for i in self._outputs
        ]
        lost = [rounded[i] for i in self._outputs if i in rounded]
        cancellation = np.max(lost, axis=0) if lost else None
        return Outputs(
            outputs, list(map(overflowed.get, self._outputs)), flags.underflow, cancellation
        )

    def _scheduled(self) -> Iterator[tuple[Call, bool, int | None, bool]]:
        """Each call, if it is a ufunc, an operand that it may overwrite, and if it hides overflow.

        Only ufuncs are known to return arrays of their own, and to keep no view of an operand.
        """
        others = (call for call in self._calls if not isinstance(call.function, np.ufunc))
        viewed, owned = {index for call in others for index in call.uses}, set[int]()
        for call in self._calls:
            spare, result = None, cast(slice, call.sets).start
            if is_ufunc := isinstance(call.function, np.ufunc):
                free = (i for i in call.spent if i in owned and i not in viewed)
                spare = next((i for i in free if self._shapes[i] == self._shapes[result]), None)
                owned.add(result)
            yield call, is_ufunc, spare, overflow.overflows_silently(call.node)

    def _register(self, trial: Array) -> Register:
        self._shapes[len(self._constants)] = trial.shape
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
        if batched[0] and _changes_nothing(node, inputs):
            return inputs[:1]
        if ufunc := real_ufunc(node):
            operands = [x if isinstance(x, Register) else np.asarray(x, float) for x in inputs]
            while len(operands) > ufunc.nin:
                operands[:2] = [self._apply(node, ufunc, operands[:2])]
            return [self._apply(node, ufunc, operands)]
        function = batched_function(node, arrays, batched)
        self.loops += isinstance(function, Loop)
        return self._try(node, function, inputs)

    def _apply(self, node: Node, ufunc: np.ufunc, operands: list[Any]) -> Any:
        """Add a call of a ufunc, unless it would return its first operand."""
        first, last = operands[0], operands[-1]
        if not any(isinstance(x, Register) for x in operands):
            return ufunc(*operands)
        if not isinstance(last, Register) and last.size == 1:
            if last.item() == _NEUTRAL.get(ufunc) and first.trial.dtype == float:
                return first
            if ufunc is np.power and last.item() == 2:
                ufunc, operands = np.square, [first]
        trial = ufunc(*(x.trial if isinstance(x, Register) else x for x in operands), dtype=float)
        return self._add(node, ufunc, operands, [self._register(trial)])[0]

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


def _mark(marks: dict[int, Array], call: Call, by_draw: Array) -> None:
    """Note a fault on the call's results, from which later calls inherit it."""
    sets = cast(slice, call.sets)
    marks.update(dict.fromkeys(range(sets.start, sets.stop), by_draw))


def _cancellation(
    call: Call,
    arguments: list[Any],
    results: Sequence[Array],
    rounded: Mapping[int, Array],
    count: int,
) -> Array:
    """Each draw's, after a call. A switch drops it, as where a negative binomial is a Poisson."""
    errors, op = [rounded.get(index, np.zeros(count)) for index in call.uses], core_op(call.node.op)
    if isinstance(op, GammaLn):
        errors.append(_mean_rounding(results[0]))
    elif isinstance(op, Switch):
        holds = np.broadcast_to(arguments[0] != 0, results[0].shape).reshape(count, -1)
        errors = [errors[1] * holds.any(1), errors[2] * ~holds.all(1)]
    return np.asarray(np.max(errors, axis=0))


def _mean_rounding(values: Array) -> Array:
    """Of each draw's mean, if its elements round independently. An overflow is told apart."""
    largest = values.max(tuple(range(1, values.ndim)), initial=0)
    unit = np.finfo(float).eps / math.sqrt(max(math.prod(values.shape[1:]), 1))
    return np.where(largest < np.inf, unit * largest, 0)


def _changes_nothing(node: Node, inputs: list[Any]) -> bool:
    """Whether it is a check that always holds, or the sum of a real scalar."""
    if isinstance(node.op, CheckParameterValue):
        return all(not isinstance(x, Register) and np.all(x) for x in inputs[1:])
    return (
        type(node.op) is Sum
        and inputs[0].trial.ndim == 1
        and all(map(is_real, (*node.inputs, *node.outputs)))
    )


def _length(value: Any) -> int:
    return len(value.trial[0] if isinstance(value, Register) else value)
