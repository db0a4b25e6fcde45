"""The arrays that change from one batch of an observed variable to the next."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, applys_between, walk
from pytensor.scalar import Cast, Clip, LogicalComparison, Maximum, Minimum
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor

from conjmc.graph.evaluate.interpreter import casts_to_integer, core_op
from conjmc.graph.evaluate.rearrange import IDENTITIES
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.rows.axes import Axis, Tracer, indexed_axes
from conjmc.graph.walk import Node, Symbol
from conjmc.numerics.arrays import Array

type Levels = tuple[int, list[tuple[str, int]]]

_THRESHOLDS = (Clip, LogicalComparison, Maximum, Minimum)


@dataclass(frozen=True)
class Input:
    """One array of a batch.

    Attributes
    ----------
    keys
        The names that a batch may give it by; none, for a plain array.
    data
        The model's values, with NaN where an observation is missing.
    axis
        The axis that may have any length, if there is one.
    holds_observations
        Whether a gap in it is a missing observation.
    whole
        Whether the model would truncate a fraction.
    levels
        If it is an index: the length of the axis that it picks from, and the named arrays that
        have that axis, with its place in each.
    optional
        Whether it is a single value, which a batch may leave as it is in the model.
    """

    symbol: Symbol
    keys: tuple[str, ...]
    data: Array
    axis: int | None
    holds_observations: bool
    whole: bool
    levels: Levels | None
    optional: bool

    @property
    def name(self) -> str:
        return self.keys[0] if self.keys else f"a plain array of shape {self.data.shape}"


def observed_variables(
    graph: ModelGraph, point: Mapping[str, Array]
) -> Iterator[tuple[Variable, Array | None]]:
    """The observed variables as written, each with its data if PyMC split it at missing values."""
    for variable in graph.observed:
        name = variable.name.removesuffix("_observed")
        if name not in graph.deterministics or f"{name}_unobserved" not in graph.variables:
            yield variable, None
            continue
        if variable.distribution is None or variable.support_ndim:
            raise ValueError(
                f"the model's own data for `{name}` ({variable.label}) has gaps, which have become "
                "variables. Build the model without those rows."
            )
        gaps, symbol = graph.variables[f"{name}_unobserved"], graph.deterministics[name]
        fills = (np.full(1, x, dtype=gaps.symbol.dtype) for x in (0, 1))
        [zeros], [ones] = (graph.evaluator({**point, gaps.name: x})([symbol]) for x in fills)
        whole = dataclasses.replace(graph.whole(name), value=pt.constant(zeros))
        yield whole, np.where(zeros == ones, zeros, np.nan)


def parameters_of(variable: Variable) -> list[Symbol]:
    """Its parameters, and those of the distributions that it is made from."""
    assert variable.node is not None
    return list(_parameters(variable.node))


def find_inputs(
    graph: ModelGraph,
    variable: Variable,
    with_gaps: Array | None,
    point: Mapping[str, Array],
    of_priors: Set[Symbol],
) -> tuple[list[Input], str]:
    """The inputs, and the op that makes the rows out of data of another length, if one does.

    Rows lie along the first axis that no free variable has. If there is none, a batch repeats the
    model's whole layout.
    """
    value, parameters = variable.value, parameters_of(variable)
    tracer = Tracer(graph, [value, *parameters], point)
    shape = tracer.shape(value)
    axes: dict[Symbol, int | None] = {}
    made_by, ndim = "", len(shape) - variable.support_ndim
    for axis in (axis for axis in variable.axes if axis < ndim):
        trace = tracer.trace(_starts(tracer, variable, axis, ndim), shape[axis])
        axes |= dict.fromkeys(trace.arrays) if trace.tied else trace.arrays
        made_by = made_by or trace.made_by
        if not trace.tied:
            break

    if not ndim and type(variable.distributed.owner.op).__module__.endswith(".timeseries"):
        made_by = variable.label  # its one observation is a whole series
    keys = _keys(graph, variable)
    optional = set()
    for leaf in [_source(graph, value), *leaves_by_value(graph, [value, *parameters])]:
        if leaf in axes or leaf in of_priors or leaf.owner is not None:
            continue
        if not ndim and (leaf in keys or np.size(getattr(leaf, "data", 0)) > 1):
            axes[leaf] = None
        elif leaf in keys and not leaf.type.ndim:
            axes[leaf] = None
            optional.add(leaf)

    holders = axes.keys() & set(leaves_by_value(graph, [value]))
    indices, whole = integer_uses(graph, variable)

    def input_of(leaf: Symbol, axis: int | None) -> Input:
        [values] = graph.evaluator()([leaf])
        if not isinstance(values, np.ndarray):
            raise ValueError(f"the rows of `{variable.name}` depend on a sparse matrix")
        holds, names = holders == {leaf}, keys.get(leaf, ())
        values = with_gaps if holds and with_gaps is not None else values
        levels = _levels(tracer, *indices[leaf]) if leaf in indices else None
        return Input(leaf, names, values, axis, holds, leaf in whole, levels, leaf in optional)

    return [input_of(leaf, axis) for leaf, axis in axes.items()], made_by


def leaves_by_value(graph: ModelGraph, symbols: Iterable[Symbol]) -> list[Symbol]:
    """The data and constants whose values, not just shapes, reach these but through a variable."""
    free = {variable.symbol for variable in graph.free}

    def expand(symbol: Symbol) -> Sequence[Symbol]:
        if symbol in graph.observations:
            return [graph.observations[symbol]]
        if symbol in free or symbol.owner is None or isinstance(symbol.owner.op, Shape | Shape_i):
            return ()
        return list(_parameters(symbol.owner))

    return [symbol for symbol in walk(symbols, expand) if symbol.owner is None]


def is_held_as_it_is(graph: ModelGraph, variable: Variable) -> bool:
    """Whether the observations are one array's values, not an expression of them."""
    return _source(graph, variable.value).owner is None


