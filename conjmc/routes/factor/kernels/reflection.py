"""Jumps between the mirror images of components whose loadings are not all about zero.

A prior mean or a fixed loading makes one image likelier than the other, but both stay modes, and
no continuous move leads from one to the other. These update `design` and `loadings` in place.
"""

from collections.abc import Callable

import numpy as np

from conjmc.numerics.arrays import Array
from conjmc.routes.factor.kernels.grouping import grouped
from conjmc.routes.factor.kernels.model import FactorModel

type LogLikelihood = Callable[[Array, Array, Array], Array]  # of the design, loadings and tau


class Reflection:
    def __init__(self, model: FactorModel, log_likelihood: LogLikelihood) -> None:
        """`log_likelihood` may leave out the columns that have no fixed loading."""
        self._model, self._log_likelihood = model, log_likelihood
        # A component with no free loading has one mode, and a positive diagonal has its own jump.
        free, varying = (x[:, : model.latent] for x in (model.free, model.varying))
        self._anchored = np.flatnonzero(~model.scalable & free.any(0) & (free == varying).all(0))
        self.changes_fit = bool(model.pinned[:, self._anchored].any())
        self._sets = [
            components
            for components in grouped(np.flatnonzero(~model.pinned.any(0)), model.used)
            if 1 < len(components) <= model.free[:, components[0]].sum()
            and not model.scalable[components].all()
        ]

    def __call__(
        self, design: Array, loadings: Array, tau: Array, rng: np.random.Generator
    ) -> None:
        model, point = self._model, (design, loadings, tau)
        if len(self._anchored):
            components = rng.choice(self._anchored, 1)
            self._reflect(components, np.ones((len(tau), 1, 1)), point, rng)
        for components in self._sets:
            # The mirror that costs least is across the axis that the prior means pull on least.
            # The image has the same such axis, so the move is its own inverse. Noise breaks ties.
            pull = model.loading_prior.at(tau)[..., components] * model.centre[:, components]
            size = np.abs(pull).max((1, 2), keepdims=True)
            pull += 1e-3 * size * rng.standard_normal(pull.shape)
            axis = np.linalg.svd(loadings[..., components].mT @ pull)[0][..., -1:]
            self._reflect(components, axis, point, rng)

    def _reflect(
        self, components: Array, axis: Array, point: tuple[Array, ...], rng: np.random.Generator
    ) -> None:
        """A step that may reverse `axis` (chains, components, 1) among these `components`."""
        (design, loadings, tau), model = point, self._model
        mirror = np.eye(len(components)) - 2 * axis @ axis.mT
        new_design, new_loadings = design.copy(), loadings.copy()
        new_design[..., components] = design[..., components] @ mirror
        free, centre = model.free[:, components], model.centre[:, components]
        new_loadings[..., components] = np.where(free, loadings[..., components] @ mirror, centre)
        score_tau = model.score_prior.at(tau)[:, None, components]

        def log_density(design: Array, loadings: Array) -> Array:
            of_scores = score_tau * design[..., components] ** 2
            of_loadings = model.loading_prior.at(tau) * (loadings - model.centre) ** 2
            logp = -(of_scores.sum((1, 2)) + of_loadings[..., components].sum((1, 2))) / 2
            if model.pinned[:, components].any():
                logp += self._log_likelihood(design, loadings, tau)
            return np.asarray(logp)

        gain = log_density(new_design, new_loadings) - log_density(design, loadings)
        # Barker's rule. A jump that was always taken would be undone by every second sweep.
        accepted = gain > rng.logistic(size=len(tau))
        design[accepted], loadings[accepted] = new_design[accepted], new_loadings[accepted]
