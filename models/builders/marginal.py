"""The likelihood of a latent model with its scores integrated out, for gradient samplers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from conjmc.models.builders.blocks import COLUMN_DIMS, VIEWS, LoadingBlock, Structure
from conjmc.models.inputs.views import View
from conjmc.numerics.arrays import Array

type Tensor = pt.TensorVariable


def observe_marginal(
    views: Sequence[View],
    structure: Structure,
    loadings: Sequence[tuple[LoadingBlock, Tensor]],
    offsets: Sequence[Tensor],
    noise_sds: Sequence[Tensor],
    total_size: int | None,
) -> None:
    """Observe the views side by side, each row as ``N(mu, W @ W.T + diag(noise_sd**2))``."""
    matrices = [pt.zeros((len(view.columns), structure.n_total)) for view in views]
    for block, values in loadings:
        matrices[block.view] = matrices[block.view][:, block.components].set(values)
    parameters = map(pt.concatenate, (offsets, matrices, noise_sds))
    options = {"signature": "(d),(d,k),(d),(d)->(d)", "total_size": total_size}
    observe_seen_cells(views, *parameters, logp=_log_density, random=_draw, **options)


def observe_seen_cells(views: Sequence[View], *parameters: Tensor, **options: Any) -> None:
    """Observe the views as one `pm.CustomDist`, whose last parameter is 1 in the seen cells."""
    name, dim = "".join(VIEWS[: len(views)]), COLUMN_DIMS[0] if len(views) == 1 else "column"
    if len(views) > 1:
        labels = [f"{VIEWS[i]}[{x}]" for i, view in enumerate(views) for x in view.columns]
        pm.modelcontext(None).add_coord(dim, labels)
    table = np.hstack([view.table for view in views])
    gaps = np.isnan(table)
    # Without gaps all rows share one mask, and so one factorisation.
    seen = np.ones(table.shape[1])
    if gaps.any():
        seen = pm.Data(f"{name}_seen", (~gaps).astype(float), dims=("obs", dim))
    data = pm.Data(f"{name}_data", np.where(gaps, 0, table), dims=("obs", dim))
    pm.CustomDist(name, *parameters, seen, observed=data, dims=("obs", dim), **options)


def _log_density(value: Tensor, mu: Tensor, w: Tensor, sd: Tensor, seen: Tensor) -> Tensor:
    """Return each row's log density over its seen cells, with no columns-by-columns matrix."""
    weights = seen / sd
    whitened, deviations = w * weights[..., None], (value - mu) * weights
    root = pt.linalg.cholesky(pt.eye(w.shape[-1]) + whitened.mT @ whitened)
    gain = pt.linalg.cho_solve((root, True), whitened.mT, b_ndim=2)
    scores = (gain * deviations[..., None, :]).sum(-1)
    # A sum of squares, where the Woodbury identity would subtract huge terms at tiny noise.
    residuals = deviations - (whitened * scores[..., None, :]).sum(-1)
    distance = (residuals**2).sum(-1) + (scores**2).sum(-1)
    log_volume = pt.log(pt.diagonal(root, axis1=-2, axis2=-1)).sum(-1)
    return -distance / 2 - log_volume - (seen * pt.log(np.sqrt(2 * np.pi) * sd)).sum(-1)


def _draw(
    mu: Array,
    w: Array,
    sd: Array,
    seen: Array,
    rng: np.random.Generator,
    size: tuple[int, ...] | None,
) -> Array:
    """Draw whole rows, gaps included."""
    batch = np.broadcast_shapes(mu.shape[:-1], seen.shape[:-1]) if size is None else size
    scores = rng.standard_normal((*batch, 1, w.shape[-1]))
    return np.asarray(rng.normal(mu + (w * scores).sum(-1), sd))
