"""The R of a QR factorisation, which stands for tall rows in any least-squares problem."""

from collections.abc import Callable

import numpy as np
import scipy

from conjmc import limits
from conjmc.numerics.arrays import Array, spans
from conjmc.numerics.parallel import in_chunks

_BLOCK = 1024


def r_factor(rows: Array, overwrite: bool = False) -> Array:
    """The R of `rows`. `overwrite` saves fresh memory, which is slow on a Dask worker."""
    if not rows.size:
        return rows[: rows.shape[1]]
    width = rows.shape[1]
    packed = scipy.linalg.lapack.dgeqrf(rows, lwork=64 * width, overwrite_a=overwrite)[0]
    return np.asarray(np.triu(packed[:width]))


def blockwise_r_factor(block: Callable[[slice], Array], count: int, width: int) -> Array:
    """The R of `count` rows that are never held together. `block` makes a new array of some."""
    blocks = list(spans(count, max(limits.CHUNK_MATRIX // width, 8 * width)))
    factors = in_chunks(lambda rows: r_factor(block(rows), overwrite=True), blocks)
    return r_factor(np.concatenate(factors)) if len(factors) > 1 else factors[0]


def r_factors_of_runs(counts: Array, rows: Array, overwrite: bool) -> tuple[Array, Array]:
    """Replace each long run of rows by its R factor. `counts`, the runs' lengths, come back too."""
    width = rows.shape[1]
    if len(counts) == 1 and len(rows) > width:
        return np.array([width]), r_factor(rows, overwrite)
    while (long := counts > width).any():
        block = int(np.clip(counts[long].mean(), 2 * width, max(_BLOCK, 2 * width)))
        blocks = -(-counts // block) * long
        folded, left = np.repeat(long, counts), np.where(long, blocks * width, counts)
        shift = (np.cumsum(blocks) - blocks) * block - (np.cumsum(counts) - counts)
        padded = np.zeros((blocks.sum() * block, width))
        padded[(np.arange(len(rows)) + np.repeat(shift, counts))[folded]] = rows[folded]
        result, made = np.empty((left.sum(), width)), np.repeat(long, left)
        result[made] = np.linalg.qr(padded.reshape(-1, block, width), mode="r").reshape(-1, width)
        result[~made] = rows[~folded]
        counts, rows = left, result
    return counts, rows
