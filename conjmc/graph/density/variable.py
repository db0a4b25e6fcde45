"""PyMC's own log density of one variable, as the reference that plans are checked against."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.graph.basic import clone_get_equiv
from pytensor.graph.traversal import ancestors, applys_between, walk
from pytensor.scalar import Switch
from pytensor.tensor.basic import Alloc, MakeVector, ScalarFromTensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All
from pytensor.tensor.type_other import NoneConst

from conjmc import limits
from conjmc.graph.compat import logprob
from conjmc.graph.density.logp import Aliases, logp_of
from conjmc.graph.density.parametrisation import require_usual_meaning
from conjmc.graph.evaluate.batched import Batch, batch_evaluator, per_draw
from conjmc.graph.evaluate.familiar import require_familiar
from conjmc.graph.evaluate.interpreter import core_op, evaluator
from conjmc.graph.evaluate.recording import Recording
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.walk import Symbol, Walker
from conjmc.numerics.arrays import Array, by_rows
from conjmc.numerics.collector import collector_paused
from conjmc.numerics.parallel import in_chunks


@dataclass(frozen=True)
class _Condition:
    holds: Symbol
    needs: frozenset[Symbol]
    text: str

    @functools.cached_property
    def recording(self) -> Recording:
        return Recording(self.needs, [self.holds], {}, {})


@dataclass(frozen=True)
class _Graph:
    value: Symbol
    inputs: Sequence[Symbol]
    logp: Symbol
    checks: Mapping[Symbol, Any]  # to skip: `conditions` has them one by one
    conditions: Sequence[_Condition]

    @functools.cached_property
    def recording(self) -> Recording:
        return Recording([self.value, *self.inputs], [self.logp], self.checks, {})

    @functools.cached_property
    def total(self) -> Symbol:
        return self.logp.sum()

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether its conditions only compare elements, so need no walker to run them."""
        nodes = applys_between([self.value, *self.inputs], [x.holds for x in self.conditions])
        return all(type(node.op) in (Elemwise, DimShuffle) for node in nodes)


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
        self._graph: _Graph
        like = variable.symbol if variable.value is None else variable.value
        if variable.distribution is None:
            if variable.built:
                self.inputs, self._graph = variable.built[0]
                return
            value = like.type()
            logp, aliases = logp_of(graph, variable, value)
            leaves = graph.symbols | graph.data.keys() | aliases.keys()
            used = [symbol for symbol in ancestors([logp], leaves) if symbol in leaves]
            self.inputs = [aliases.get(symbol, symbol) for symbol in used]
            self._graph = _graph(value, used, logp)
            variable.built.append((self.inputs, self._graph))
            return
        self.inputs = list(variable.parameters.values())
        types = [(s.dtype[0] == "f", s.type.broadcastable) for s in (like, *self.inputs)]
        settings = (x for x in vars(node.op).items() if isinstance(x[1], int | float))
        key = (logprob.dispatch(type(node.op)), variable.support_ndim, *types, *settings)
        if key not in _GRAPHS:
            _GRAPHS[key] = _general_graph(variable, types)
        self._graph = _GRAPHS[key]

    def total_at(self, value: Symbol) -> tuple[Symbol, Aliases]:
        """The log density as a graph, with no need to build it again, and its aliases."""
        graph = self._graph
        leaves = [graph.value, *graph.inputs]
        sources = zip(leaves, [value, *self.inputs], strict=True)
        if self._variable.distribution is None:  # the graph is the variable's own
            return graph.total, {leaf: source for leaf, source in sources if leaf is not source}
        copies = clone_get_equiv(leaves, [graph.total], copy_orphans=False)
        return copies[graph.total], {copies[leaf]: source for leaf, source in sources}

    def broken_condition(self, inputs: Sequence[Any], count: int = 1) -> str | None:
        """The first of PyMC's conditions that fails. Inputs are arrays, `Batch`es or None."""
        pairs = zip(self._graph.inputs, inputs, strict=True)
        known = {symbol: x for symbol, x in pairs if x is not None}
        conditions = (x for x in self._graph.conditions if x.needs <= known.keys())
        is_batch = any(isinstance(x, Batch) for x in known.values())
        if self._graph.is_elementwise and not is_batch:
            for condition in conditions:
                [holds] = condition.recording.replay([known[x] for x in condition.needs])
                if not np.all(holds):
                    return condition.text
            return None
        evaluate = batch_evaluator(known | dict(self._graph.checks), count)
        return next((x.text for x in conditions if not _holds(evaluate, x, count)), None)

    @property
    def conditions(self) -> list[tuple[Symbol, dict[Symbol, Symbol], str]]:
        """PyMC's conditions on `inputs`: where each holds, what its leaves stand for, its text."""
        inputs = dict(zip(self._graph.inputs, self.inputs, strict=True))
        return [
            (x.holds, {leaf: inputs[leaf] for leaf in x.needs}, x.text)
            for x in self._graph.conditions
            if x.needs <= inputs.keys()
        ]

    def ruled_out(self, value: Array, inputs: Sequence[Any]) -> Array:
        """Where PyMC's formula is -inf whatever the inputs left None, as past a truncation."""
        graph, pairs = self._graph, zip(self._graph.inputs, inputs, strict=True)
        known = {graph.value: value, **{symbol: x for symbol, x in pairs if x is not None}}
        unknown = set(graph.inputs) - known.keys()
        evaluate, logp = evaluator(known | dict(graph.checks)), graph.logp
        ruled_out = np.zeros((), dtype=bool)
        while logp.owner is not None:
            op, operands = core_op(logp.owner.op), logp.owner.inputs
            if isinstance(op, CheckParameterValue | Alloc):
                logp = operands[0]
                continue
            branches = (1, 2) if isinstance(op, Switch) else ()
            impossible = next((i for i in branches if _is_minus_infinity(operands[i])), None)
            if impossible is None:
                break
            if unknown.isdisjoint(ancestors(operands[:1], graph.inputs)):
                [condition] = evaluate(operands[:1])
                ruled_out = ruled_out | (condition.astype(bool) == (impossible == 1))
            logp = operands[3 - impossible]
        return ruled_out

    def terms(self, value: Array, evaluate: Walker) -> Array:
        """The log density of each element, or vector."""
        with np.errstate(all="ignore"):
            return np.asarray(self._graph.recording.replay([value, *evaluate(self.inputs)])[0])

    def total(self, value: Array, evaluate: Walker) -> tuple[float, float]:
        """The log density, and the sum of its terms' sizes."""
        graph, ndim = self._graph, self._variable.support_ndim
        # The last elementwise steps of long parameters are also taken in chunks.
        is_short = ndim or value.size <= limits.CHUNK_ROWS
        sources = self.inputs if is_short else _below_elementwise(self.inputs, evaluate)
        inputs, on_overflow = evaluate(sources), np.geterr()["over"]

        def of_chunk(chunk: Sequence[Any]) -> tuple[float, float]:
            with np.errstate(all="ignore", over="raise" if on_overflow == "raise" else "ignore"):
                parameters = chunk[2:]
                if not is_short:
                    parameters = evaluator(dict(zip(sources, parameters, strict=True)))(self.inputs)
                [terms] = graph.recording.replay([chunk[1], *parameters])
            return terms.sum(), np.abs(terms).sum()

        # Parameters can be cut with the data if PyMC has lined up their axes with it.
        distribution = self._variable.distribution
        cores = zip(self.inputs, distribution.core_ndims, strict=True) if distribution else ()
        batch = value.shape[: value.ndim - ndim]
        aligned = distribution and all(x.type.ndim - core == len(batch) for x, core in cores)
        chunks = list(by_rows(batch if aligned else (), value, *inputs, least=limits.CHUNK_ROWS))
        if len(chunks) == 1 and not ndim:  # too little to hold BLAS's threads back for
            log_density, size = of_chunk(chunks[0])
        else:
            log_density, size = np.sum(in_chunks(of_chunk, chunks), axis=0)
        return float(log_density), float(size)


