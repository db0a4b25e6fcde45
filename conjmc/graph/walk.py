"""One traversal of PyTensor graphs, shared by every interpreter in this package."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import applys_between

type Symbol = Any  # a pytensor Variable
type Node = Any  # a pytensor Apply
type Visit = Callable[[Node, list[Any]], Sequence[Any]]  # its outputs' values, from its inputs'

_LARGE = 2**16


def nodes_between(inputs: Set[Symbol], outputs: Iterable[Symbol]) -> list[Node]:
    """The nodes that compute `outputs` from `inputs`, without those that make an input."""
    nodes = applys_between(inputs, [x for x in outputs if x not in inputs])
    return [node for node in nodes if inputs.isdisjoint(node.outputs)]


class Walker:
    """Gives each symbol a value, from the leaves up, without changing or compiling the graph.

    Small values are kept between calls; large ones are dropped after their last use.
    `aliases` replace symbols, as its data does an observed variable.
    """

    def __init__(
        self,
        known: Mapping[Symbol, Any],
        apply: Visit,
        leaf: Callable[[Symbol], Any],
        aliases: Mapping[Symbol, Symbol] | None = None,
    ) -> None:
        self.values = dict(known)
        self._apply, self._leaf, self._aliases = apply, leaf, aliases or {}

    def __call__(self, outputs: Sequence[Symbol]) -> list[Any]:
        values = self.values
        outputs = [self._resolve(symbol) for symbol in outputs]
        order = self._schedule(outputs)
        large: set[Symbol] = set()
        last_use: dict[Symbol, int] = {}  # worked out only once there is a large value
        for step, (node, inputs) in enumerate(order.items()):
            results = self._apply(node, [values[symbol] for symbol in inputs])
            for symbol, result in zip(node.outputs, results, strict=True):
                if symbol not in values:
                    values[symbol] = result
                    if type(result) is not np.ndarray and isinstance(result, Variable):
                        continue  # its `size` is a symbol too
                    if getattr(result, "entries", getattr(result, "size", 0)) > _LARGE:
                        large.add(symbol)
            if not large:
                continue
            if not last_use:
                last_use = {s: i for i, used in enumerate([*order.values(), outputs]) for s in used}
            for symbol in [s for s in large if last_use.get(s, step) <= step]:
                large.remove(symbol)
                del values[symbol]
        results = [values[symbol] for symbol in outputs]
        for symbol in large:
            del values[symbol]
        return results

    def _resolve(self, symbol: Symbol) -> Symbol:
        while (target := self._aliases.get(symbol, symbol)) is not symbol:
            symbol = target
        return symbol

    def _schedule(self, outputs: Sequence[Symbol]) -> dict[Node, list[Symbol]]:
        """The nodes still to run, inputs first. A loop, as graphs outgrow the call stack."""
        order: dict[Node, list[Symbol]] = {}
        pending: list[tuple[Symbol, list[Symbol] | None]] = [(s, None) for s in outputs[::-1]]
        while pending:
            symbol, inputs = pending.pop()
            node = symbol.owner
            if inputs is not None:
                order[node] = inputs
            elif symbol in self.values or node in order:
                continue
            elif node is None:
                self.values[symbol] = self._leaf(symbol)
            else:
                inputs = [self._resolve(s) for s in node.inputs]
                pending.append((symbol, inputs))
                pending += [(s, None) for s in inputs[::-1]]
        return order
