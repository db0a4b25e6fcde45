"""Integrates out Gaussian variables whose coefficients and precisions depend on the remainder."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.gaussian import block
from conjmc.gaussian.cholesky import require_memory, require_small_gram
from conjmc.gaussian.equations import Factored, Terms, prepare, with_one
from conjmc.gaussian.pattern import Factors, Pattern
from conjmc.gaussian.rows import Noise, Rows
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse, distinct, runs, spans


@dataclass(frozen=True)
class Keyed:
    """The rows `matrix @ (v[unknown] * g[key])`, where v is the `size` unknowns and then 1."""

    matrix: Sparse
    unknown: Array
    key: Array
    size: int

    @classmethod
    def merged(cls, matrix: Sparse, unknown: Array, key: Array, size: int) -> "Keyed":
        """Drop the columns that are not used, and join those that mean the same."""
        [used], which = distinct(matrix.indices)
        (unknown, key), merged = distinct(unknown[used], key[used])
        return cls(sparse.with_columns(matrix, merged[which], len(key)), unknown, key, size)

    def at(self, givens: Array) -> Sparse:
        """The coefficients on v, for one g."""
        weights = sparse.from_rows(givens[self.key, None], self.unknown[:, None], self.size + 1)
        return self.matrix @ weights

    def times(self, values: Array, givens: Array) -> Array:
        """The rows, for columns of v and of g."""
        return np.asarray(self.matrix @ (values[self.unknown] * givens[self.key]))

    def rebased(self, change: Sparse) -> "Keyed":
        """In terms of w, where v is `change @ w`."""
        parts = change[self.unknown]
        (unknown, key), which = distinct(parts.indices, self.key[sparse.entry_rows(parts)])
        expansion = sparse.with_columns(parts, which, len(key))
        return Keyed(sparse.product(self.matrix, expansion), unknown, key, self.size)


@dataclass(frozen=True)
class Conditionals:
    """The unknowns' Gaussian at each column of g, from the expansion that rounds least there."""

    factors: Sequence[Factored]
    chosen: Array

    @property
    def log_volume(self) -> Array:
        return self.pick([factors.log_volume for factors in self.factors])

    @property
    def log_integral(self) -> Array:
        return self.pick([factors.log_integral for factors in self.factors])

    @property
    def rounding(self) -> Array:
        return self.pick([factors.rounding for factors in self.factors])

    def pick(self, options: Sequence[Array]) -> Array:
        """For each column of g, along their last axis, the option of the chosen expansion."""
        return options[0] if len(options) == 1 else np.choose(self.chosen, options)


class VaryingBlock:
    """The density exp(-|rows|**2 / 2) of the unknowns, for any g.

    One expansion serves, unless the remainder has modes at which g is far apart.
    """

    def __init__(self, rows: Keyed, reference: Array, kept: Sequence["_Expansion"] = ()) -> None:
        self.size, self._rows = rows.size, rows
        self._expansions = [*kept, _Expansion(rows, reference)]
        self.work = sum(expansion.equations.work for expansion in self._expansions)
        self.peak = sum(expansion.equations.peak for expansion in self._expansions)

    def recentred(self, reference: Array, keep: bool) -> "VaryingBlock":
        """With an expansion about `reference`, and if `keep`, the present ones too."""
        return VaryingBlock(self._rows, reference, self._expansions if keep else ())

    def factor(self, givens: Array) -> Conditionals:
        factors = [expansion.equations.factor(givens) for expansion in self._expansions]
        if len(factors) == 1:
            return Conditionals(factors, np.zeros(givens.shape[1], dtype=int))
        rounding = np.nan_to_num([x.rounding for x in factors], nan=np.inf)
        return Conditionals(factors, rounding.argmin(0))

    def draw(self, conditionals: Conditionals, noise: Array) -> Array:
        """Draws of the unknowns from standard `noise`, which is overwritten."""
        noises = [noise, *(noise.copy() for _ in self._expansions[1:])]
        parts = zip(self._expansions, conditionals.factors, noises, strict=True)
        return conditionals.pick([expansion.draw(factors, x) for expansion, factors, x in parts])

    def magnitude(self, conditionals: Conditionals, unknowns: Array, givens: Array) -> float:
        """The size of what cancels in the rows, at one value of the unknowns and of g."""
        rows, mean = self._rows, self._expansions[int(conditionals.chosen[0])].mean
        terms = with_one(np.abs(unknowns) + np.abs(mean))[rows.unknown] * np.abs(givens[rows.key])
        return float(np.linalg.norm(abs(rows.matrix) @ terms))

    def moments(
        self, conditionals: Conditionals, givens: Array, rows: Keyed, row_givens: Array, width: int
    ) -> tuple[Array, Array]:
        """Means (S, n, width) and covariances (S, n, width, width) of runs of `width` rows."""
        found = [x.moments(givens, rows, row_givens, width) for x in self._expansions]
        means, covariances = ([x.T for x in options] for options in zip(*found, strict=True))
        return conditionals.pick(means).T, conditionals.pick(covariances).T


