"""Multiple-try Metropolis for a few coordinates. The densities of all tries come in one batch."""

from dataclasses import dataclass

import numpy as np

from conjmc.numerics.arrays import Array

_DEGREES = 5
_MIN_HISTORY = 100
_LOCAL_SHARE = 0.15  # of the steps; they free a chain that a fitted proposal seldom reaches


@dataclass(frozen=True)
class Walk:
    """The proposal: a Cholesky factor of its covariance, and its centre once one is fitted.

    Local steps are up to `stride` times that scale, for a point that may be far from any mode.
    """

    root: Array
    centre: Array | None = None
    stride: float = 1

    def fitted(self, path: Array) -> "Walk":
        """To the later points of a `path` (steps, chains, dimension).

        Chains may share the fit: a reversible step leaves a mode no more often than it enters it.
        """
        late = path[len(path) // 5 :]
        count = late.shape[0] * late.shape[1]
        if count < _MIN_HISTORY or not late.size:
            return self
        flat = late.reshape(count, -1)
        scatter = count * np.atleast_2d(np.cov(flat.T)) + 5 * self.root @ self.root.T
        return Walk(np.linalg.cholesky(scatter / (count + 5)), flat.mean(0))

    def tries(self, current: Array, count: int, rng: np.random.Generator) -> "Tries":
        chains, dimension = current.shape
        steps = rng.standard_normal((chains, count if dimension else 1, dimension))
        if self.centre is None or rng.random() < _LOCAL_SHARE:
            # All lie about one random centre, so any of them could have been the present point.
            if self.stride > 1:
                steps *= self.stride ** rng.uniform(-1, 1, (chains, 1, 1)).clip(0)
            points = current[:, None] + (steps - steps[:, :1]) @ self.root.T
            log_proposal = np.zeros(steps.shape[:2])
        else:
            steps *= np.sqrt(_DEGREES / rng.chisquare(_DEGREES, (chains, count, 1)))
            steps[:, 0] = np.linalg.solve(self.root, (current - self.centre).T).T
            points = self.centre + steps @ self.root.T
            squares = np.vecdot(steps, steps)
            log_proposal = -(_DEGREES + dimension) / 2 * np.log1p(squares / _DEGREES)
        return Tries(points.reshape(log_proposal.size, dimension), log_proposal)


@dataclass(frozen=True)
class Tries:
    """One step's candidates. `points` holds each chain's in turn, its present point first."""

    points: Array
    log_proposal: Array

    def for_each(self, by_chain: Array) -> Array:
        return np.repeat(by_chain, self.log_proposal.shape[1], axis=0)

    def choose(self, log_density: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """The chosen points, and their indices. A chain with none usable stays."""
        chains, count = self.log_proposal.shape
        log_ratios = log_density.reshape(chains, count) - self.log_proposal
        logps = log_ratios + rng.gumbel(size=(chains, count))
        chosen = np.where(np.isnan(logps), -np.inf, logps).argmax(1) + count * np.arange(chains)
        return self.points[chosen], chosen
