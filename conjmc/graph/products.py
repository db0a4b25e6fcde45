"""Which free variables an expression uses, and whether it multiplies two arrays of normal ones."""

from collections.abc import Iterable, Sequence

from pytensor.compile.builders import OpFromGraph
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Mul
from pytensor.tensor.math import Dot

from conjmc.graph.evaluate import core_op
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Node, Symbol, Walker


def free_ancestors(graph: ModelGraph, symbols: Iterable[Symbol]) -> set[str]:
    used = set(ancestors(symbols, graph.symbols))
    return {variable.name for variable in graph.free if variable.symbol in used}


def has_normal_product(graph: ModelGraph) -> bool:
    """A quick sign of a latent factor model, from the graph alone."""

    def degree(node: Node, inputs: list[int]) -> Sequence[int]:
        multiplies = isinstance(core_op(node.op), Mul | Dot | OpFromGraph)
        return [sum(inputs) if multiplies else max(inputs, default=0)] * len(node.outputs)

    degrees = dict.fromkeys(graph.symbols, 0)
    degrees |= {
        v.symbol: 1 for v in graph.free if v.kind in ("Normal", "MvNormal") and v.symbol.ndim
    }
    observed = (variable for variable in graph.variables.values() if variable.observed)
    symbols = [symbol for variable in observed for symbol in variable.parameters.values()]
    return (
        any(degrees.values()) and max(Walker(degrees, degree, lambda _: 0)(symbols), default=0) > 1
    )
