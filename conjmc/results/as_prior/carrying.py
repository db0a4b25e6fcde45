"""Takes what quadrature solved out of its model: the priors, and the data as statistics."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, equal_computations
from pytensor.tensor.random.op import RNGConsumerOp

from conjmc.eliminate.guard import agrees
from conjmc.errors import FAILURES, NotConjugateError, quoted, without_fallback
from conjmc.graph.evaluate.interpreter import leaf_value, run
from conjmc.graph.model import ModelGraph, Potential, Variable
from conjmc.graph.read.carried import CarriedPosterior
from conjmc.graph.read.hurdles import is_hurdle
from conjmc.graph.read.rebuild import cloned
from conjmc.graph.rows.inputs import parameters_of
from conjmc.graph.walk import Node, Symbol, Walker
from conjmc.numerics.arrays import Array
from conjmc.numerics.parallel import one_blas_thread
from conjmc.plan import Plan
from conjmc.routes.quadrature import rejection
from conjmc.updating.absorbed import AbsorbedData
from conjmc.updating.statistics import KeyedStats, Rows, by_part, fold
from conjmc.updating.summariser import Summariser, log_likelihood
from conjmc.updating.template import Observed, with_observed

type Source = KeyedStats | Rows

_DRAWS, _CHECKED = 32, 3


@one_blas_thread()
def carry(plan: Plan, absorbed: Callable[[], AbsorbedData]) -> CarriedPosterior | None:
    """The posterior of the parts that quadrature solved, if there are any."""
    quadratures = [q for q in plan.quadratures if q.marginalised.graph.free]
    if not quadratures:
        return None
    parts = [quadrature.marginalised.graph for quadrature in quadratures]
    names = {name for part in parts for name in (*part.variables, *part.potentials)}
    solved = plan.split.restricted(names)
    if cells := [variable.name for variable in solved.free if variable.node is None]:
        raise NotConjugateError(
            f"`as_prior` cannot carry {quoted(cells)}, the missing cells of vectors, over from the "
            "quadrature route. Solve the model without the rows that are partly missing."
        )
    rng, draws = np.random.default_rng(0), dict[str, Array]()
    with without_fallback():
        for quadrature in quadratures:
            draws |= rejection.draw(quadrature, rng, _DRAWS)
    points = [{name: x[i, ...] for name, x in draws.items()} for i in range(_CHECKED)]

    with np.errstate(all="ignore"):
        reduced = _reduced(solved, absorbed, points)
        graph, sources, shift = reduced or (_Freezer(solved).graph(), {}, 0)
    log_normalizer = sum(quadrature.log_evidence for quadrature in quadratures) + shift
    typical = {name: _typical(x) for name, x in draws.items()}
    started = {
        v.name: dataclasses.replace(v, initval=v.to_user_axes(typical[v.name])) for v in graph.free
    }
    graph = dataclasses.replace(graph, variables={**graph.variables, **started})
    return CarriedPosterior(graph, float(log_normalizer), sources, typical)


def _typical(draws: Array) -> Array:
    """One of them. An element that has rounded to the end of its support takes the mean."""
    first = draws[0, ...]
    if draws.dtype.kind != "f":
        return np.array(first)
    return np.where((first == 0) | (first == 1), draws.mean(0), first)


def _reduced(
    solved: ModelGraph, absorbed: Callable[[], AbsorbedData], points: Sequence[Mapping[str, Array]]
) -> tuple[ModelGraph, dict[str, Source], float] | None:
    """The graph with statistics for rows, its sources, and what that adds to the log likelihood.

    None if the rows must stay as they are: the two log likelihoods must differ by a constant.
    """
    try:
        graph, sources = _with_statistics(absorbed(), solved)
        graph = _Freezer(graph).graph()
        observed = [(g, [v for v in g.variables.values() if v.observed]) for g in (graph, solved)]
        new, old = np.array([[log_likelihood(*both, x) for x in points] for both in observed])
    except (NotImplementedError, *FAILURES):
        return None
    shifts, size = new[:, 0] - old[:, 0], np.max(new[:, 1] + old[:, 1])
    return (graph, sources, float(shifts.mean())) if agrees(np.ptp(shifts), size) else None


def _with_statistics(
    absorbed: AbsorbedData, solved: ModelGraph
) -> tuple[ModelGraph, dict[str, Source]]:
    """Earlier data joins the new data of the same likelihood, so that a chain does not grow."""
    graph, free = absorbed.updatable.graph, {variable.name for variable in solved.free}
    earlier = {name: x for name, x in graph.carried.sources.items() if name in solved.variables}
    observed, sources, joined = list[Observed](), dict[str, Source](), set[str]()
    freezer = _Freezer(solved)
    for name, stats in absorbed.statistics.items():
        summariser = absorbed.updatable.summarisers[name]
        if free.isdisjoint(summariser.template.original.parents):
            continue
        if stats.kept and is_hurdle(summariser.template.original):
            raise ValueError("the rows would join its halves, which `solved` has apart")
        alike = [
            k for k, x in earlier.items() if _is_made_of(graph.variables[k], x, summariser, freezer)
        ]
        joined.update(alike)
        held = [*map(earlier.pop, alike), *stats.keyed, *stats.kept]
        folded = map(fold, by_part([x for x in held if isinstance(x, KeyedStats)]))
        parts: list[Source] = [
            x for x in folded if len(x) and summariser.pseudo_data(x)[0].parents <= free
        ]
        parts += summariser.joined([x for x in held if not isinstance(x, KeyedStats)])
        for count, source in enumerate(parts, 1):
            sources[key := f"{name} ({count})"] = source
            observed.append(_observing(summariser, source, key))
    names = {*solved.variables, *solved.potentials, *sources} - joined
    return with_observed(graph, observed).restricted(names), sources | earlier


def _observing(summariser: Summariser, source: Source, name: str) -> Observed:
    if not isinstance(source, KeyedStats):
        return summariser.template.observing(source, name)
    return dataclasses.replace(summariser.pseudo_data(source)[0], name=name), {}


def _is_made_of(
    variable: Variable, source: Source, summariser: Summariser, freezer: "_Freezer"
) -> bool:
    """Whether the summariser turns this data into the same variable as before."""
    try:
        made, data = _observing(summariser, source, variable.name)
        first, second = (freezer([v.value, *parameters_of(v)], data) for v in (made, variable))
    except (TypeError, *FAILURES):  # the data of another likelihood need not fit this one
        return False
    same = _families(made.node) == _families(variable.node) and len(first) == len(second)
    return same and bool(equal_computations(first, second))


def _families(node: Node) -> list[type]:
    """The kinds of distribution that it is, and is made from."""
    inputs = (symbol for symbol in node.inputs if symbol.owner and not symbol.name)
    parts = (x.owner for x in inputs if isinstance(x.owner.op, RNGConsumerOp))
    base = getattr(node.op, "base_rv_op", None)
    return [type(node.op), type(base), *(kind for part in parts for kind in _families(part))]


class _Freezer:
    """Copies expressions of a graph's free variables, with its data as constants."""

    def __init__(self, graph: ModelGraph) -> None:
        self._graph, self._walk = graph, Walker({}, _folded, self._leaf, graph.observations)
        self._data, self._free = dict(graph.data), {}
        for variable in graph.free:
            self._free[variable.name] = self._variable(variable)
            self._walk.values[variable.symbol] = self._free[variable.name].symbol

    def __call__(
        self, symbols: Sequence[Symbol], data: Mapping[Symbol, Array] | None = None
    ) -> list[Symbol]:
        """`data` is what they read besides the graph's."""
        self._data |= data or {}
        return self._walk(symbols)

    def graph(self) -> ModelGraph:
        old = self._graph
        observed = {name: self._variable(v) for name, v in old.variables.items() if v.observed}
        potentials = {
            name: Potential(self([potential.symbol])[0], potential.parents)
            for name, potential in old.potentials.items()
        }
        values = {variable.symbol: variable.value for variable in observed.values()}
        return ModelGraph(self._free | observed, {}, potentials, values, {}, {})

    def _variable(self, variable: Variable) -> Variable:
        assert variable.node is not None
        node = variable.node.clone_with_new_inputs(self(variable.node.inputs), strict=False)
        symbol = node.outputs[variable.distributed.index]
        symbol.name = variable.symbol.name
        symbol.tag.__dict__.clear()  # PyMC keeps the observations there
        return dataclasses.replace(
            variable,
            symbol=symbol,
            node=node,
            value=self([variable.value])[0] if variable.observed else None,
            size=node.op.size_param(node) if variable.distribution else None,
            initval=None,
        )

    def _leaf(self, leaf: Symbol) -> Symbol:
        if leaf not in self._data or not hasattr(leaf.type, "dtype"):
            return leaf
        return leaf.type.make_constant(self._data[leaf].astype(leaf.type.dtype))


def _folded(node: Node, symbols: list[Symbol]) -> list[Symbol]:
    """What reads only constants becomes one, so that `y.std()` in a prior does not keep `y`."""
    types = [output.type for output in node.outputs]
    # Single precision would lose digits that the evaluator keeps.
    exact = all(isinstance(x, pt.TensorType) and x.dtype != "float32" for x in types)
    if exact and all(isinstance(symbol, Constant) for symbol in symbols):
        with contextlib.suppress(NotImplementedError, *FAILURES):
            values = list(map(leaf_value, symbols))
            results = run(node, values)
            if sum(map(np.size, results)) <= sum(map(np.size, values)):
                pairs = zip(types, results, strict=True)
                return [x.make_constant(np.array(y, dtype=x.dtype)) for x, y in pairs]
    return cloned(node, symbols)
