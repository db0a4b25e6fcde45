"""The parameters of a likelihood other than its predictor: cutpoints and dispersions."""

import functools
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.numerics.arrays import Array, Sparse, runs
from conjmc.numerics.sparse import quickest

_MAX_LOG = 300


@dataclass(frozen=True)
class Auxiliary:
    """They are the logs of tau at the `places`. One that `follows` is above the one before it.

    A set of cutpoints that only one column has can take up a shift of its predictor: `located` has
    that column, and -1 for any other. The unconstrained coordinates have the logs of the gaps.
    """

    places: Array
    follows: Array
    located: Array

    def __len__(self) -> int:
        return len(self.places)

    def of(self, tau: Array) -> Array:
        """As a likelihood takes them, after a zero."""
        return np.log(tau[:, np.append(0, self.places)])

    def require_in_range(self, tau: Array) -> None:
        """A chain that gets this far may have mass beyond, where tau would overflow."""
        if len(self) and np.any(np.abs(self.of(tau)) > _MAX_LOG):
            raise OverflowError(f"a cutpoint, or the log of a dispersion, beyond ±{_MAX_LOG}")

    def unconstrained(self, tau: Array) -> Array:
        logs = self.of(tau)
        return np.log(np.diff(logs), out=logs[:, 1:], where=self.follows)

    def constrained(self, free: Array) -> Array:
        logs = np.zeros((len(free), 1 + len(self)))
        if len(self):
            logs[:, 1:] = (self._sums @ np.where(self.follows, _gaps(free), free).T).T
        return logs

    def pulled(self, gradient: Array, free: Array) -> Array:
        """Rows of a `gradient` as those in the unconstrained coordinates."""
        stretch = np.where(self.follows, _gaps(free), 1).T
        return np.asarray(self._sums_transposed @ gradient.T * stretch).T

    def spread(self, tau: Array) -> Array:
        """One start's tau, with each set of cutpoints in order about its mean."""
        tau, logs = tau.copy(), np.log(tau[self.places])
        for members in np.split(np.arange(len(self)), np.flatnonzero(~self.follows)[1:]):
            if np.any(np.diff(logs[members]) <= 0):
                evenly = scipy.special.logit(np.arange(1, len(members) + 1) / (len(members) + 1))
                tau[self.places[members]] = np.exp(logs[members].mean() + evenly)
        return tau

    @functools.cached_property
    def sets(self) -> Array:
        """Which set of cutpoints each is in. Any other parameter is a set of its own."""
        return np.asarray(np.cumsum(~self.follows) - 1)

    @functools.cached_property
    def _sums(self) -> Sparse:
        first = np.flatnonzero(~self.follows)[self.sets]
        cells = runs(first, np.arange(len(self)) - first + 1)
        return quickest(scipy.sparse.csr_array((np.ones(len(cells[0])), cells)))

    @functools.cached_property
    def _sums_transposed(self) -> Sparse:
        return self._sums.T


def _gaps(free: Array) -> Array:
    """Finite, so that they spoil no other set of cutpoints. None this large has any mass."""
    return np.asarray(np.exp(np.minimum(free, 30)))
