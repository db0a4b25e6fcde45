"""The model that a line of posteriors shares, also across processes."""

import functools
import uuid
import weakref
from collections import deque
from typing import Any

from conjmc.graph import pickling
from conjmc.graph.model import ModelGraph
from conjmc.graph.read.pymc_model import read_model
from conjmc.results.tree import Labels
from conjmc.updating.updatable import UpdatableModel

_SMALL = 2**20  # bytes

_BY_KEY = weakref.WeakValueDictionary[str, "SharedModel"]()
_RECENT = deque["SharedModel"](maxlen=4)  # a worker holds nothing else from one task to the next


class SharedModel:
    """A model's graph and labels, and the `UpdatableModel` that reads its batches.

    A process that unpickles a model which it already has gets that very object. So a worker
    prepares it once, and the shards that come back merge without being compared.
    """

    def __init__(self, graph: ModelGraph, labels: Labels) -> None:
        self.graph, self.labels, self.key = graph, labels, uuid.uuid4().hex
        self._pickled: bytes | None = None

    @classmethod
    def of(cls, model: Any) -> "SharedModel":
        """A PyMC model as it is now, out of reach of later changes to its arrays."""
        return cls(read_model(model, copy_constants=True), Labels.of(model))

    @functools.cached_property
    def updatable(self) -> UpdatableModel:
        return UpdatableModel(self.graph, self.labels.coords, self.labels.dims)

    def __reduce__(self) -> tuple[Any, ...]:
        pickled = self._pickled or pickling.dumps(self.graph)
        self._pickled = pickled if len(pickled) < _SMALL else None
        _BY_KEY[self.key] = self
        return _unpickled, (self.key, pickled, self.labels)


def _unpickled(key: str, pickled: bytes, labels: Labels) -> SharedModel:
    if (model := _BY_KEY.get(key)) is None:
        model = _BY_KEY[key] = SharedModel(pickling.loads(pickled), labels)
        model.key = key
        if len(pickled) < _SMALL:
            model._pickled = pickled
            _RECENT.append(model)
    return model
