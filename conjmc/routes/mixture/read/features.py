"""Keeps each label's messages apart, so that they can be summed anew in each sweep.

The log density of a label's rows, under one of its values, is a sum of statistics of the data times
*features* of the parameters. Components share most statistics, such as y and y squared, so each is
stored once.
"""

import enum
import math
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.eliminate.given_terms import GivenTerms
from conjmc.eliminate.slots import Slots
from conjmc.forms.affine import Affine, take_rows
from conjmc.forms.base import Unsupported
from conjmc.forms.tape import Columns
from conjmc.gaussian.rows import Noise
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Shape, Sparse, compact, distinct, flatten, runs
from conjmc.routes.mixture.read.owners import NO_ONE


class Feature(enum.IntEnum):
    """A function of u in a slot, of the given value g of a key, and of two columns a and b.

    Column 0 is the number 1, and the others are those of forms plus 1.
    """

    DECAY = 0  # -u g a b
    LOG = 1  # log u, or the log determinant of the matrix that starts at the slot
    LOG_COMPLEMENT = 2
    LOG_GIVEN = 3
    LOG_GIVEN_COMPLEMENT = 4
    IMPOSSIBLE = 5  # stands for -inf


@dataclass(frozen=True)
class FeatureTable:
    """A label's log density under value k is `statistics[label] @ weights[k] @ features`.

    Attributes
    ----------
    features
        A column of (kind, slot, key, a, b) for each.
    weights
        Those of all the values, stacked.
    fixed
        The weights of the terms that no label changes, such as the Normal priors.
    """

    features: Array
    statistics: Sparse
    weights: Sparse
    fixed: Array


