"""Draws the variables that no data depends on, and computes Deterministics."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from pymc.distributions.distribution import SymbolicRandomVariable

from conjmc import limits
from conjmc.errors import Kind, Refused, quoted
from conjmc.graph.density.variable import Density
from conjmc.graph.evaluate.batched import Batch, batch_evaluator, per_draw, run_batch
from conjmc.graph.evaluate.generators import is_drawn_in_numpy
from conjmc.graph.evaluate.interpreter import leaf_value
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.walk import Node, Symbol, Walker
from conjmc.numerics.arrays import Array, spans


def can_draw(variable: Variable, graph: ModelGraph) -> bool:
    """Whether drawing from the variable's op gives what sampling its density would."""
    if variable.node is None or variable.obstacle:
        return False
    nested = graph.random_nodes(variable.node.inputs)
    # Only a symbolic distribution, such as a mixture, takes distributions as parameters.
    if nested and not isinstance(variable.node.op, SymbolicRandomVariable):
        return False
    return all(map(is_drawn_in_numpy, [variable.node, *nested]))


def draw_forward(
    graph: ModelGraph,
    variables: Iterable[Variable],
    draws: Mapping[str, Array],
    count: int,
    rng: np.random.Generator,
) -> dict[str, Array]:
    """Draw `variables`, given parents first, once for each of the other variables' `draws`."""
    variables = list(variables)

    def draw(evaluate: Walker, count: int) -> Iterator[tuple[str, Array]]:
        for variable in variables:
            with _refusing(variable.name):
                _require_valid(graph, variable, evaluate, count)
                [batch] = evaluate([variable.distributed])
            evaluate.values[variable.symbol] = batch
            yield variable.name, np.array(per_draw(batch, count), order="C", copy=None)

    return _in_chunks(draw, graph, draws, count, rng) if variables else {}


def _require_valid(graph: ModelGraph, variable: Variable, evaluate: Walker, count: int) -> None:
    density = Density(variable, graph)
    if broken := density.broken_condition(evaluate(density.inputs), count):
        raise Refused(
            variable.parents,
            f"`{variable.name}` ({variable.label}) needs {broken}, which cuts off part of "
            f"the posterior of {quoted(variable.parents)}",
            kind=Kind.UNSUPPORTED,
        )


def compute_deterministics(
    graph: ModelGraph, names: Iterable[str], draws: Mapping[str, Array], count: int
) -> dict[str, Array]:
    symbols = {name: graph.deterministics[name] for name in names}

    def compute(evaluate: Walker, count: int) -> Iterator[tuple[str, Array]]:
        for name, symbol in symbols.items():
            with _refusing(name):
                [evaluate.values[symbol]] = evaluate([symbol])
            yield name, np.array(per_draw(evaluate.values[symbol], count), order="C")

    return _in_chunks(compute, graph, draws, count) if symbols else {}


def trial_run(
    graph: ModelGraph, names: Iterable[str], point: Mapping[str, Array]
) -> tuple[dict[str, Array], int]:
    """Deterministics at one point, and the bytes of the largest array that varies on the way."""
    values, sizes = {}, [0]

    def apply(node: Node, inputs: list[Any]) -> Sequence[Any]:
        results = run_batch(1, None, node, inputs)
        sizes.extend(x.values.nbytes for x in results if isinstance(x, Batch))
        return results

    known = _known(graph, {name: x[None] for name, x in point.items()})
    evaluate = Walker(known, apply, leaf_value, graph.observations)
    for name in names:
        with _refusing(name):
            values[name] = per_draw(evaluate([graph.deterministics[name]])[0], 1)
    return values, max(sizes)


def _in_chunks(
    function: Callable[[Walker, int], Iterator[tuple[str, Array]]],
    graph: ModelGraph,
    draws: Mapping[str, Array],
    count: int,
    rng: np.random.Generator | None = None,
) -> dict[str, Array]:
    """Run on a few draws at a time, as each may have intermediates as large as the data."""

    def run(chunk: Mapping[str, Array], size: int) -> Iterator[tuple[str, Array]]:
        return function(batch_evaluator(_known(graph, chunk), size, rng, graph.observations), size)

    elements = 1 + graph.input_size + sum(x[0].size for x in draws.values())
    step = max(limits.CHUNK_FORWARD // elements, 1)
    if step >= count:
        return dict(run(draws, count))
    results: dict[str, Array] = {}
    for span in spans(count, step):
        chunk = {name: values[span] for name, values in draws.items()}
        for name, values in run(chunk, span.stop - span.start):
            if name not in results:
                results[name] = np.empty((count, *values.shape[1:]), values.dtype)
            results[name][span] = values
    return results


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):
            yield
    except (NotImplementedError, ValueError, IndexError, TypeError) as error:
        reason = f"`{name}` cannot be computed from draws: {error}"
        raise Refused([name], reason, kind=Kind.UNSUPPORTED) from error


def _known(graph: ModelGraph, draws: Mapping[str, Array]) -> dict[Symbol, Any]:
    return graph.known({name: Batch(values) for name, values in draws.items()})
