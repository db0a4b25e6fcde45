"""The sampler for a factor model of categorical data."""

from collections.abc import Mapping

import numpy as np

from conjmc.likelihoods.softmax import Softmax
from conjmc.mcmc.convergence import autocorrelation_time
from conjmc.mcmc.driver import Chains
from conjmc.mcmc.kernels.hmc import TARGET_ACCEPT
from conjmc.mcmc.stream import Request
from conjmc.numerics.arrays import Array
from conjmc.routes.factor.guard import check_density
from conjmc.routes.factor.kernels.hamiltonian import HamiltonianState, HamiltonianSweep
from conjmc.routes.factor.kernels.start import prior_precisions, small_start
from conjmc.routes.factor.monitor import Monitor
from conjmc.routes.factor.read.component import FactorComponent
from conjmc.routes.factor.sampler import FactorSampler

_STARTS = 3  # for each chain, in each round
_THINNED_DRAWS = 500  # for which the sweep's thinning is enough


class CategoricalSampler(FactorSampler[HamiltonianState]):
    has_scores = True
    sweep: HamiltonianSweep

    def __init__(self, part: FactorComponent, likelihood: Softmax) -> None:
        self.part, self.sweep = part, HamiltonianSweep(part.model, part.prior, likelihood)
        self._tau = prior_precisions(part.model, part.prior)

    def check(self) -> None:
        loadings, _ = small_start(self.part.model, self._tau, False, np.random.default_rng(0))
        check_density(self.part, self.sweep, loadings, self._tau)

    def _starts(
        self, request: Request, rng: np.random.Generator, given: Mapping[str, Array]
    ) -> HamiltonianState:
        part, tau = self.part, self._tau
        points = [(*small_start(part.model, tau, index > 0, rng), tau) for index in range(_STARTS)]
        if given:
            loadings, scores = small_start(part.model, tau, False, rng)
            loadings, tau = self._overridden(given, loadings, tau, rng)
            # Scores at random would wear the user's loadings down before they came to fit them.
            points.append((loadings, part.scores(given, 0 * scores), tau))
        loadings, scores, tau = (np.stack(x) for x in zip(*points, strict=True))
        target_accept = request.options.get("target_accept") or TARGET_ACCEPT
        return self.sweep.start(loadings, tau, scores, target_accept)

    def _finish_warm_up(
        self, chains: Chains[HamiltonianState], monitor: Monitor, series: Array, request: Request
    ) -> None:
        # Sweeps are expensive, and the more draws there are, the more alike they may be.
        self._retune(chains, autocorrelation_time(series) / max(request.draws / _THINNED_DRAWS, 1))

    def _scores(
        self, states: Mapping[str, Array], rotations: Array, rng: np.random.Generator
    ) -> Array:
        latent = self.part.model.latent
        return np.asarray(states["scores"] @ rotations[:, :latent, :latent])