def is_given_by_label(graph: ModelGraph, variable: Variable) -> bool:
    """Whether users know its values by their labels, though the data behind it holds positions."""
    return variable.observed and getattr(_source(graph, variable.value).tag, "of_labels", False)


def _parameters(node: Node) -> Iterator[Symbol]:
    """A distribution's inputs but for its size and generator; any other op's inputs."""
    if not isinstance(node.op, RNGConsumerOp):
        yield from node.inputs
        return
    try:
        symbols = node.op.dist_params(node)
    except ValueError:  # it does not say which inputs are which
        symbols = [x for x in node.inputs if isinstance(x.type, pt.TensorType)]
    for symbol in symbols:
        is_component = symbol.owner and isinstance(symbol.owner.op, RNGConsumerOp)
        yield from _parameters(symbol.owner) if is_component and not symbol.name else [symbol]


def _starts(tracer: Tracer, variable: Variable, axis: int, ndim: int) -> list[Axis]:
    starts, parameters = [(variable.value, axis)], parameters_of(variable)
    if variable.distribution is None:
        length = tracer.shape(variable.value)[axis]
        return starts + [x for p in parameters for x in tracer.axis_like(p, axis, length)]
    pairs = zip(variable.parameters.values(), variable.distribution.core_ndims, strict=True)
    return starts + [(p, axis - ndim + p.type.ndim - core) for p, core in pairs]


def _source(graph: ModelGraph, symbol: Symbol) -> Symbol:
    """What is left once casts and moves of axes are undone."""
    while (symbol := graph.observations.get(symbol, symbol)).owner and isinstance(
        core_op(symbol.owner.op), (Cast, DimShuffle, *IDENTITIES)
    ):
        symbol = symbol.owner.inputs[0]
    return symbol