class Recorder(Slots):
    """Slots that record what is added to them for each of the current `owners`, under `value`."""

    def __init__(self, columns: Columns) -> None:
        super().__init__(columns)
        self.given = _GivenRecorder(self)
        self.owners_now, self.value = np.array(NO_ONE), 0
        self._features, self._fixed = list[Array](), list[Array]()
        self._links, self._entries = list[tuple[int, int, int, float]](), list[tuple[Array, ...]]()
        self._known: dict[tuple[str, str], tuple[int, float]] = {}
        self._count = self._stored = 0
        self._probes = np.empty((3, 0))

    def expect(self, labels: int) -> None:
        self._probes = np.random.default_rng(0).uniform(1, 2, (3, labels))

    def add(
        self,
        slot: Array,
        shape: Shape,
        log: Array | float = 0.0,
        log_complement: Array | float = 0.0,
        decay: Array | float = 0.0,
        key: Array | int = 0,
    ) -> None:
        live = np.asarray(slot) != 0
        self.record(Feature.LOG, log * live, shape, slot)
        self.record(Feature.LOG_COMPLEMENT, log_complement * live, shape, slot)
        self.record(Feature.DECAY, decay, shape, slot, key)

    def add_constant(self, values: Array | float, shape: Shape = ()) -> None:
        values = compact(values)
        impossible = np.isneginf(values)
        self.record(Feature.DECAY, -np.where(impossible, 0, values), shape)
        self.record(Feature.IMPOSSIBLE, 1.0 * impossible, shape)

    def add_squares(self, mean: Affine, target: Array, noise: Noise, shape: Shape) -> None:
        """Add minus half the whitened squares of `mean - target`, which has this shape."""
        count, width = noise.slot.shape
        rows = take_rows(mean.matrix, flatten(mean.pick, shape))
        rows = scipy.sparse.hstack([sparse.from_rows(-target.reshape(-1, 1), 0, 1), rows], "csr")
        if not np.isfinite(rows.data).all():
            raise ValueError("invalid `mu`: it is not finite")
        rows = noise.whitening_matrix() @ rows
        owners, key = self._owners((count,)), flatten(noise.key, (count,))
        # The rows of one vector are taken apart where they are long, or their products are needed.
        step = self.owners_now.size and (width if width > 1 else count // self.owners_now.size)
        step = step if noise.wishart or 1 < step <= limits.MAX_COMPONENTS else 1
        parts = [(rows[i::step] if step > 1 else rows) for i in range(step)]
        owners, key, slot = np.repeat(owners, width), np.repeat(key, width), noise.slot.ravel()
        for a, b in zip(*np.triu_indices(step), strict=True):
            if a == b or noise.wishart:
                left, right = parts[a], parts[b]
                row = sparse.entry_rows(left)
                start = np.arange(left.nnz) if a == b else right.indptr[row]
                i, j = runs(start, right.indptr[row + 1] - start)
                at = row[i] * step + a
                weights = left.data[i] * right.data[j] * np.where((a == b) & (i == j), 0.5, 1)
                entry = slot[at - a] + a * width + b if noise.wishart else slot[at]
                fields = entry, key[at], left.indices[i], right.indices[j]
                self._record(Feature.DECAY, weights, owners[at], *fields)

    def record(
        self,
        kind: Feature,
        weights: Array | float,
        shape: Shape,
        slot: Array | int = 0,
        key: Array | int = 0,
    ) -> None:
        """Add the feature of each element of `shape`, times its weight."""
        if math.prod(shape) and compact(weights).any():
            arrays = (flatten(x, shape) for x in (weights, self._owners(shape), slot, key, 0, 0))
            self._record(kind, *arrays)

    def table(self, components: int) -> FeatureTable:
        row, column, data = (np.concatenate([[], *x]) for x in zip(*self._entries, strict=True))
        count = len(self._known)
        cells = row.astype(np.int32), column.astype(np.int32)
        statistics = scipy.sparse.csr_array((data, cells), shape=(self._probes.shape[1], count))
        value, statistic, feature, scale = map(np.array, zip(*self._links, strict=True))
        features, which = np.unique(np.hstack(self._features), axis=1, return_inverse=True)
        shape = components * count, features.shape[1]
        links = scale, (value * count + statistic, which[feature])
        fixed = np.bincount(which, np.concatenate(self._fixed))
        return FeatureTable(features, statistics, scipy.sparse.csr_array(links, shape=shape), fixed)

    def _owners(self, shape: Shape) -> Array:
        """Any further axes of `shape` are those of a vector."""
        owners = self.owners_now
        if owners.size == 1:
            return np.broadcast_to(owners.reshape(()), shape)
        if math.prod(shape) % owners.size or not math.prod(shape):
            raise Unsupported("parameters of another shape than its data")
        return np.repeat(owners.ravel(), math.prod(shape) // owners.size).reshape(shape)

    def _record(self, kind: Feature, weights: Array, owners: Array, *fields: Array) -> None:
        if not np.isfinite(weights).all():
            raise ValueError("its data is impossible under the model, or overflows")
        if not len(weights):
            return
        found, which = distinct(*fields)
        which, count = flatten(which, weights.shape), len(found[0])
        first, self._count = self._count, self._count + count
        self._features.append(np.stack([np.full(count, kind), *found]))
        is_fixed = owners == NO_ONE
        self._fixed.append(np.bincount(which, weights * is_fixed, count) * (not self.value))
        if is_fixed.all():
            return
        weights = weights * ~is_fixed
        # Statistics that are multiples of each other have the same ratios of random projections.
        size, *others = (np.bincount(which, weights * x[owners], count) for x in self._probes)
        number = np.full(count, -1)
        for index in np.flatnonzero(size).tolist():
            mark = (
                f"{others[0][index] / size[index]:.11e}",
                f"{others[1][index] / size[index]:.11e}",
            )
            if mark not in self._known:
                number[index] = len(self._known)
                self._known[mark] = number[index], size[index]
            statistic, unit = self._known[mark]
            self._links.append((self.value, statistic, first + index, size[index] / unit))
        if (is_new := (number[which] >= 0) & (weights != 0)).any():
            self._entries.append((owners[is_new], number[which[is_new]], weights[is_new]))
            self._stored += len(self._entries[-1][0])
            if self._stored > limits.MAX_MIXTURE_STATISTICS:
                raise Unsupported(f"over {limits.MAX_MIXTURE_STATISTICS:,} statistics of its rows")


class _GivenRecorder(GivenTerms):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def add_log(self, key: Array, weights: Array | float, shape: Shape) -> None:
        self._recorder.record(Feature.LOG_GIVEN, weights * (key != 0), shape, key=key)