@collector_paused()
def _general_graph(variable: Variable, types: Sequence[tuple[bool, Sequence[bool]]]) -> _Graph:
    """For any value and parameters of these `types`: whether each is real, and which axes are 1."""
    assert variable.node is not None
    assert variable.kind is not None
    value, *inputs = (
        pt.TensorType("float64" if real else "int64", [1 if x else None for x in axes])()
        for real, axes in types
    )
    logp = logprob(variable.op, (value,), variable.node.inputs[0], NoneConst, *inputs)
    made = _graph(value, inputs, logp)
    replay = made.recording.replay
    require_usual_meaning(variable.kind, variable.support_ndim, [value, *inputs], replay)
    return made


def _below_elementwise(symbols: Sequence[Symbol], evaluate: Walker) -> list[Symbol]:
    def expand(symbol: Symbol) -> Sequence[Symbol]:
        is_step = symbol.owner and isinstance(symbol.owner.op, Elemwise)
        return symbol.owner.inputs if is_step and symbol not in evaluate.values else ()

    return [symbol for symbol in walk(symbols, expand) if not expand(symbol)]


def _is_minus_infinity(symbol: Symbol) -> bool:
    value = pt.get_underlying_scalar_constant_value(symbol, raise_not_constant=False)
    return bool(np.all(value == -np.inf))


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
        require_familiar([node])
        if isinstance(node.op, CheckParameterValue):
            for check in node.inputs[1:]:
                checks[check] = True
                for part in conjuncts(check):
                    needs = frozenset(leaves.intersection(ancestors([part], leaves)))
                    conditions.append(_Condition(part, needs, node.op.msg))
    return _Graph(value, inputs, logp, checks, conditions)


def conjuncts(condition: Symbol) -> list[Symbol]:
    """Split `all([a, b])`, so that each part can be tested once its own inputs are known."""
    node = condition.owner
    if node is not None and isinstance(node.op, All | MakeVector | ScalarFromTensor):
        return [part for symbol in node.inputs for part in conjuncts(symbol)]
    return [condition]
