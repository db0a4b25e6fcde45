"""The distributions of some elements of a variable, whether exact or known through draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from arviz_stats.base import array_stats

from conjmc.families.base import Frozen
from conjmc.families.fixed import reshaped
from conjmc.numerics.arrays import Array

type Marginals = Exact | Drawn

# A mixture evaluates every point at each of its quadrature nodes, so points go a few at a time.
_POINTS_AT_ONCE = 32
_FEWEST_DRAWS = 400
# Any more whole numbers are drawn as a curve.
MOST_STEMS = 60
# A vague prior's quantiles are cut off here, before they overflow.
HUGE = 1e99


class Curve(Protocol):
    """What it takes to draw a lone element."""

    @property
    def discrete(self) -> bool: ...

    def quantiles(self, levels: Sequence[float]) -> Array: ...

    def density(self, x: Array) -> Array: ...


@dataclass(frozen=True)
class Exact:
    """A frozen distribution of `size` elements in a row."""

    frozen: Frozen
    size: int
    discrete: bool

    def element(self, place: int) -> "Exact":
        return Exact(reshaped(self.frozen, lambda x: x[[place]], (self.size,)), 1, self.discrete)

    def quantiles(self, levels: Sequence[float]) -> Array:
        """A row for each level, and a column for each element."""
        return np.array([self.frozen.ppf(level) for level in levels], dtype=float)

    def density(self, x: Array) -> Array:
        """The density or mass of a lone element."""
        function = self.frozen.pmf if self.discrete else self.frozen.pdf
        chunks = np.array_split(x[:, None], -(-len(x) // _POINTS_AT_ONCE))
        with np.errstate(all="ignore"):
            return np.concatenate([function(chunk) for chunk in chunks]).ravel()


@dataclass(frozen=True)
class Drawn:
    """Marginals known through `draws`, which has a column for each element."""

    draws: Array
    discrete: bool

    def element(self, place: int) -> "Drawn":
        return Drawn(self.draws[:, [place]], self.discrete)

    def quantiles(self, levels: Sequence[float]) -> Array:
        return np.asarray(np.nanquantile(self.draws, levels, 0, method="inverted_cdf"), dtype=float)

    def density(self, x: Array) -> Array:
        """The estimated density or mass of a lone element, at sorted points."""
        if self.discrete and np.ptp(x) < MOST_STEMS:
            return np.asarray(np.mean(self.draws == x, axis=0))
        # Draws far outside the view would stretch the estimate's grid and bandwidth.
        draws = self.draws[np.isfinite(self.draws)].astype(float)
        distance = np.abs(draws - (x[0] + x[-1]) / 2)
        count = max(int(np.sum(distance <= 0.6 * (x[-1] - x[0]))), _FEWEST_DRAWS)
        near = draws[np.argsort(distance)[:count]]
        if len(np.unique(near)) < 2:
            return np.full(len(x), np.nan)
        grid, density, _ = array_stats.kde(near, bw="silverman")
        # As in ArviZ, the curve ends where the draws do.
        share = len(near) / len(self.draws)
        return np.asarray(share * np.interp(x, grid, density, left=np.nan, right=np.nan))
