"""The sufficient statistics of complete rows under a Gaussian model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.numerics.arrays import Array
from conjmc.numerics.qr import blockwise_r_factor, r_factor


@dataclass(frozen=True)
class RowStats:
    """A count, a mean, and the scatter about it, ``root.T @ root``, in under `count` rows."""

    count: int
    mean: Array
    root: Array

    @classmethod
    def of(cls, tables: Sequence[Array]) -> "RowStats":
        """Summarise tables that stand side by side."""
        count, width = len(tables[0]), sum(table.shape[1] for table in tables)
        if not count:
            return cls(0, np.zeros(width), np.zeros((0, width)))

        # Offsets from an observed row keep the digits of distant data, and a constant exact.
        origin = np.concatenate([table[0] for table in tables])

        def block(rows: slice) -> Array:
            cells = np.ones((rows.stop - rows.start, 1 + width), order="F")
            np.concatenate([table[rows] for table in tables], axis=1, out=cells[:, 1:])
            cells[:, 1:] -= origin
            return cells

        # The column of ones takes the mean out of the others.
        factor = blockwise_r_factor(block, count, 1 + width)
        return cls(count, origin + factor[0, 1:] / factor[0, 0], factor[1:, 1:])

    @classmethod
    def merge(cls, parts: Sequence["RowStats"]) -> "RowStats":
        """Return the statistics of all the parts' rows."""
        first, *others = [part for part in parts if part.count] or parts[:1]
        if not others:
            return first
        count, mean, rows = first.count, first.mean, [first.root]
        for part in others:
            gap, share = part.mean - mean, part.count / (count + part.count)
            rows += [part.root, np.sqrt(count * share) * gap[None]]
            count, mean = count + part.count, mean + share * gap
        return cls(count, mean, r_factor(np.concatenate(rows)))

    @property
    def sd(self) -> Array:
        """Each column's standard deviation."""
        return np.asarray(np.linalg.norm(self.root, axis=0) / np.sqrt(self.count))
