"""A batch of Wisharts that differ in `nu`, whose normalisers PyMC's own density mixes up."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.multivariate import WishartRV

from conjmc.graph.compat import logprob, support_point
from conjmc.graph.walk import Symbol


class BatchedWishartRV(WishartRV):  # type: ignore[misc]
    """A Wishart with a `nu` for each matrix. Make one with `rv_op(nu, scale_chol)`."""


@support_point.register(BatchedWishartRV)  # type: ignore[untyped-decorator]
def _mean(op: Any, rv: Symbol, rng: Any, size: Any, nu: Symbol, scale_chol: Symbol) -> Symbol:
    return nu[..., None, None] * (scale_chol @ scale_chol.mT)


@logprob.register(BatchedWishartRV)  # type: ignore[untyped-decorator]
def _log_density(
    op: Any, values: Any, rng: Any, size: Any, nu: Symbol, scale_chol: Symbol, **_: Any
) -> Symbol:
    """PyMC's density at one `nu` for the whole batch, times what each one's own `nu` changes."""
    [value] = values
    width = value.shape[-1].astype(nu.dtype)
    steps = pt.arange(value.shape[-1])
    root = pt.linalg.cholesky(value)
    pivots, scale = (pt.diagonal(x, axis1=-2, axis2=-1) for x in (root, scale_chol))
    log_ratio = pt.log(pivots / scale / np.sqrt(2)).sum(-1)
    gammas = pt.gammaln((nu[..., None] - steps) / 2) - pt.gammaln((width - steps) / 2)
    logp = pm.Wishart.logp(value, width, scale_chol) + (nu - width) * log_ratio - gammas.sum(-1)
    return check_parameters(logp, nu > width - 1, msg="nu > p - 1")
