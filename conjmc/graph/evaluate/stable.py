"""Walks a graph as PyMC runs it: after PyTensor's stabilising rewrites.

Rewriting a whole graph takes longer than solving most models. So only its regions are rewritten,
and only once for all regions of the same structure.
"""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph.basic import Apply
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor.rewriting.special import local_softmax_stabilize

from conjmc.graph.evaluate.regions import Region, RegionFinder, Step, is_real
from conjmc.graph.walk import Node, Symbol, Visit, Walker
from conjmc.numerics.collector import collector_paused

# Those of PyMC's default mode that can change a result. The others fuse ops or call BLAS.
_REWRITES = ("ShapeOpt", "canonicalize", "stabilize", "specialize", "slogdet_specialization")
_WITHOUT_NUMPY_FUNCTION = ("local_pow_to_nested_squaring",)
_NEEDING_A_COMPILER = ("local_usmm",)  # it tries to link to BLAS before it looks for a match

_lock = threading.Lock()


class StableWalker(Walker):
    """A walker that takes the rewritten form of each region that it `accepts`."""

    def __init__(
        self,
        known: Mapping[Symbol, Any],
        apply: Visit,
        leaf: Callable[[Symbol], Any],
        aliases: Mapping[Symbol, Symbol] | None = None,
        accepts: Callable[[Region], bool] = lambda _: True,
    ) -> None:
        super().__init__(known, apply, leaf, aliases)
        self._find_region, self._accepts = RegionFinder(known, self._aliases), accepts
        self._resolved: dict[Symbol, Symbol] = {}

    def _resolve(self, symbol: Symbol) -> Symbol:
        if (resolved := self._resolved.get(symbol)) is None:
            resolved = self._aliases.get(symbol, symbol)
            if (region := self._find_region(symbol)) and self._accepts(region):
                resolved = self._copy_of_rewritten(region)
            if resolved is not symbol:
                resolved = self._resolve(resolved)
            self._resolved[symbol] = resolved
        return resolved

    def _copy_of_rewritten(self, region: Region) -> Symbol:
        placeholders, nodes, output = _rewritten_region(region.steps)
        copies = {}
        for placeholder, index in placeholders.items():
            x = region.inputs[index]
            needs_cast = is_real(placeholder) and not is_real(x)
            copies[placeholder] = x.astype("float64") if needs_cast else x
        for node in nodes:
            outputs = [x.type() for x in node.outputs]
            Apply(node.op, [copies.get(x, x) for x in node.inputs], outputs)
            copies.update(zip(node.outputs, outputs, strict=True))
            self._resolved.update(zip(outputs, outputs, strict=True))
        return copies.get(output, output)


def rewritten(outputs: Sequence[Symbol]) -> list[Symbol]:
    """A rewritten copy of a whole graph, with the same inputs."""
    graph = FunctionGraph(outputs=list(outputs), clone=True, copy_inputs=False)
    with _lock, np.errstate(all="ignore"):
        # First, as an index would be moved inside a quotient that has no other use in a region.
        dfs_rewriter(local_softmax_stabilize).rewrite(graph)
        # To exclude a name is to reserve it, and a later import could not register that rewrite.
        unwanted = _WITHOUT_NUMPY_FUNCTION + _NEEDING_A_COMPILER
        rewrite_graph(graph, _REWRITES, exclude=[x for x in unwanted if x in optdb["specialize"]])
    return list(graph.outputs)


@functools.lru_cache(maxsize=1024)
@collector_paused()
def _rewritten_region(steps: tuple[Step, ...]) -> tuple[dict[Symbol, int], list[Node], Symbol]:
    """A region rewritten: each placeholder's input index, the nodes in order, and the output."""
    symbols: list[Symbol] = []
    placeholders = {}
    for step in steps:
        symbol = step.type()
        if step.number is not None:
            symbol = pt.constant(np.full(step.type.shape, step.number), dtype="float64")
        elif step.input is not None:
            placeholders[symbol] = step.input
        else:
            Apply(step.op, [symbols[i] for i in step.uses], [symbol])
        symbols.append(symbol)
    [output] = rewritten(symbols[-1:])
    return placeholders, list(toposort([output])), output
