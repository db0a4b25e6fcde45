"""Turn every draw of the loadings to face the same way.

The functions that return nothing work in place, on standardised loadings of shape
(draw, column, component). They only rotate, and keep the zero blocks, so each draw implies the
same distribution of the data as before.
"""

import itertools

import numpy as np

from conjmc import limits
from conjmc.numerics.arrays import Array, spans
from conjmc.numerics.dense import nearest_rotation

_PROCRUSTES_ROUNDS = 3
_VARIMAX_ROUNDS = 500
_JACOBI_SWEEPS = 50
# Zero is first, and so wins a tie. A step is far below the error of any axis.
_ANGLES = np.arange(1024) * (np.pi / 2 / 1024)


def rotate(loadings: Array, rotation: Array) -> None:
    """Apply one rotation to all draws, or one to each."""
    rotations = np.broadcast_to(rotation, (len(loadings), *rotation.shape[-2:]))
    for draws in spans(len(loadings), max(limits.CHUNK_MATRIX // loadings[0].size, 1)):
        loadings[draws] = loadings[draws] @ rotations[draws]


def isolate_targets(shared: Array, targets: Array) -> None:
    """Gather all the loadings of the `targets` columns in as many leading components."""
    rotate(shared, np.linalg.svd(shared[:, targets])[2].mT)
    shared[:, targets, len(targets) :] = 0  # from rounding error


def align(loadings: Array) -> None:
    """Match the draws to their mean (Procrustes), then turn them to their principal axes."""
    reference = loadings[-1].copy()
    for _ in range(_PROCRUSTES_ROUNDS):
        rotate(loadings, nearest_rotation(loadings.mT @ reference))
        reference = loadings.mean(axis=0)
    rotate(loadings, np.linalg.eigh(_mean_gram(loadings))[1][:, ::-1])


def common_axes(loadings: Array, views: Array) -> None:
    """Turn aligned draws to the principal axes that the columns' `views` have in common.

    They minimise the logarithms of each view's variances, summed over its columns (Flury, JASA 79,
    1984). So a component that some views lack stays apart from the others, as under a relevance
    prior. Pairs of axes are turned in turn, and all are then put in order of variance.
    """
    labels, sizes = np.unique(views, return_counts=True)
    if len(labels) < 2:
        return
    grams = np.array([_mean_gram(loadings[:, views == label]) for label in labels])
    grams += 1e-9 * np.trace(grams.sum(axis=0)) * (rotation := np.eye(loadings.shape[2]))
    turns = np.array([[np.cos(_ANGLES), -np.sin(_ANGLES)], [np.sin(_ANGLES), np.cos(_ANGLES)]])
    for _ in range(_JACOBI_SWEEPS):
        before = rotation.copy()
        for pair in map(list, itertools.combinations(range(len(rotation)), 2)):
            plane = rotation[:, pair]
            variances = np.einsum("ika,vij,jka->vka", turns, plane.T @ grams @ plane, turns)
            rotation[:, pair] = plane @ turns[..., np.argmin(sizes @ np.log(variances).sum(axis=1))]
        if np.array_equal(rotation, before):
            break
    rotate(loadings, rotation[:, np.argsort(-np.diag(rotation.T @ grams.sum(axis=0) @ rotation))])


def varimax(loadings: Array) -> None:
    """Turn aligned draws so that their mean has a few large entries, and order them by variance."""
    mean = loadings.mean(axis=0)
    mean = mean[mean.any(axis=1)]  # zero blocks are not loadings that happen to be small
    rotation = np.eye(mean.shape[1])
    for _ in range(_VARIMAX_ROUNDS):
        turned, previous = mean @ rotation, rotation
        gradient = mean.T @ (turned**3 - turned * np.mean(turned**2, axis=0))
        # The second term damps the step, which alone can swing between two rotations for ever.
        rotation = nearest_rotation(gradient + np.linalg.norm(gradient, 2) * rotation)
        if np.abs(rotation - previous).max() < 1e-9:
            break
    variances = np.diag(rotation.T @ _mean_gram(loadings) @ rotation)
    rotate(loadings, rotation[:, np.argsort(-variances)])


def fix_signs(loadings: Array) -> None:
    """Make each component's large loadings positive, on balance."""
    # Standardised columns often tie, as in (1, -1), so earlier columns count for more.
    balance = np.linspace(2, 1, loadings.shape[1]) @ loadings.mean(axis=0) ** 3
    loadings *= np.where(balance < 0, -1, 1)


def _mean_gram(loadings: Array) -> Array:
    return np.asarray(np.mean(loadings.mT @ loadings, axis=0))
