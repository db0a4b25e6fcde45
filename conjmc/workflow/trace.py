"""Reads stored draws as PyMC does, and evaluates a model's expressions at them."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.replace import graph_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType
from pytensor.xtensor.type import XTensorType, as_xtensor

from conjmc.errors import Refused
from conjmc.graph.read.pymc_model import without_dims
from conjmc.graph.walk import Symbol, nodes_between
from conjmc.numerics.arrays import Array
from conjmc.routes.pymc.handover import call_pymc
from conjmc.workflow.evaluation import over_draws, refusing, unsupported

_log = logging.getLogger("conjmc")


def hand_over(name: str, refused: Refused, /, *args: Any, **kwargs: Any) -> Any:
    _log.info("Left to pm.%s: %s", name, refused)
    return call_pymc(name, *args, **kwargs)


def require_defaults(options: Mapping[str, Any]) -> None:
    """These are for the compiler, or new to conjmc."""
    for key, value in options.items():
        if key not in ("backend", "compile_kwargs") or value:
            raise unsupported(f"only PyMC can honour `{key}`")


class Trace:
    """The draws of a posterior group, end to end. Their other axes go by position, as in PyMC."""

    def __init__(self, group: Any, sample_dims: Sequence[str]) -> None:
        if not isinstance(group, xr.Dataset | xr.DataTree):
            raise unsupported("the draws are not in a DataTree or a Dataset")
        self.dataset = group.to_dataset() if isinstance(group, xr.DataTree) else group
        self._dims = list(sample_dims)
        self.coords = {dim: self.dataset[dim] for dim in self._dims}
        self._shape = tuple(map(len, self.coords.values()))
        self.count = math.prod(self._shape)
        if not self.count:
            raise unsupported("there are no draws")

    def __getitem__(self, name: str) -> Array:
        values = self.dataset.variables[name].transpose(*self._dims, ...).to_numpy()
        return values.reshape(self.count, *values.shape[len(self._dims) :])

    def values_of(self, symbol: Symbol) -> Array:
        """The draws of a model's variable, which must be of its type."""
        values = self[symbol.name]
        lengths = zip(symbol.type.shape, values.shape[1:], strict=False)
        if values.ndim != symbol.type.ndim + 1 or any(x not in (None, y) for x, y in lengths):
            raise unsupported(f"the draws of `{symbol.name}` do not have its shape")
        is_real = symbol.dtype.startswith("float")
        cast = values.astype(float if is_real else symbol.dtype, copy=False)
        if not (is_real or np.array_equal(cast, values)):
            raise unsupported(f"the draws of `{symbol.name}` are not whole numbers")
        return cast

    def unstacked(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: x.reshape(self._shape + x.shape[1:]) for name, x in arrays.items()}


def evaluate_in_model(
    outputs: Mapping[str, Symbol],
    given: Mapping[Symbol, Array],
    count: int,
    seed: np.random.SeedSequence | None = None,
    aliases: Mapping[Symbol, Symbol] | None = None,
) -> dict[str, Array]:
    """`over_draws` on a model's own symbols, which may be those of `pymc.dims`."""
    with refusing():
        symbols = list(outputs.values())
        if any(isinstance(x.type, XTensorType) for x in ancestors(symbols, given)):
            # First, as a Deterministic that is given may not outlast the lowering.
            plain = {x: pt.tensor(dtype=x.dtype, shape=x.type.shape) for x in given}
            new = {
                x: as_xtensor(y, dims=x.type.dims) if isinstance(x.type, XTensorType) else y
                for x, y in plain.items()
            }
            symbols = graph_replace(symbols, new, strict=False)
            symbols = list(map(without_dims(symbols).__getitem__, symbols))
            given = {plain[x]: values for x, values in given.items()}
        nodes = nodes_between(given.keys(), symbols)
        uses = Counter(x for node in nodes for x in node.inputs if isinstance(x.type, RandomType))
        if max(uses.values(), default=0) > 1:  # PyMC would not draw them independently
            raise unsupported("two variables share a generator")
    return over_draws(dict(zip(outputs, symbols, strict=True)), given, count, seed, aliases)
