"""The memory that one draw of each variable and Deterministic takes."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.op import HasInnerGraph

from conjmc.errors import FAILURES, Refused
from conjmc.graph.density.coordinates import shape_of_variable, symbolic_shape
from conjmc.graph.density.forward import trial_run
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Symbol, nodes_between
from conjmc.numerics.arrays import Array, Shape

_CANNOT_TELL = (NotImplementedError, *FAILURES)


@dataclass(frozen=True)
class Sizes:
    """Bytes a draw: of each name, and of the largest step on the way to the Deterministics."""

    of: Mapping[str, int]
    peak: int

    @classmethod
    def at(cls, graph: ModelGraph, point: Mapping[str, Array]) -> "Sizes":
        """Measure them at one draw. Raises `Refused` if a Deterministic cannot be computed."""
        values, peak = trial_run(graph, graph.deterministics, point)
        return cls({name: x.nbytes for name, x in {**point, **values}.items()}, peak)

    @classmethod
    def inferred(cls, graph: ModelGraph, known: Mapping[str, Shape]) -> "Sizes":
        """Infer them without a draw. A shape that cannot be told counts as a scalar's."""
        shapes = dict(known)
        for variable in (v for v in graph.free if v.name not in known):
            shapes[variable.name] = (1,) * variable.symbol.ndim
            with contextlib.suppress(*_CANNOT_TELL):
                shapes[variable.name] = shape_of_variable(graph, variable, shapes)
        sizes = {v.name: 8 * math.prod(shapes[v.name]) for v in graph.free}
        if not graph.deterministics:
            return cls(sizes, 0)

        zeros = {
            v.name: np.broadcast_to(0 if v.discrete else 0.0, shapes[v.name]) for v in graph.free
        }
        plain = [name for name, x in graph.deterministics.items() if _is_plain(graph, [x])]
        try:
            values, peak = trial_run(graph, plain, zeros)
        except (Refused, AssertionError):
            values, peak = {}, 0
        for name, symbol in graph.deterministics.items():
            value = values.get(name)
            sizes[name] = _by_rules(graph, symbol, shapes) if value is None else value.nbytes
        return cls(sizes, peak)


def _is_plain(graph: ModelGraph, symbols: list[Symbol]) -> bool:
    """Whether made-up values do no harm: no loop is compiled, and no user's code or solver runs."""
    return all(
        type(op).__module__.startswith(("pytensor.", "pymc.logprob.", "pymc.math"))
        and not isinstance(op, FromFunctionOp)
        and (isinstance(op, OpFromGraph) or not isinstance(op, HasInnerGraph))
        for op in (core_op(node.op) for node in nodes_between(graph.symbols, symbols))
    )


def _by_rules(graph: ModelGraph, symbol: Symbol, shapes: Mapping[str, Shape]) -> int:
    """The size by PyTensor's rules for shapes, which run no op."""
    lengths = [length or 1 for length in symbol.type.shape]
    if None in symbol.type.shape:
        with contextlib.suppress(*_CANNOT_TELL):
            rules = symbolic_shape(symbol, graph.free, shapes)
            if _is_plain(graph, rules):
                lengths = list(map(int, graph.evaluator()(rules)))
    return 8 * int(math.prod(lengths))