class _Expansion:
    """The normal equations, as a function of g.

    The rows are reduced once, to the coefficient of each product of two given values in each entry
    of the normal equations. The unknowns are measured from their mean at `reference`, in a basis
    that is well conditioned there, so little cancels for any g nearby.
    """

    def __init__(self, rows: Keyed, reference: Array) -> None:
        self.size = rows.size
        fixed = rows.at(reference)
        target = -fixed[:, [self.size]].toarray()
        at_reference = Rows(fixed[:, : self.size], target, Noise.unit(len(target)))
        solved = block.solve([at_reference], np.arange(self.size))
        self._change = scipy.sparse.block_array(
            [[solved.basis, solved.mean], [None, [[1.0]]]], format="csr"
        )
        self._basis, self.mean = solved.basis, solved.mean
        self._rebased = rows.rebased(self._change)
        self.equations = _equations(self._rebased)

    def draw(self, factors: Factored, noise: Array) -> Array:
        """Draws of the unknowns from standard `noise`, which is overwritten."""
        unknowns = factors.solve(noise)
        if self._basis.nnz > self.size:
            unknowns = self._basis @ unknowns
        unknowns += self.mean
        return unknowns

    def moments(
        self, givens: Array, rows: Keyed, row_givens: Array, width: int
    ) -> tuple[Array, Array]:
        rows = rows.rebased(self._change)
        random = rows.matrix @ sparse.diagonal(1.0 * (rows.unknown < self.size))
        row, bounds = sparse.entry_rows(random), random.indptr[::width]
        require_memory(np.sum(np.diff(bounds) ** 2.0), limits.MAX_PRODUCTS)
        left, right = runs(bounds[row // width], np.diff(bounds)[row // width])
        unknown, key = rows.unknown[random.indices], rows.key[random.indices]
        links = scipy.sparse.csr_array(
            (np.ones(len(left)), (unknown[left], unknown[right])), shape=(self.size,) * 2
        )
        equations = _equations(self._rebased, links)
        entry = equations.entries(unknown[left], unknown[right])
        (entry, first, second), which = distinct(entry, key[left], key[right])
        products = random.data[left] * random.data[right]
        cells = products, (row[left] * width + row[right] % width, which)
        combine = scipy.sparse.csr_array(cells, shape=(random.shape[0] * width, len(entry)))

        means, covariances = [], []
        step = max(limits.CHUNK_DENSE // max(equations.peak, len(entry), self.size), 1)
        for span in spans(givens.shape[1], step):
            factors, g = equations.factor(givens[:, span]), row_givens[:, span]
            mean = factors.solve(np.zeros((self.size, g.shape[1])))
            means.append(rows.times(with_one(mean), g).T)
            covariances.append((combine @ (factors.covariance()[entry] * g[first] * g[second])).T)
        shape = (givens.shape[1], random.shape[0] // width, width)
        covariance = np.concatenate(covariances).reshape(*shape, width)
        return np.concatenate(means).reshape(shape), covariance


class _ByProducts:
    """Normal equations from the rows' Gram matrix; features are products of two given values."""

    def __init__(self, rows: Keyed, links: Sparse | None) -> None:
        gram = sparse.gram(rows.matrix).tocoo()
        keys = rows.key[gram.row], rows.key[gram.col]
        (self._first, self._second), feature = distinct(np.minimum(*keys), np.maximum(*keys))
        unknowns = rows.unknown[gram.row], rows.unknown[gram.col]
        terms = Terms(*unknowns, feature, gram.data, rows.size, len(self._first))
        self._equations = prepare(terms, links)
        self.entries = self._equations.entries
        self.work, self.peak = self._equations.work, self._equations.peak

    def factor(self, givens: Array) -> Factored:
        return self._equations.factor(givens[self._first] * givens[self._second])


class _ByRows:
    """Normal equations from the rows: in a Gaussian process, far fewer than the products."""

    def __init__(self, rows: Keyed) -> None:
        count, self._width = rows.matrix.shape[0], rows.size + 1
        self.pattern = Pattern(scipy.sparse.csr_array(np.ones((rows.size, rows.size))))
        place = self.pattern.place[rows.unknown[rows.matrix.indices]]
        cells = sparse.entry_rows(rows.matrix) * self._width + place, rows.key[rows.matrix.indices]
        self._assemble = scipy.sparse.csr_array(
            (rows.matrix.data, cells), shape=(count * self._width, rows.key.max() + 1)
        )
        self.entries = self.pattern.entries
        self.work = self.pattern.work + self.cost(rows)
        self.peak = max(self.pattern.peak, count * self._width)

    @staticmethod
    def cost(rows: Keyed) -> int:
        return int(rows.matrix.nnz + rows.matrix.shape[0] * (rows.size + 1) * (1 + rows.size / 20))

    def factor(self, givens: Array) -> Factors:
        rows = self._assemble @ givens[: self._assemble.shape[1]]
        rows = np.ascontiguousarray(rows.T).reshape(givens.shape[1], -1, self._width)
        values = (rows.mT @ rows).reshape(len(rows), -1).T
        return Factors(self.pattern, values, values[self.pattern.diagonal])


def _equations(rows: Keyed, links: Sparse | None = None) -> _ByRows | _ByProducts:
    """The cheaper normal equations. Their covariance has `entries` for the `links` too."""
    products = min(np.sum(np.diff(rows.matrix.indptr) ** 2.0), rows.matrix.shape[1] ** 2) / 2
    if _ByRows.cost(rows) < min(products, limits.MAX_PRODUCTS):
        return _ByRows(rows)
    require_small_gram(rows.matrix, 2 * limits.MAX_PRODUCTS)
    return _ByProducts(rows, links)
