"""Which free variables an expression uses, and whether it multiplies two of them."""

from collections.abc import Iterable, Sequence

from pytensor.compile.builders import OpFromGraph
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Mul, TrueDiv
from pytensor.tensor.math import Dot

from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.walk import Node, Symbol, Walker


def free_ancestors(graph: ModelGraph, symbols: Iterable[Symbol]) -> set[str]:
    used = set(ancestors(symbols, graph.symbols))
    return {variable.name for variable in graph.free if variable.symbol in used}


def has_normal_product(graph: ModelGraph) -> bool:
    """A quick sign of a latent factor model, from the graph alone."""
    normal = [v for v in graph.free if v.kind in ("Normal", "MvNormal") and v.symbol.ndim]
    observed = (variable for variable in graph.variables.values() if variable.observed)
    symbols = [symbol for variable in observed for symbol in variable.parameters.values()]
    return bool(normal) and has_product(graph, symbols, normal)


def has_product(graph: ModelGraph, symbols: Sequence[Symbol], among: Iterable[Variable]) -> bool:
    """Whether they multiply expressions in some of these variables together."""

    def degree(node: Node, inputs: list[int]) -> Sequence[int]:
        multiplies = isinstance(core_op(node.op), Mul | TrueDiv | Dot | OpFromGraph)
        return [sum(inputs) if multiplies else max(inputs, default=0)] * len(node.outputs)

    degrees = dict.fromkeys(graph.symbols, 0) | {variable.symbol: 1 for variable in among}
    return max(Walker(degrees, degree, lambda _: 0)(symbols), default=0) > 1
