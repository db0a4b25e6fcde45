"""Rough log masses of the modes that states lie in, up to a constant, for choosing among them.

Each is the log density plus the log of a volume. The density alone would favour a narrow mode,
such as one in which a relevance scale has shrunk a component away.
"""

import numpy as np

from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.model import FactorModel
from conjmc.routes.factor.kernels.precisions import PrecisionPrior


def log_mass(
    model: FactorModel,
    prior: PrecisionPrior,
    point: tuple[Array, Array, Array],
    log_likelihood: Array,
    information: Array,
) -> Array:
    """At a `point` of loadings, precisions and scores.

    `log_likelihood` includes the scores' log volume. `information` (chains, D) is the likelihood's
    curvature in a column's loading on a score of size 1.
    """
    loadings, tau, scores = point
    of_scores, of_loadings = model.score_prior.at(tau), model.loading_prior.at(tau)
    fixed = np.mean(model.table.fixed**2, axis=0)
    sizes = np.hstack([1 / of_scores, np.tile(fixed, (len(tau), 1))])
    curvature = of_loadings + information[..., None] * sizes[:, None]
    shrinkage = np.log(np.where(of_loadings > 0, of_loadings, 1) / curvature)
    twice = np.sum(
        shrinkage - of_loadings * (loadings - model.centre) ** 2, axis=(1, 2), where=model.normal
    )
    twice += np.sum(model.table.rows * np.log(of_scores) - of_scores * np.sum(scores**2, 1), axis=1)
    return np.asarray(log_likelihood + twice / 2 + prior.log_prior(np.log(tau[:, 1:])).sum(1))
