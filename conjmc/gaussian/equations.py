"""Normal equations whose entries are linear in a few features of the given values."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.gaussian.cholesky import TooLarge, require_small_gram
from conjmc.gaussian.pattern import Factors, Pattern
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse, distinct

_LEAST_ALIKE = 50

type Factored = Factors | SchurFactors


@dataclass(frozen=True)
class SchurFactors:
    """What `Factors` gives, where some unknowns were eliminated first."""

    log_volume: Array
    log_integral: Array
    rounding: Array
    solve: Callable[[Array], Array]
    covariance: Callable[[], Array]


@dataclass(frozen=True)
class Terms:
    """The matrix with `value * features[feature]` added at (`first`, `second`), in both triangles.

    Unknown number `size` is the number 1.
    """

    first: Array
    second: Array
    feature: Array
    value: Array
    size: int
    features: int

    def where(self, keep: Array) -> "Terms":
        places = self.first[keep], self.second[keep], self.feature[keep]
        return Terms(*places, self.value[keep], self.size, self.features)


class Equations:
    """Assembles and factors the matrix, with entries for the further `links` between unknowns."""

    def __init__(self, terms: Terms, links: Sparse | None = None) -> None:
        width, cells = terms.size + 1, (np.ones(len(terms.value)), (terms.first, terms.second))
        linked = scipy.sparse.csr_array(cells, shape=(width, width))[:-1, :-1]
        self.pattern = pattern = Pattern(linked if links is None else linked + links)
        upper = terms.where(pattern.place[terms.first] <= pattern.place[terms.second])
        entries = pattern.entries(upper.first, upper.second)
        places = entries.astype(np.int32), upper.feature.astype(np.int32)
        self._assemble = scipy.sparse.csr_array(
            (upper.value, places), shape=(pattern.stored, terms.features)
        )
        self._magnitudes = abs(self._assemble[pattern.diagonal])
        self.work = pattern.work + self._assemble.nnz + terms.features
        self.peak = max(pattern.peak, terms.features)
        self.entries = pattern.entries

    def factor(self, features: Array) -> Factors:
        return Factors(self.pattern, self._assemble @ features, self._magnitudes @ np.abs(features))


class SchurComplement:
    """Eliminates a large set of unlinked unknowns symbolically, before any numbers are known.

    Groups of equal size have equal pivots, so the pivots fall into a few classes. What the set
    leaves behind is linear in the features `first * second / pivot`, one for each class and pair
    of features. Its cost then no longer grows with the number of groups. Further `links` must be
    between the other unknowns.
    """

    def __init__(
        self, terms: Terms, chosen: Array, classes: Array, pivots: Array, links: Sparse | None
    ) -> None:
        eliminated = np.zeros(terms.size + 1, dtype=bool)
        eliminated[chosen] = True
        self._chosen, self._kept = _as_slice(chosen), np.flatnonzero(~eliminated)
        self._classes, self._pivots, self._counts = classes, pivots, np.bincount(classes)
        number = np.where(eliminated, np.cumsum(eliminated), np.cumsum(~eliminated)) - 1

        across = terms.where(eliminated[terms.first] & ~eliminated[terms.second])
        row = number[across.first]
        indices, column = distinct(classes[row], number[across.second], across.feature)
        self._class, self._unknown, self._feature = indices
        shape = len(chosen), len(self._class)
        self._coupling = scipy.sparse.csr_array((across.value, (row, column)), shape=shape)
        require_small_gram(self._coupling, limits.MAX_PAIRS)
        gram = sparse.gram(self._coupling).tocoo()
        pair = self._feature[gram.row], self._feature[gram.col]
        ordered = np.minimum(*pair), np.maximum(*pair)
        self._products, which = distinct(self._class[gram.row], *ordered)

        rest = terms.where(~eliminated[terms.first] & ~eliminated[terms.second])
        self._rest = Equations(
            Terms(
                np.concatenate([number[rest.first], self._unknown[gram.row]]),
                np.concatenate([number[rest.second], self._unknown[gram.col]]),
                np.concatenate([rest.feature, terms.features + which]),
                np.concatenate([rest.value, -gram.data]),
                len(self._kept) - 1,
                terms.features + len(self._products[0]),
            ),
            None if links is None else links[self._kept[:-1]][:, self._kept[:-1]],
        )
        self.work, self.peak = self._rest.work, self._rest.peak

    def entries(self, first: Array, second: Array) -> Array:
        return self._rest.entries(*(np.searchsorted(self._kept, x) for x in (first, second)))

    def factor(self, features: Array) -> Factored:
        pivots, (pivot_class, first, second) = self._pivots @ features, self._products
        derived = features[first] * features[second] / pivots[pivot_class]
        rest = self._rest.factor(np.concatenate([features, derived]))
        log_volume = self._counts @ np.log(2 * np.pi / pivots) / 2
        totals = rest.log_volume + log_volume, rest.log_integral + log_volume, rest.rounding
        solve = functools.partial(self._solve, features, pivots, rest)
        return SchurFactors(*totals, solve, rest.covariance)

    def _solve(self, features: Array, pivots: Array, rest: Factors, noise: Array) -> Array:
        """Turn standard `noise` into draws of all the unknowns, in place."""
        others = with_one(rest.solve(noise[self._kept[:-1]]))
        draws = noise[self._chosen]
        draws *= (pivots**-0.5).take(self._classes, axis=0)
        coefficients = others[self._unknown] * features[self._feature] / pivots[self._class]
        draws -= self._coupling @ coefficients
        if not isinstance(self._chosen, slice):
            noise[self._chosen] = draws
        noise[self._kept[:-1]] = others[:-1]
        return noise


def prepare(terms: Terms, links: Sparse | None = None) -> Equations | SchurComplement:
    """The equations, with the largest set of like unknowns without `links` eliminated, if any."""
    diagonal = terms.where((terms.first == terms.second) & (terms.first < terms.size))
    cells = diagonal.value, (diagonal.first, diagonal.feature)
    pivots = scipy.sparse.csr_array(cells, shape=(terms.size, terms.features))
    # The effects of one variable have the same features in their pivots.
    marks = np.random.default_rng(0).integers(2**40, size=terms.features).astype(float)
    signatures = pivots.astype(bool) @ marks
    _, kind, counts = np.unique(signatures, return_inverse=True, return_counts=True)
    for candidate in np.argsort(-counts)[:4]:
        member = np.append(kind == candidate, False)
        chosen = np.flatnonzero(member)
        links_out = member[terms.first] & (terms.first != terms.second)
        if len(chosen) < _LEAST_ALIKE or member[terms.second[links_out]].any():
            continue
        if links is not None and member[links.indices].any():
            continue
        used = np.unique(pivots[chosen].indices)
        rows, classes = np.unique(pivots[chosen][:, used].toarray(), axis=0, return_inverse=True)
        if 3 * len(rows) < len(chosen):
            alike = sparse.from_rows(rows, used, terms.features)
            with contextlib.suppress(TooLarge):
                return SchurComplement(terms, chosen, classes, alike, links)
    return Equations(terms, links)


def with_one(unknowns: Array) -> Array:
    """v = (x, 1), for columns of x."""
    return np.concatenate([unknowns, np.ones((1, unknowns.shape[1]))])


def _as_slice(indices: Array) -> Array | slice:
    is_run = indices[-1] - indices[0] + 1 == len(indices)
    return slice(indices[0], indices[-1] + 1) if is_run else indices
