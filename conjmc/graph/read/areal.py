"""CAR and ICAR fields as Normal densities of the pairs of neighbouring areas.

A pair's term is a kernel with no normaliser. The rest of PyMC's density is one more term.
"""

import functools
import math

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import scipy
from pymc.distributions.multivariate import ICARRV

from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.ops.counted import CountedNormalRV
from conjmc.graph.walk import Node, Symbol
from conjmc.numerics.arrays import Array, Sparse

type Factor = tuple[Node, Symbol]  # a distribution, and the value that its density is taken at


def icar_neighbours(graph: ModelGraph, variable: Variable) -> Sparse | None:
    """The adjacency matrix of an ICAR that has `icar` terms. None for any other distribution."""
    node = variable.node
    if node is None or type(node.op) is not ICARRV:
        return None
    return _adjacency(graph, node.op.dist_params(node)[0])


def icar(graph: ModelGraph, node: Node, value: Symbol) -> list[Factor]:
    """The differences of neighbours, and the soft constraint on the sum.

    PyMC's density has no power of `sigma`. Given a batch, it would index the wrong axis.
    """
    w, sigma, zero_sum_stdev = node.op.dist_params(node)
    if value.ndim != 1 or node.default_output().ndim != 1:
        return []
    if (adjacency := _adjacency(graph, w)) is None:
        return []
    first, second = scipy.sparse.tril(adjacency == 1, -1).nonzero()
    total = pm.Normal.dist(0.0, zero_sum_stdev * adjacency.shape[0])
    differences = _normal(sigma, count=0), value[first] - value[second]
    return [differences, (total.owner, value.sum())] if len(first) else []


def car(graph: ModelGraph, node: Node, value: Symbol) -> list[Factor]:
    """Differences and sums of neighbours: 2 (D - aW) is (1 + a) (D - W) + (1 - a) (D + W)."""
    mu, w, alpha, tau, is_symmetric = node.op.dist_params(node)
    adjacency = _adjacency(graph, w)
    if adjacency is None or (adjacency.data < 0).any():
        return []
    _check_car(graph, adjacency, alpha, tau, is_symmetric)
    pairs = scipy.sparse.tril(adjacency).tocoo()
    weights = np.where(pairs.row == pairs.col, pairs.data / 2, pairs.data)
    alpha, scale, residual = alpha.squeeze(), tau.squeeze() ** -0.5, value - mu
    first, second = residual[..., pairs.row], residual[..., pairs.col]
    # With `count` areas, this scale gives half the log determinant, and like PyMC no 2 pi.
    spectrum = _spectrum(_Contents(adjacency))
    mean_scale = pt.exp(-pt.log1p(-alpha * spectrum).mean() / 2) / math.sqrt(math.tau)
    return [
        (_normal(scale * (1 + alpha) ** -0.5 * np.sqrt(2 / weights), count=0), first - second),
        (_normal(scale * (1 - alpha) ** -0.5 * np.sqrt(2 / weights), count=0), first + second),
        (_normal(scale * mean_scale, count=len(spectrum)), pt.zeros(first.shape[:-1])),
    ]


def _normal(sigma: Symbol, count: int) -> Node:
    """A Normal about zero, whose normaliser counts so many times."""
    return CountedNormalRV().make_node(pt.random.shared_rng(seed=0), None, 0.0, sigma, float(count))


def _adjacency(graph: ModelGraph, w: Symbol) -> Sparse | None:
    if free_ancestors(graph, [w]):
        return None
    [values] = graph.evaluator()([w])
    if not scipy.sparse.issparse(values):
        values = values.reshape(values.shape[-2:])
    adjacency = scipy.sparse.csr_array(values).astype(float)
    adjacency.eliminate_zeros()
    return adjacency


def _check_car(
    graph: ModelGraph, adjacency: Sparse, alpha: Symbol, tau: Symbol, is_symmetric: Symbol
) -> None:
    evaluate = graph.evaluator()
    if not (np.isfinite(adjacency.data).all() and np.all(evaluate([is_symmetric])[0])):
        raise ValueError("invalid `W`: it must be finite and symmetric")
    if len(isolated := np.flatnonzero(np.diff(adjacency.indptr) == 0)):
        raise ValueError(f"invalid `W`: area {isolated[0]} has no neighbour, so no precision")
    if not free_ancestors(graph, [alpha]) and not np.all(np.abs(evaluate([alpha])[0]) < 1):
        raise ValueError("invalid `alpha`: it needs -1 < alpha < 1. For 1, use an ICAR")
    if not free_ancestors(graph, [tau]) and not np.all(evaluate([tau])[0] > 0):
        raise ValueError("invalid `tau`: it needs tau > 0")


class _Contents:
    """A sparse matrix as the key of a cache."""

    def __init__(self, matrix: Sparse) -> None:
        self.matrix = matrix
        self._key = tuple(x.tobytes() for x in (matrix.indptr, matrix.indices, matrix.data))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Contents) and self._key == other._key


@functools.lru_cache(maxsize=4)  # each pass of the elimination asks, and the work is cubic
def _spectrum(adjacency: _Contents) -> Array:
    """The eigenvalues of W, with its rows scaled to sum to 1."""
    scale = adjacency.matrix.sum(0) ** -0.5
    symmetric = (adjacency.matrix * scale * scale[:, None]).toarray()
    return np.asarray(scipy.linalg.eigvalsh(symmetric, overwrite_a=True)).clip(-1, 1)
