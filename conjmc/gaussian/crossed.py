"""Sorts Gaussian unknowns into large crossed factors, and a border of the few that remain."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.gaussian.varying import Keyed
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse, runs


@dataclass(frozen=True)
class Partition:
    """The unknowns, in sets that are drawn together.

    Attributes
    ----------
    factors
        Each has a column of unknowns for each level, such as an intercept and a slope, padded with
        -1. No row links two levels of a factor.
    border
        The fixed effects and the small factors.
    core
        About how many unknowns a Cholesky factorisation of the whole would find all linked.
    """

    factors: Sequence[Array]
    border: Array
    core: int


def partition(rows: Keyed, gram: Sparse, variables: Sequence[Array]) -> Partition:
    """`gram` is that of the rows' matrix, and `variables` has the unknowns of each."""
    owner = sparse.summing(rows.unknown, rows.size + 1)[:-1]
    links = (owner @ abs(gram) @ owner.T).tocsr()
    by_size = sorted(variables, key=len)
    small = np.searchsorted(np.cumsum(list(map(len, by_size))), limits.SMALL_BORDER, side="right")
    border, sets = by_size[:small], list[Array]()
    for unknowns in reversed(by_size[small:]):
        for index, others in enumerate([*sets, unknowns[:0]]):
            joined = np.union1d(others, unknowns)
            if np.bincount(_components(links, joined)).max() <= limits.MAX_EFFECTS_PER_LEVEL:
                sets[index : index + 1] = [joined]
                break
        else:
            border.append(unknowns)
    factors = [_by_level(unknowns, _components(links, unknowns)) for unknowns in sets]
    bordering = np.concatenate([np.empty(0, dtype=int), *border])
    return Partition(factors, bordering, _core(links, sets))


def decentring(rows: Keyed, border: Array, givens: Array) -> Sparse | None:
    """The change of basis that measures each effect from its prior mean in the `border`, if any.

    Otherwise a centred factor that is held would hold the shared mean too. Priors come before the
    rows that use their variables, so an unknown's first row is its prior. Any change is valid.
    """
    effects, matrix = np.setdiff1d(np.arange(rows.size), border), rows.at(givens)
    by_column = matrix[:, effects].tocsc()
    if not (np.diff(by_column.indptr).all() and np.isfinite(matrix.data).all()):
        return None
    priors = matrix[np.minimum.reduceat(by_column.indices, by_column.indptr[:-1])]
    if not priors[:, border].nnz:
        return None
    triangle = scipy.sparse.tril(priors[:, effects], format="csr")
    means = scipy.sparse.linalg.spsolve_triangular(triangle, -priors[:, border].toarray())
    effect, parent = np.nonzero(means)
    cells = means[effect, parent], (effects[effect], border[parent])
    identity = sparse.diagonal(np.ones(rows.size + 1))
    return identity + scipy.sparse.csr_array(cells, shape=identity.shape)


def _components(links: Sparse, unknowns: Array) -> Array:
    among = links[unknowns][:, unknowns]
    return np.asarray(scipy.sparse.csgraph.connected_components(among, directed=False)[1])


def _by_level(unknowns: Array, level: Array) -> Array:
    order, counts = np.argsort(level, kind="stable"), np.bincount(level)
    _, position = runs(np.zeros_like(counts), counts)
    table = np.full((counts.max(), len(counts)), -1)
    table[position, level[order]] = unknowns[order]
    return table


def _core(links: Sparse, sets: Sequence[Array]) -> int:
    """In each connected part the largest factor is eliminated, which links the rest."""
    if len(sets) < 2:
        return 0
    part = _components(links, np.concatenate(sets))
    counts = np.zeros((len(sets), part.max() + 1), dtype=int)
    np.add.at(counts, (np.repeat(np.arange(len(sets)), list(map(len, sets))), part), 1)
    return int(np.max(counts.sum(0) - counts.max(0)))
