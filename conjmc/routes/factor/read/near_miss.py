"""Whether a model that the Gibbs sampler refused looks like a factor model at all."""

from collections.abc import Sequence

from pytensor.compile.builders import OpFromGraph
from pytensor.scalar import Add, Mul, Neg, Sub
from pytensor.tensor.math import Dot, Sum

from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.evaluate.rearrange import moved_inputs
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Node, Walker


def is_nearly_a_factor_model(graph: ModelGraph) -> bool:
    """Whether its data depends on a product that is linear in two different Normal arrays."""
    found = False

    def linear_in(node: Node, inputs: list[frozenset[str]]) -> Sequence[frozenset[str]]:
        nonlocal found
        multiplies = isinstance(op := core_op(node.op), Mul | Dot | OpFromGraph)
        found |= multiplies and len(set(filter(None, inputs))) > 1
        is_linear = multiplies or isinstance(op, Add | Sub | Neg | Sum) or moved_inputs(node)
        return [frozenset[str]().union(*(inputs if is_linear else ()))] * len(node.outputs)

    arrays = (v for v in graph.free if v.kind in ("Normal", "MvNormal") and v.symbol.ndim)
    leaves = dict.fromkeys(graph.symbols, frozenset[str]())
    leaves |= {variable.symbol: frozenset([variable.name]) for variable in arrays}
    symbols = [x for variable in graph.observed for x in variable.parameters.values()]
    Walker(leaves, linear_in, lambda _: frozenset())(symbols)
    return found
