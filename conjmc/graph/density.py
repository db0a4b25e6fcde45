"""PyMC's own log density of one variable, as the reference that plans are checked against."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.abstract import _logprob
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.traversal import ancestors, applys_between
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.math import All
from pytensor.tensor.type_other import NoneConst

from conjmc.arrays import Array
from conjmc.graph.batched import batch_evaluator, per_draw
from conjmc.graph.evaluate import evaluator
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.walk import Symbol, Walker

_CHUNK = 2**16  # elements; keeps the temporaries in cache


@dataclass(frozen=True)
class _Condition:
    holds: Symbol
    needs: frozenset[Symbol]
    text: str


@dataclass(frozen=True)
class _Graph:
    value: Symbol
    inputs: Sequence[Symbol]
    logp: Symbol
    checks: Mapping[Symbol, Any]  # to skip: `conditions` has them one by one
    conditions: Sequence[_Condition]


# Building a logp graph takes longer than solving a small model, so each is built once.
_GRAPHS: dict[tuple[Any, ...], _Graph] = {}


class Density:
    """The density of a variable as a function of its value and of `inputs`.

    For a distribution that conjmc can read the inputs are its parameters. For any other they
    are the free variables, data and observations that it depends on.
    """

    def __init__(self, variable: Variable, graph: ModelGraph) -> None:
        assert variable.node is not None
        self._variable, node = variable, variable.node
        like = variable.symbol if variable.value is None else variable.value
        if variable.distribution is None:
            value = like.type()
            logp = pm.logp(variable.distributed, value, warn_rvs=False)
            leaves = graph.symbols | graph.data.keys()
            self.inputs = [symbol for symbol in ancestors([logp], leaves) if symbol in leaves]
            self._graph = _graph(value, self.inputs, logp)
            return
        self.inputs = list(variable.parameters.values())
        types = [(s.dtype[0] == "f", s.type.broadcastable) for s in (like, *self.inputs)]
        key = (_logprob.dispatch(type(node.op)), variable.support_ndim, *types)
        if key not in _GRAPHS:
            value, *inputs = (
                pt.tensor(
                    dtype="float64" if real else "int64", shape=[x or None for x in map(int, axes)]
                )
                for real, axes in types
            )
            logp = _logprob(node.op, (value,), node.inputs[0], NoneConst, *inputs)
            _GRAPHS[key] = _graph(value, inputs, logp)
        self._graph = _GRAPHS[key]

    def broken_condition(self, inputs: Sequence[Any], count: int = 1) -> str | None:
        """The first of PyMC's conditions that fails. Inputs are arrays, `Batch`es or None."""
        pairs = zip(self._graph.inputs, inputs, strict=True)
        known = {symbol: x for symbol, x in pairs if x is not None}
        evaluate = batch_evaluator(known | dict(self._graph.checks), count)
        for condition in self._graph.conditions:
            if condition.needs <= known.keys() and not _holds(evaluate, condition, count):
                return condition.text
        return None

    def log_terms(self, value: Array, inputs: Sequence[Array]) -> Iterator[Array]:
        """The pointwise log density, in chunks."""
        graph = self._graph
        for chunk in self._chunks([value, *inputs]):
            known = dict(zip([graph.value, *graph.inputs], chunk, strict=True))
            yield evaluator(known | dict(graph.checks))([graph.logp])[0]

    def _chunks(self, arrays: list[Array]) -> Iterator[list[Array]]:
        distribution, value = self._variable.distribution, arrays[0]
        batch_ndim = value.ndim - self._variable.support_ndim
        if distribution is None or not batch_ndim or value.size <= _CHUNK:
            yield arrays
            return
        cores = (self._variable.support_ndim, *distribution.core_ndims)
        by_row = [
            x.ndim - core == batch_ndim and len(x) == len(value)
            for x, core in zip(arrays, cores, strict=True)
        ]
        step = max(_CHUNK * len(value) // value.size, 1)
        for start in range(0, len(value), step):
            rows = slice(start, start + step)
            yield [x[rows] if cut else x for x, cut in zip(arrays, by_row, strict=True)]


def _holds(evaluate: Walker, condition: _Condition, count: int) -> bool:
    try:
        return bool(per_draw(evaluate([condition.holds])[0], count).all())
    except np.linalg.LinAlgError:
        return False
    except NotImplementedError:  # it depends on something random, so says nothing of the inputs
        return True


def _graph(value: Symbol, inputs: Sequence[Symbol], logp: Symbol) -> _Graph:
    leaves = {value, *inputs}
    checks, conditions = {}, []
    for node in applys_between(leaves, [logp]):
        if isinstance(node.op, CheckParameterValue):
            for check in node.inputs[1:]:
                checks[check] = True
                for part in _conjuncts(check):
                    needs = frozenset(leaves.intersection(ancestors([part], leaves)))
                    conditions.append(_Condition(part, needs, node.op.msg))
    return _Graph(value, inputs, logp, checks, conditions)


def _conjuncts(condition: Symbol) -> list[Symbol]:
    """Split `all([a, b])`, so that each part can be tested once its own inputs are known."""
    node = condition.owner
    if node is not None and isinstance(node.op, All | MakeVector | ScalarFromTensor):
        return [part for symbol in node.inputs for part in _conjuncts(symbol)]
    return [condition]
