"""Unrolls a `scan`, so that each of its steps can be taken for many draws at once."""

from collections.abc import Callable, Sequence
from typing import Any

from pytensor.scan.op import Scan

from conjmc.graph.walk import Node


def may_stop_early(node: Node) -> bool:
    return isinstance(node.op, Scan) and bool(node.op.info.as_while)


def can_unroll(node: Node, inputs: Sequence[Any], length: Callable[[Any], int]) -> bool:
    """Whether it takes a set number of steps and keeps them all. Counts must be plain arrays."""
    op = node.op
    if type(op) is not Scan or op.info.as_while or op.info.n_mit_mot or op.info.n_untraced_sit_sot:
        return False
    counts = [inputs[0], *op.outer_nitsot(inputs)]
    if not all(hasattr(x, "item") and x == inputs[0] for x in counts):
        return False
    return bool(inputs[0] > 0) and all(
        length(buffer) == inputs[0] - min(taps) for buffer, taps in _states(op, inputs)
    )


def unrolled(
    op: Any,
    inputs: Sequence[Any],
    row: Callable[[Any, int], Any],
    step: Callable[[list[Any]], Sequence[Any]],
) -> list[list[Any]]:
    """The rows of each output. `row` indexes an input, and `step` runs the inner graph."""
    states = _states(op, inputs)
    histories = [[row(buffer, i) for i in range(-min(taps))] for buffer, taps in states]
    histories += [[] for _ in range(op.info.n_nit_sot)]
    for time in range(int(inputs[0])):
        current = [row(sequence, time) for sequence in op.outer_seqs(inputs)]
        recurrent = zip(histories, states, strict=False)
        past = [rows[tap] for rows, (_, taps) in recurrent for tap in taps]
        results = step([*current, *past, *op.outer_non_seqs(inputs)])
        for rows, result in zip(histories, results, strict=True):
            rows.append(result)
    return histories


def _states(op: Any, inputs: Sequence[Any]) -> list[tuple[Any, Sequence[int]]]:
    """Each recurrent output's buffer, which starts with its initial values, and the lags read."""
    buffers = [*op.outer_mitsot(inputs), *op.outer_sitsot(inputs)]
    taps = [*op.info.mit_sot_in_slices, *op.info.sit_sot_in_slices]
    return list(zip(buffers, taps, strict=True))
