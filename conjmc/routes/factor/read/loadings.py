"""Sorts out the loadings that are more than one normal element each."""

from collections.abc import Sequence

import numpy as np

from conjmc.forms.base import Unsupported
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.model import Diagonal, FactorModel
from conjmc.routes.factor.read.reading import Sd


def split_scales(slots: Array, entered: Sequence[Array], latent: int) -> tuple[Sd, Sd]:
    """What multiplies each loading (D, K + F), and each score (K,).

    `entered` has each loading's factor, and the slot and power of each of two scales. A scale that
    a whole component has goes to its scores if the loadings cannot take it: if they have another,
    or if several of them are fixed, as those of a row's effect are.
    """
    factor, scale, power = entered[0], np.stack(entered[1::2]), np.stack(entered[2::2])
    of_scores = Sd(np.ones(latent), np.zeros(latent, dtype=int), np.zeros(latent))
    for k in np.flatnonzero(scale[..., :latent].any((0, 1))):
        used = factor[:, k] != 0
        if scale[:, :, k].all(0).any() or np.sum(used & (slots[:, k] == 0)) > 1:
            column = np.argmax(used)
            for candidate in zip(scale[:, column, k], power[:, column, k], strict=True):
                found = (scale[..., k] == candidate[0]) & (power[..., k] == candidate[1])
                if candidate[0] and np.array_equal(found.sum(0), used):
                    of_scores.slot[k], of_scores.power[k] = candidate
                    scale[found, k] = 0
                    break
    if scale.all(0).any():
        raise Unsupported("a product of two scales")
    return Sd(factor, scale.sum(0), np.sum(power * (scale > 0), axis=0)), of_scores


def find_shared(slots: Array, multiplier: Sd, latent: int) -> Array:
    """Which loadings have an element that others have too."""
    is_shared = (np.bincount(slots.ravel())[slots] > 1) & (slots > 0)
    for k in np.flatnonzero(is_shared.any(0)):
        used = multiplier.factor[:, k] != 0
        fields = slots, multiplier.slot, multiplier.power
        is_alone = np.sum(slots == slots[used, k][0]) == used.sum()
        if k < latent or not is_alone or any(np.ptp(x[used, k]) for x in fields):
            raise Unsupported("a loading that several columns share")
    return np.asarray(is_shared)


def find_diagonal(
    model: FactorModel, slots: Array, multiplier: Sd, exponents: Array
) -> Diagonal | None:
    """The loadings that are a scale alone. That may also be the scale of the component's others."""
    cells = columns, components = np.nonzero((slots == 0) & (multiplier.slot > 0))
    if not len(columns):
        return None
    unknowns, index = multiplier.slot[cells], model.loading_prior.index
    if components.max() >= model.latent:
        raise Unsupported("a scale in the mean")
    if any(len(np.unique(x)) < len(x) for x in (*cells, unknowns)):
        raise Unsupported("positive loadings other than one for each component, in its own column")
    for k, unknown in zip(components, unknowns, strict=True):
        others = index[(np.arange(index.shape[1]) != k) | (model.centre != 0)]
        elsewhere = model.noise.index, model.score_prior.index, others
        if any(unknown in x for x in elsewhere):
            raise Unsupported("a positive loading that is also the scale of something else")
    power = multiplier.power[cells] / exponents[unknowns]
    return Diagonal(columns, components, unknowns, multiplier.factor[cells], power)
