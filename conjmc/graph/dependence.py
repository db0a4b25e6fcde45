"""Which free variables an expression uses, and whether it multiplies two of them."""

from collections.abc import Iterable, Sequence

from pytensor.compile.builders import OpFromGraph
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Erf, Maximum, Mul, Sigmoid, Softplus, Switch, Tanh, TrueDiv
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i

from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.walk import Node, Symbol, Walker

_ACTIVATIONS = (Tanh, Sigmoid, Erf, Softplus, Maximum, Switch)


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


def has_hidden_layer(
    graph: ModelGraph, symbols: Sequence[Symbol], weights: Variable, among: Iterable[Variable]
) -> bool:
    """Whether they hold `activation(x @ weights) @ w`, with some of these variables in w."""
    other, weight, summed, activated, found = range(1, 6)

    def stage(node: Node, inputs: list[int]) -> Sequence[int]:
        op, reached = core_op(node.op), max(inputs, default=0)
        if isinstance(op, Dot):
            reached += reached == weight or sorted(inputs) == [other, activated]
        elif isinstance(op, _ACTIVATIONS):
            reached += reached == summed
        return [0 if isinstance(op, Shape | Shape_i) else reached] * len(node.outputs)

    stages = dict.fromkeys(graph.symbols, 0) | {variable.symbol: other for variable in among}
    return found in Walker(stages | {weights.symbol: weight}, stage, lambda _: 0)(symbols)