def _keys(graph: ModelGraph, variable: Variable) -> dict[Symbol, tuple[str, ...]]:
    keys: dict[Symbol, tuple[str, ...]] = {s: (name,) for name, s in graph.named_data.items()}
    others = (v for v in graph.variables.values() if v.observed and v.name != variable.name)
    for observed in (*others, variable):
        leaf = _source(graph, observed.value)
        if leaf.owner is None and not (leaf in keys and _is_transposed(observed, leaf)):
            keys[leaf] = (observed.name, *keys.get(leaf, ()))
    return keys


def _is_transposed(observed: Variable, leaf: Symbol) -> bool:
    """By the user, so that the variable and its data have different layouts."""
    moves = (getattr(node.op, "shuffle", ()) for node in applys_between([leaf], [observed.value]))
    return isinstance(leaf.type, pt.TensorType) and any([*x] != sorted(x) for x in moves)


def index_levels(
    graph: ModelGraph, variable: Variable, point: Mapping[str, Array]
) -> dict[Symbol, Levels]:
    """What each array that is an index picks from."""
    tracer = Tracer(graph, parameters_of(variable), point)
    indices, _ = integer_uses(graph, variable)
    return {index: _levels(tracer, *picked) for index, picked in indices.items()}


def tied_axes(graph: ModelGraph, variable: Variable, point: Mapping[str, Array]) -> set[Axis]:
    """The axes of data that run along a free variable's elements, and not along rows."""
    parameters = parameters_of(variable)
    cores = [0] * len(parameters)
    if variable.distribution:
        parameters, cores = list(variable.parameters.values()), [*variable.distribution.core_ndims]
    tracer, tied = Tracer(graph, parameters, point), set[Axis]()
    for back in range(1, variable.symbol.ndim - variable.support_ndim + 1):
        starts = [(p, p.type.ndim - core - back) for p, core in zip(parameters, cores, strict=True)]
        length = max((tracer.shape(p)[axis] for p, axis in starts if axis >= 0), default=0)
        trace = tracer.trace(starts, length)
        tied.update(trace.arrays.items() if trace.tied else ())
    return tied


def _levels(tracer: Tracer, table: Symbol, axis: int) -> Levels:
    length = tracer.shape(table)[axis]
    return length, tracer.named_axes([(table, axis)], length)


def integer_uses(
    graph: ModelGraph, variable: Variable
) -> tuple[dict[Symbol, tuple[Symbol, int]], set[Symbol]]:
    """The array and axis that each index picks from, and the arrays that must be whole numbers."""
    levels: dict[Symbol, tuple[Symbol, int]] = {}
    data = [variable.value] if variable.observed else []
    whole = list(data) if variable.discrete else []
    if variable.trials is not None:
        whole.append(variable.trials)
    if variable.kind == "Categorical":
        levels |= dict.fromkeys(data, (p := variable.parameters["p"], p.ndim - 1))
    for node in applys_between(graph.symbols, [*data, *parameters_of(variable)]):
        if casts_to_integer(node):
            whole += node.inputs
        levels |= {index: axis for index, axis in indexed_axes(node) if index.dtype != "bool"}
    sources = {_source(graph, index): picked for index, picked in levels.items()}
    return sources, {*sources, *(_source(graph, symbol) for symbol in whole)}


def fixed_parts(graph: ModelGraph, symbols: Sequence[Symbol], inputs: Set[Symbol]) -> list[Symbol]:
    """What trial values could miss: tables that `inputs` look up, and what sets a threshold."""
    found: list[Symbol] = []
    for node in applys_between(graph.symbols, symbols):
        if isinstance(node.op, Subtensor | AdvancedSubtensor):
            table, *indices = node.inputs
            if inputs.isdisjoint(ancestors([table])) and not inputs.isdisjoint(ancestors(indices)):
                found.append(table)
        elif isinstance(core_op(node.op), _THRESHOLDS):
            leaves = leaves_by_value(graph, node.inputs)
            found += [x for x in leaves if x not in inputs and not x.type.ndim]
    return list(dict.fromkeys(found))
