"""Figures of posteriors and of fitted estimators. Each call returns a matplotlib figure."""

from conjmc.plots.arms import plot_arms
from conjmc.plots.joint import plot_joint
from conjmc.plots.loadings import plot_loadings
from conjmc.plots.mixture import plot_mixture
from conjmc.plots.predictive import plot_predictive
from conjmc.plots.prior_posterior import plot_prior_posterior
from conjmc.plots.scores import plot_scores
from conjmc.plots.simplex import plot_simplex
from conjmc.plots.updates import plot_updates
from conjmc.plots.variance import plot_explained_variance

__all__ = [
    "plot_arms",
    "plot_explained_variance",
    "plot_joint",
    "plot_loadings",
    "plot_mixture",
    "plot_predictive",
    "plot_prior_posterior",
    "plot_scores",
    "plot_simplex",
    "plot_updates",
]
