"""Evaluates expressions for every draw in NumPy, or refuses where PyMC's result could differ."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph.op import HasInnerGraph
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.basic import CategoricalRV, MultinomialRV, WeibullRV
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp

from conjmc import limits
from conjmc.errors import Kind, Refused
from conjmc.graph.distributions import display_name
from conjmc.graph.evaluate.batched import Batch, per_draw, run_batch
from conjmc.graph.evaluate.familiar import require_familiar
from conjmc.graph.evaluate.generators import IN_NUMPY, OWN, generator_of
from conjmc.graph.evaluate.interpreter import (
    check_broadcast,
    core_op,
    evaluator,
    op_name,
    walk_inside,
)
from conjmc.graph.walk import Node, Symbol
from conjmc.mcmc.memory import check_memory
from conjmc.numerics.arrays import Array, Shape, spans
from conjmc.numerics.parallel import in_chunks, one_blas_thread

_DRAWN = {*IN_NUMPY, *OWN, WeibullRV}  # PyTensor's Weibull is inside PyMC's
_FEWEST = 8  # draws in a chunk, if memory allows: a matrix product then reads its data once for all


def unsupported(reason: str) -> Refused:
    return Refused([], reason, kind=Kind.UNSUPPORTED)


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Whatever fails here, PyMC has the answer or the right error for."""
    try:
        yield
    except Refused:
        raise
    except Exception as error:
        raise unsupported(str(error).partition("\n")[0].rstrip(".") or repr(error)) from error


def over_draws(
    outputs: Mapping[str, Symbol],
    given: Mapping[Symbol, Array],
    count: int,
    seed: np.random.SeedSequence | None = None,
    aliases: Mapping[Symbol, Symbol] | None = None,
    by_element: bool = False,
) -> dict[str, Array]:
    """The `outputs` for each of `count` draws of the `given` symbols, along the first axis.

    With a `seed`, the random variables on the way are drawn. With `by_element`, the draws of an
    element lie together in memory. Raises `Refused` if it cannot be done.
    """

    def evaluate(span: slice, seed: Any, trial: _Trial | None = None) -> list[Array]:
        size, rng = span.stop - span.start, seed and np.random.default_rng(seed)
        known = {symbol: Batch(values[span]) for symbol, values in given.items()}
        apply = functools.partial(_apply, size, rng, trial)
        with np.errstate(all="ignore"), refusing():
            values = evaluator(known, aliases, apply)(list(outputs.values()))
        return [per_draw(x, size) for x in values]

    def fill(chunk: tuple[slice, Any]) -> None:
        store(chunk[0], evaluate(*chunk))

    def store(span: slice, arrays: Iterable[Array]) -> None:
        for (name, result), values in zip(results.items(), arrays, strict=True):
            if values.shape[1:] != result.shape[1:]:
                raise unsupported(f"the shape of `{name}` varies")
            if values.dtype.kind == "f" and np.isnan(values).any():
                raise unsupported(f"`{name}` is NaN in some draws")
            result[span] = values

    def empty(shape: Shape, dtype: str) -> Array:
        if by_element:
            return np.moveaxis(np.empty((*shape, count), dtype), -1, 0)
        return np.empty((count, *shape), dtype)

    trial = _Trial()
    with one_blas_thread():
        first = dict(zip(outputs, evaluate(slice(0, 1), seed, trial), strict=True))
        check_memory({name: x.nbytes for name, x in first.items()}, count)
        results = {name: empty(x.shape[1:], outputs[name].dtype) for name, x in first.items()}
        if count == 1:  # one draw may be large, as Bambi's holds a whole predictive
            store(slice(0, 1), first.values())
            return results
        fewest = min(_FEWEST, limits.CHUNK_FORWARD // trial.largest)
        chunks = list(spans(count, max(limits.CHUNK_ROWS // trial.largest, fewest, 1)))
        seeds = seed.spawn(len(chunks)) if seed else [None] * len(chunks)
        in_chunks(fill, list(zip(chunks, seeds, strict=True)))
    return results


class _Trial:
    """Checks each op as one draw is run, and finds the largest array that varies."""

    def __init__(self) -> None:
        self.largest = 1

    def check(self, node: Node, inputs: Sequence[Any]) -> None:
        require_familiar([node])
        op = core_op(node.op)
        if isinstance(node.op, OpFromGraph):  # its own ops come next
            return
        if isinstance(op, RNGConsumerOp) and type(node.op) not in _DRAWN:
            raise unsupported(f"conjmc does not draw from {display_name(op)}")
        if isinstance(op, HasInnerGraph) and not isinstance(op, OpFromGraph):
            raise unsupported("the graph has a loop, which must be compiled")
        is_library = type(op).__module__.startswith(("pytensor.", "pymc."))
        if not is_library or isinstance(op, FromFunctionOp):  # its code may draw at each call
            raise unsupported(f"`{op_name(op)}` is not an op of PyMC or PyTensor")
        # NumPy stretches any axis of length 1, such as one new row under a shape that is fixed.
        values = [x.values[0] if isinstance(x, Batch) else x for x in inputs]
        if isinstance(node.op, Elemwise):
            check_broadcast(node.inputs, values)
        elif isinstance(op, RandomVariable):
            _check_size(node, values)


def _check_size(node: Node, values: Sequence[Any]) -> None:
    _, size, *parameters = values
    batches = [x.shape[: x.ndim - n] for x, n in zip(parameters, node.op.ndims_params, strict=True)]
    size = np.broadcast_shapes(*batches) if size is None else tuple(size)
    for symbol, batch in zip(node.inputs[2:], batches, strict=True):
        lengths = zip(batch, size, symbol.type.broadcastable, strict=False)
        if any(length != wanted and not stretches for length, wanted, stretches in lengths):
            raise unsupported(f"a parameter of shape {batch} does not fit its variable's")


def _apply(
    count: int, rng: np.random.Generator | None, trial: _Trial | None, node: Node, inputs: list[Any]
) -> Sequence[Any]:
    if trial:
        trial.check(node, inputs)
    if isinstance(node.op, OpFromGraph) and not generator_of(node):
        return walk_inside(node.op, inputs, functools.partial(_apply, count, rng, trial))
    if isinstance(node.op, CategoricalRV | MultinomialRV):  # conjmc's generators would rescale them
        p = per_draw(inputs[-1], 1)
        if not (np.all(p >= 0) and np.allclose(p.sum(-1), 1, rtol=0, atol=1e-6)):
            raise unsupported(f"the probabilities of a {display_name(node.op)} do not sum to 1")
    results = run_batch(count, rng, node, inputs)
    if trial:
        trial.largest = max([trial.largest, *(x.size for x in results if isinstance(x, Batch))])
    return results
