"""Normal equations whose entries are linear in a few features of the given values."""

import contextlib
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import scipy

from conjmc import limits
from conjmc.gaussian.cholesky import TooLarge, require_small_gram
from conjmc.gaussian.pattern import Factors, Pattern
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse, distinct

_LEAST_ALIKE = 50


class Factored(Protocol):
    """A batch of quadratics in v = (x, 1), as `Factors` describes them."""

    log_volume: Array
    log_integral: Array
    rounding: Array

    def solve(self, noise: Array) -> Array: ...

    def covariance(self) -> Array: ...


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
    """Assembles and factors the matrix, with room for the further `links` between unknowns."""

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
        peeled = np.zeros(terms.size + 1, dtype=bool)
        peeled[chosen] = True
        self._chosen, self._kept = _as_slice(chosen), np.flatnonzero(~peeled)
        self._classes, self._pivots, self._counts = classes, pivots, np.bincount(classes)
        number = np.where(peeled, np.cumsum(peeled), np.cumsum(~peeled)) - 1

        across = terms.where(peeled[terms.first] & ~peeled[terms.second])
        row = number[across.first]
        (own_class, self._unknown, self._feature), column = distinct(
            classes[row], number[across.second], across.feature
        )
        self._class = own_class
        self._coupling = scipy.sparse.csr_array(
            (across.value, (row, column)), shape=(len(chosen), len(own_class))
        )
        require_small_gram(self._coupling, limits.MAX_PAIRS)
        gram = sparse.gram(self._coupling).tocoo()
        pair = self._feature[gram.row], self._feature[gram.col]
        self._products, which = distinct(own_class[gram.row], np.minimum(*pair), np.maximum(*pair))

        rest = terms.where(~peeled[terms.first] & ~peeled[terms.second])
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
        pivots, (own_class, first, second) = self._pivots @ features, self._products
        derived = features[first] * features[second] / pivots[own_class]
        rest = self._rest.factor(np.concatenate([features, derived]))
        log_volume = self._counts @ np.log(2 * np.pi / pivots) / 2
        totals = rest.log_volume + log_volume, rest.log_integral + log_volume, rest.rounding
        return _PeeledFactors(self, features, pivots, rest, *totals)

    def back_substitute(self, features: Array, pivots: Array, rest: Factors, noise: Array) -> Array:
        """Overwrites `noise`."""
        others = with_one(rest.solve(noise[self._kept[:-1]]))
        own = noise[self._chosen]
        own *= (pivots**-0.5).take(self._classes, axis=0)
        coefficients = others[self._unknown] * features[self._feature] / pivots[self._class]
        own -= self._coupling @ coefficients
        if not isinstance(self._chosen, slice):
            noise[self._chosen] = own
        noise[self._kept[:-1]] = others[:-1]
        return noise


@dataclass
class _PeeledFactors:
    peeled: SchurComplement
    features: Array
    pivots: Array
    rest: Factors
    log_volume: Array
    log_integral: Array
    rounding: Array

    def solve(self, noise: Array) -> Array:
        return self.peeled.back_substitute(self.features, self.pivots, self.rest, noise)

    def covariance(self) -> Array:
        return self.rest.covariance()


def prepare(terms: Terms, links: Sparse | None = None) -> Equations | SchurComplement:
    """Peel off the largest set of unknowns that are alike and have no `links`, if there is one."""
    diagonal = terms.where((terms.first == terms.second) & (terms.first < terms.size))
    cells = diagonal.value, (diagonal.first, diagonal.feature)
    pivots = scipy.sparse.csr_array(cells, shape=(terms.size, terms.features))
    # The effects of one variable have the same features in their pivots.
    marks = np.random.default_rng(0).integers(2**40, size=terms.features).astype(float)
    signatures = pivots.astype(bool) @ marks
    _, kind, counts = np.unique(signatures, return_inverse=True, return_counts=True)
    for candidate in np.argsort(-counts)[:4]:
        member = np.append(kind == candidate, False)
        chosen, own = np.flatnonzero(member), member[terms.first] & (terms.first != terms.second)
        if len(chosen) < _LEAST_ALIKE or member[terms.second[own]].any():
            continue
        if links is not None and member[links.indices].any():
            continue
        used = np.unique(pivots[chosen].indices)
        rows, classes = np.unique(pivots[chosen][:, used].toarray(), axis=0, return_inverse=True)
        if 3 * len(rows) < len(chosen):
            alike = sparse.from_rows(rows, np.broadcast_to(used, rows.shape), terms.features)
            with contextlib.suppress(TooLarge):
                return SchurComplement(terms, chosen, classes, alike, links)
    return Equations(terms, links)


def with_one(unknowns: Array) -> Array:
    """v from x."""
    return np.concatenate([unknowns, np.ones((1, unknowns.shape[1]))])


def _as_slice(indices: Array) -> Array | slice:
    is_run = indices[-1] - indices[0] + 1 == len(indices)
    return slice(indices[0], indices[-1] + 1) if is_run else indices
