"""A sparse basis for a field on a graph, in which the field's sum is a single unknown.

A term in the sum of all the elements would link each of them to every other.
"""

import numpy as np
import scipy

from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse


def subtree_basis(adjacency: Sparse) -> Sparse:
    """The elements in terms of their sums over the subtrees of a spanning tree.

    Each is its own sum less its children's, so the determinant is 1. The tree joins regions in
    the order that a factorisation merges them, which makes a third of the work of other trees.
    """
    size, pairs = adjacency.shape[0], scipy.sparse.tril(adjacency, -1).tocoo()
    place = _elimination_places(adjacency)
    merged = 1.0 + np.maximum(place[pairs.row], place[pairs.col])
    costs = scipy.sparse.csr_array((merged, pairs.coords), shape=adjacency.shape)
    bridges = scipy.sparse.eye_array(size, k=1) * (size + 1)  # the last resort, between islands
    tree = scipy.sparse.csgraph.minimum_spanning_tree(costs + bridges)
    order, parent = scipy.sparse.csgraph.breadth_first_order(tree, place.argmax(), directed=False)
    cells = np.ones(size - 1), (parent[order[1:]], order[1:])
    return sparse.diagonal(np.ones(size)) - scipy.sparse.csr_array(cells, shape=adjacency.shape)


def _elimination_places(adjacency: Sparse) -> Array:
    """Each element's place in a minimum degree ordering."""
    dominant = (sparse.diagonal(2 * adjacency.sum(0) + 1) - adjacency).tocsc()
    options = {"SymmetricMode": True}
    factors = scipy.sparse.linalg.splu(dominant, "MMD_AT_PLUS_A", 0, options=options)
    return np.asarray(factors.perm_c)
