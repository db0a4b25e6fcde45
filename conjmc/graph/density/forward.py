"""Draws the variables that no data depends on, and computes Deterministics."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from pymc.distributions.distribution import SymbolicRandomVariable

from conjmc import limits
from conjmc.errors import Refused, quoted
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
    return (
        _in_pieces(functools.partial(_draw_piece, graph, variables, rng), graph, draws, count)
        if variables
        else {}
    )


def _draw_piece(
    graph: ModelGraph,
    variables: list[Variable],
    rng: np.random.Generator,
    draws: Mapping[str, Array],
    count: int,
) -> dict[str, Array]:
    evaluate = batch_evaluator(_known(graph, draws), count, rng, graph.observations)
    drawn = {}
    for variable in variables:
        with _refusing(variable.name):
            density = Density(variable, graph)
            if broken := density.broken_condition(evaluate(density.inputs), count):
                raise Refused(
                    variable.parents,
                    f"`{variable.name}` ({variable.label}) needs {broken}, which cuts off part of "
                    f"the posterior of {quoted(variable.parents)}",
                    f"For a closed form, keep the parameters of `{variable.name}` in range.",
                )
            [batch] = evaluate([variable.distributed])
        evaluate.values[variable.symbol] = batch
        drawn[variable.name] = np.array(per_draw(batch, count), order="C", copy=None)
    return drawn


def compute_deterministics(
    graph: ModelGraph, names: Iterable[str], draws: Mapping[str, Array], count: int
) -> dict[str, Array]:
    names = list(names)
    return (
        _in_pieces(functools.partial(_compute_piece, graph, names), graph, draws, count)
        if names
        else {}
    )


def _compute_piece(
    graph: ModelGraph, names: list[str], draws: Mapping[str, Array], count: int
) -> dict[str, Array]:
    evaluate = batch_evaluator(_known(graph, draws), count, None, graph.observations)
    computed = {}
    for name in names:
        symbol = graph.deterministics[name]
        with _refusing(name):
            [evaluate.values[symbol]] = evaluate([symbol])
        computed[name] = np.array(per_draw(evaluate.values[symbol], count), order="C")
    return computed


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


def _in_pieces(
    function: Callable[[Mapping[str, Array], int], dict[str, Array]],
    graph: ModelGraph,
    draws: Mapping[str, Array],
    count: int,
) -> dict[str, Array]:
    """A few draws at a time, as each may have intermediates as large as the data."""
    step = max(
        limits.CHUNK_FORWARD // (1 + graph.input_size + sum(x[0].size for x in draws.values())), 1
    )
    if step >= count:
        return function(draws, count)
    results: dict[str, Array] = {}
    for span in spans(count, step):
        piece = {name: values[span] for name, values in draws.items()}
        for name, values in function(piece, span.stop - span.start).items():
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
        raise Refused([name], f"`{name}` cannot be computed from draws: {error}") from error


def _known(graph: ModelGraph, draws: Mapping[str, Array]) -> dict[Symbol, Any]:
    return graph.known({name: Batch(values) for name, values in draws.items()})
