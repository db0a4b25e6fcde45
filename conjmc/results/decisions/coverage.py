"""Which elements have data of their own."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import scipy
from pytensor.tensor.random.op import RandomVariable

from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.composites import densities_of
from conjmc.graph.walk import Symbol
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse
from conjmc.results.decisions.element_sources import Dependence, Sources, by_batch


def observed_elements(graph: ModelGraph, dependence: Dependence) -> dict[str, Array]:
    """For each free variable, the ravelled elements that some observation depends on, directly
    or through other variables. A Potential counts as an observation."""
    found = {v.name: np.zeros(np.size(dependence.value(v.symbol)), bool) for v in graph.free}

    def mark(selections: Iterable[tuple[Symbol, Sparse]]) -> None:
        for name, reached in dependence.sources(selections).items():
            found[name] |= reached.toarray()[0] > 0

    mark(_whole(graph, dependence, [potential.symbol for potential in graph.potentials.values()]))
    for variable in graph.variables.values():
        if variable.observed and graph.has_data(variable):
            for part in densities_of(graph, variable) or [variable]:
                mark(_parameters(graph, dependence, part, _informative(dependence, part)))
    for variable in reversed(graph.free):
        if variable.parents and found[variable.name].any():
            shape = np.shape(dependence.value(variable.symbol))
            mark(_parameters(graph, dependence, variable, found[variable.name].reshape(shape)))
    return found


def has_data(sources: Sources, observed: Mapping[str, Array], count: int) -> Array:
    """For `count` elements, which are computed from these `sources` among the free variables.

    Unknowns that serve the same elements form a group. An element's own groups are those that
    serve no superset of what another of its groups does: `z[i]`, in `mu + tau * z[i]`. It has data
    if one of them has, and none is an unseen level of a variable that has data elsewhere.
    """
    anywhere = any(x.any() for x in observed.values())
    if not (anywhere and sources):
        return np.full(count, anywhere)
    uses = scipy.sparse.hstack(list(sources.values()), format="csr", dtype=float)
    seen = np.concatenate([observed[name] for name in sources])
    if seen[uses.indices].all():
        return np.ones(count, dtype=bool)
    elsewhere = np.concatenate([np.full(observed[k].size, observed[k].any()) for k in sources])
    # Sums of random whole numbers are exact, and equal only for the same elements.
    keys = uses.T.astype(np.int64) @ np.random.default_rng(0).integers(2**62, size=count)
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    uses, seen, elsewhere = uses[:, first], *(np.bincount(group, x) > 0 for x in (seen, elsewhere))
    shared, sizes = sparse.gram(uses).tocoo(), uses.sum(0)
    inside = (shared.data == sizes[shared.row]) & (shared.row != shared.col)
    wider = scipy.sparse.csr_array((1.0 * inside, shared.coords), shape=shared.shape)
    wider.eliminate_zeros()
    specific = uses - (uses @ wider).sign()
    informed = (specific @ seen > 0) & (specific @ (elsewhere & ~seen) == 0)
    return np.asarray(informed | (uses.sum(1) == 0))


def _informative(dependence: Dependence, variable: Variable) -> Array:
    """Which observations say anything, as no successes in no trials do not."""
    shape = np.shape(dependence.value(variable.value))
    if variable.trials is None:
        return np.ones(shape, dtype=bool)
    tried = np.asarray(dependence.value(variable.trials)) > 0
    return np.broadcast_arrays(tried[(..., *[None] * variable.support_ndim)], np.empty(shape))[0]


def _parameters(
    graph: ModelGraph, dependence: Dependence, variable: Variable, chosen: Array
) -> Iterator[tuple[Symbol, Sparse]]:
    """The elements of a variable's parameters that its `chosen` elements depend on."""
    node = variable.node
    if node is None or not isinstance(node.op, RandomVariable):
        yield from _whole(graph, dependence, node.inputs if node else [])
        return
    cores = list(zip(node.op.dist_params(node), node.op.ndims_params, strict=True))
    shapes = [np.shape(dependence.value(symbol)) for symbol, _ in cores]
    chosen = chosen.any(tuple(range(-variable.support_ndim, 0)))
    batches = (shape[: len(shape) - core] for shape, (_, core) in zip(shapes, cores, strict=True))
    chosen = np.broadcast_to(chosen, np.broadcast_shapes(chosen.shape, *batches))
    for shape, (symbol, core) in zip(shapes, cores, strict=True):
        paired, members = by_batch(chosen.shape, 0, shape, core)
        yield symbol, scipy.sparse.csr_array(chosen.reshape(1, -1) @ paired @ members)


def _whole(
    graph: ModelGraph, dependence: Dependence, symbols: Iterable[Symbol]
) -> Iterator[tuple[Symbol, Sparse]]:
    """All elements of these expressions, or of the parameters of the distributions in them."""
    for symbol in symbols:
        if graph.random_nodes([symbol]):
            yield from _whole(graph, dependence, symbol.owner.inputs)
        else:
            yield symbol, scipy.sparse.csr_array(np.ones((1, np.size(dependence.value(symbol)))))
