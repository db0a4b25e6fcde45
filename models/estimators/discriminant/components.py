"""The model of `x`, and its components along the directions that tell the classes apart."""

from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.models.estimators.algebra.factor_draws import FactorDraws
from conjmc.models.estimators.algebra.gaussian import Gaussian
from conjmc.models.estimators.full import components
from conjmc.models.estimators.full.covariance import InverseWishart, Projection, Scatter
from conjmc.models.estimators.full.rows import TrainingRows
from conjmc.numerics.arrays import Array, spans


@dataclass(frozen=True)
class Covariance:
    """The posterior of the covariance of `x`. Its `scatter` pools a few fillings of any gaps."""

    scatter: Scatter
    prior: InverseWishart

    @classmethod
    def of(cls, rows: TrainingRows, completions: Array, rng: np.random.Generator) -> "Covariance":
        if len(rows.gappy) and not rows.is_long:
            completions = rows.refined(completions[-1], rng)
        x = rows.scatters(completions)[0]
        prior = InverseWishart.of_most_evidence(x.values[0], x.dof, x.width)
        return cls(components.pooled_scatter([x], x.count), prior)

    @property
    def predictive(self) -> Gaussian:
        return components.predictive_of(self.scatter, self.prior)

    def components(self, weights: Array, count: int, rng: np.random.Generator) -> FactorDraws:
        """Draw the loadings of `count` uncorrelated components.

        The first follow the scores that have these `weights` (draw, column, score), in turn. The
        others lie on the principal axes of what those leave.
        """
        x, prior, (n_draws, width, depth) = self.scatter, self.prior, weights.shape
        others = components.PrincipalAxes.of(
            x.axes[0], prior.scale + x.values[0], prior.scale, weights.mean(axis=0), count - depth
        )
        loadings, variances = np.zeros((n_draws, width, count)), np.empty((n_draws, width))
        for span in spans(n_draws, max(limits.CHUNK_STACK // (width * count), 1)):
            leading = weights[span]
            both = np.dstack([leading, np.tile(others.weights, (len(leading), 1, 1))])
            drawn = Projection.drawn(x, prior, both, rng)
            first, rest = np.split(drawn.coordinates, [depth], axis=2)
            exact = np.ones((len(leading), depth))  # the class depends on these scores themselves
            found = components.loadings_on(drawn.loadings, first, rest, exact, others)
            loadings[span, :, : found.shape[2]] = found
            variances[span] = np.sum(drawn.loadings**2, axis=2) + drawn.rest
        noise = np.maximum(variances - np.sum(loadings**2, axis=2), 1e-15 * variances)
        means = components.drawn_means(x, prior, n_draws, rng)
        return FactorDraws(loadings, means, np.sqrt(noise))
