"""A model's graph as bytes that another process can read."""

import dataclasses
import io
import pickle
from typing import Any

import cloudpickle
import numpy as np
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort

from conjmc.graph.compat import DISPATCHERS
from conjmc.graph.model import ModelGraph
from conjmc.graph.walk import Symbol


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes what PyMC has registered for each class of op that is not a library's.

    A CustomDist is a class made on the spot, whose density is held by PyMC's dispatchers.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.registered: list[tuple[int, type, Any]] = []

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if reduced is not NotImplemented and isinstance(obj, type) and issubclass(obj, Op):
            self.registered += [
                (place, obj, dispatcher.registry[obj])
                for place, dispatcher in enumerate(DISPATCHERS)
                if obj in dispatcher.registry
            ]
        return reduced


def dumps(graph: ModelGraph) -> bytes:
    """Pickle a graph with the user's functions and classes, such as a lambda in a CustomDist."""
    graph = dataclasses.replace(graph, data={s: _once(s, x) for s, x in graph.data.items()})
    variables = [variable.symbol for variable in graph.variables.values()]
    outputs = [*variables, *graph.density_inputs, *graph.deterministics.values()]
    file = io.BytesIO()
    pickler = _Pickler(file)
    # Inputs go first, or pickle would recurse once for each step of a long expression.
    pickler.dump((list(toposort(outputs)), graph))
    pickler.dump(list(pickler.registered))
    return file.getvalue()


def loads(data: bytes) -> ModelGraph:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    graph: ModelGraph = unpickler.load()[1]
    for place, op_type, function in unpickler.load():
        if op_type not in DISPATCHERS[place].registry:
            DISPATCHERS[place].register(op_type, function)
    return graph


def _once(symbol: Symbol, copied: Any) -> Any:
    """A constant's own array where the graph's copy equals it, so that only one is written."""
    original: Any = getattr(symbol, "data", None)
    alike = isinstance(original, np.ndarray) and original.dtype == getattr(copied, "dtype", None)
    return original if alike and np.array_equal(original, copied) else copied
