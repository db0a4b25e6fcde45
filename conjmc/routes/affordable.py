"""Passes a component on where a sampler of ours would be slower than NUTS."""

from collections.abc import Collection

from conjmc import limits
from conjmc.errors import Kind, Refused, quoted
from conjmc.graph.model import ModelGraph


def require_affordable(graph: ModelGraph, work: float, names: Collection[str], task: str) -> None:
    """`task` says what the `work` is for, with `{}` for the variables."""
    times = work / (limits.NUTS_START_WORK + limits.NUTS_WORK_PER_INPUT * graph.input_size)
    if times > limits.INDEPENDENCE_GAIN:
        raise Refused(
            names,
            f"{task.format(quoted(names))} would take about {times:,.0f} times as long as NUTS, "
            f"and the limit is {limits.INDEPENDENCE_GAIN} times",
            kind=Kind.TOO_EXPENSIVE,
        )
