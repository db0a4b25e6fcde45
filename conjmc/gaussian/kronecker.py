"""Standard normals z, given a noisy view of their product with a Kronecker product of matrices."""

from collections.abc import Sequence

import numpy as np

from conjmc.numerics.arrays import Array


def draw(
    factors: Sequence[Array], residual: Array, sigma: Array, noise: Array
) -> tuple[Array, Array]:
    """Draws of z from standard `noise`, and their log densities. All have a first axis of draws.

    The `residual` is Normal about `kron(*factors) @ z`, with sd `sigma`. In the bases of the square
    factors' singular vectors, each element of it tells of one element of z alone.
    """
    lefts, values, rights = zip(*map(np.linalg.svd, factors), strict=True)
    gain = 1 / sigma[:, None]
    for value in values:
        gain = (gain[:, :, None] * value[:, None]).reshape(len(gain), -1)
    root = np.hypot(1, gain)  # of the precision
    seen = _times([x.mT for x in lefts], residual) / sigma[:, None]
    z = _times([x.mT for x in rights], (gain / root * seen + noise) / root)
    return z, np.sum(np.log(root) - (noise**2 + np.log(2 * np.pi)) / 2, axis=1)


def _times(factors: Sequence[Array], vectors: Array) -> Array:
    """`kron(*factors) @ vector`, for each draw. Each factor takes the first axis to the end."""
    for factor in factors:
        vectors = (factor @ vectors.reshape(*factor.shape[:2], -1)).mT.reshape(vectors.shape)
    return vectors
