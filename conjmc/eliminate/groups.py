"""Sets of variables that are jointly Gaussian, given their precisions and the remainder."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from conjmc.forms.affine import Affine
from conjmc.forms.tape import ONE, Columns
from conjmc.gaussian.block import Block
from conjmc.gaussian.varying import Keyed, VaryingBlock
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse


@dataclass(frozen=True)
class Group:
    """Jointly Gaussian variables. Each one's form is a linear map of the unknowns `columns`."""

    forms: Mapping[str, Affine]
    columns: Array
    log_jacobian: float

    def local(self, matrix: Sparse) -> Sparse:
        """The coefficients on this group's unknowns."""
        return sparse.widen(matrix, self.columns.max(initial=0) + 1)[:, self.columns]

    def variables(self, unknowns: Array) -> dict[str, Array]:
        """The variables' draws, from a column of the unknowns for each."""
        count = unknowns.shape[-1]
        unknowns = unknowns.reshape(-1, count)
        values = (unknowns[x] if isinstance(x, slice) else x @ unknowns for x in self._maps)
        pairs = zip(self.forms.items(), values, strict=True)
        return {name: x.T.reshape(count, *form.shape) for (name, form), x in pairs}

    @functools.cached_property
    def _maps(self) -> list[slice | Sparse]:
        """Most variables are a run of the unknowns as they stand, which needs no copy."""
        maps = []
        for form in self.forms.values():
            matrix = self.local(form.matrix)
            start = matrix.indices[0] if matrix.nnz else 0
            is_run = np.array_equal(matrix.indices, start + np.arange(form.size))
            is_plain = is_run and np.all(matrix.data == 1)
            maps.append(slice(start, start + form.size) if is_plain else matrix)
        return maps


@dataclass(frozen=True)
class FixedGroup(Group):
    block: Block


@dataclass(frozen=True)
class VaryingGroup(Group):
    block: VaryingBlock


def keyed_rows(matrix: Sparse, columns: Columns, unknowns: Array) -> Keyed:
    """Rows in the `unknowns` and the number 1; terms in any other unknown are dropped."""
    local = np.full(len(columns) + 1, -1)
    local[unknowns], local[ONE] = np.arange(len(unknowns)), len(unknowns)
    unknown = local[columns.unknown]
    if np.any(unknown[matrix.indices] < 0):
        matrix = matrix @ sparse.diagonal(1.0 * (unknown[: matrix.shape[1]] >= 0))
    return Keyed.merged(matrix, unknown, columns.key, len(unknowns))
