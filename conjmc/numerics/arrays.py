"""Array types, and helpers that keep broadcast arrays from being copied."""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from conjmc import limits

type Array = NDArray[Any]
type Shape = tuple[int, ...]
type Sparse = Any  # a scipy.sparse.csr_array; SciPy ships no types


def compact(array: ArrayLike) -> Array:
    """Undo broadcasting: axes that only repeat one value get length 1."""
    array = np.asarray(array)
    if 0 not in array.strides:
        return array
    return array[(*[slice(None) if step else slice(1) for step in array.strides], ...)]


def broadcast(array: ArrayLike, shape: Shape) -> Array:
    """`np.broadcast_to`, several times quicker for a whole small array or a single value."""
    array = np.asarray(array)
    if array.shape == shape:
        view = array.view()
    elif array.size == 1 and array.ndim <= len(shape) and array.dtype.kind in "fiub":
        view = np.ndarray(shape, array.dtype, array, 0, (0,) * len(shape))
    else:
        return np.broadcast_to(array, shape)
    view.flags.writeable = False
    return view


def flatten(array: ArrayLike, shape: Shape) -> Array:
    """Broadcast to `shape` and ravel. A single value stays a view."""
    return broadcast(array, shape).reshape(-1)


def flat_indices(shape: Shape) -> Array:
    """An array of `shape` that holds each element's position in C order."""
    return np.arange(math.prod(shape)).reshape(shape)


def moved(array: ArrayLike, shape: Shape, move: Callable[[Array], Array]) -> Array:
    """Broadcast to `shape` and `move` the elements. A single value stays a scalar."""
    array = compact(array)
    return array.reshape(()) if array.size == 1 else np.asarray(move(broadcast(array, shape)))


def total(array: ArrayLike, shape: Shape) -> float:
    """Sum an array as if it had been broadcast to `shape`."""
    array = compact(array)
    size = math.prod(map(int, shape))
    return float(array.sum() * (size / array.size)) if size else 0.0


def logsumexp(values: Array) -> float:
    """Of all the elements. SciPy's takes a hundred times as long to start."""
    top = float(values.max(initial=-np.inf))
    return top + math.log(np.exp(values - top).sum()) if math.isfinite(top) else top


def by_rows(shape: Shape, *arrays: Any, least: int = 0) -> Iterator[tuple[Any, ...]]:
    """Chunks of rows of arrays that broadcast to `shape`, as (the chunk's shape, *arrays).

    Temporaries of this size stay in the cache, which is several times quicker than fresh memory.
    """
    size, most = math.prod(shape), max(limits.CHUNK_ELEMENTWISE, least)
    if size <= most:
        yield shape, *arrays
        return
    step = max(most * shape[0] // size, 1)
    cut = [np.ndim(x) >= len(shape) and len(x) == shape[0] for x in arrays]
    for start in range(0, shape[0], step):
        chunks = (x[start : start + step] if c else x for x, c in zip(arrays, cut, strict=True))
        yield (min(step, shape[0] - start), *shape[1:]), *chunks


def scatter_sum(index: Array, weights: ArrayLike, shape: Shape, length: int) -> Array:
    """Add up `weights` by `index`, both broadcast to `shape`."""
    index, weights = compact(broadcast(index, shape)), broadcast(weights, shape)
    if weights.size == 0:
        return np.zeros(length)
    if compact(weights).size == 1:
        scale = float(weights.flat[0]) * weights.size / index.size
        chunks = by_rows(index.shape, index, least=length)
        counts = (np.bincount(i.ravel(), None, length) for _, i in chunks)
        return scale * sum(counts, np.zeros(length))
    repeated = tuple(axis for axis, n in enumerate(shape) if index.shape[axis] != n)
    if repeated:
        weights = weights.sum(repeated, keepdims=True, dtype=float)
    chunks = by_rows(weights.shape, index, weights, least=length)
    return sum((np.bincount(i.ravel(), w.ravel(), length) for _, i, w in chunks), np.zeros(length))


def group_sums(groups: Array) -> Callable[[Array], Array]:
    """Sums the columns of each group. Unlike a product, it keeps an infinity in its own."""
    order = np.argsort(groups, kind="stable")
    starts = np.unique(groups[order], return_index=True)[1]
    return lambda values: np.add.reduceat(values.take(order, axis=1), starts, axis=1)


def distinct(*indices: Array) -> tuple[list[Array], Array]:
    """The distinct combinations of some non-negative indices, and which one each element has."""
    parts = np.broadcast_arrays(*map(compact, indices))
    bounds = [int(part.max(initial=0)) + 1 for part in parts]
    codes = np.ravel_multi_index(parts, bounds) if len(parts) > 1 else parts[0]
    if math.prod(bounds) <= 4 * codes.size:  # counting beats sorting
        seen = np.zeros(math.prod(bounds), dtype=bool)
        seen[codes] = True
        found, which = np.flatnonzero(seen), (np.cumsum(seen) - 1)[codes]
    else:
        found, which = np.unique(codes, return_inverse=True)
    return list(np.unravel_index(found, bounds)), np.asarray(which).reshape(np.shape(codes))


def runs(starts: Array, counts: Array) -> tuple[Array, Array]:
    """Pairs (i, j) with j in `range(starts[i], starts[i] + counts[i])`."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + np.repeat(starts - np.cumsum(counts) + counts, counts)


def spans(total: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def consecutive(sizes: Sequence[int]) -> list[slice]:
    """Slices of these lengths, end to end."""
    ends = itertools.accumulate(sizes, initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def evenly_spaced(total: int, most: int) -> Array:
    """The positions of at most `most` things among `total`."""
    return np.linspace(0, total - 1, min(most, total)).astype(int)


def is_permutation(labels: Collection[Hashable], others: Collection[Hashable]) -> bool:
    """Whether both have the same labels, each of them once."""
    return len(labels) == len(others) == len(unique := set(labels)) and unique == set(others)
