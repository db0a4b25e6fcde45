"""The joint density of two numbers on a mesh, and the levels that enclose a given mass."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.families.base import Frozen
from conjmc.numerics.arrays import Array
from conjmc.plots.marginals import HUGE

# An exact density is meshed at its own quantiles, so no scale or correlation is too fine for it.
_SCORES = np.linspace(-5, 5, 301)
_LEVELS = scipy.special.ndtr(_SCORES)
_WEIGHTS = np.outer(*[np.exp(-(_SCORES**2) / 2)] * 2)
_CELLS, _MOST_CELLS = 4, 600  # to a bandwidth, and along an axis
_ROUNDING = 1e-6
_LONGEST_TAIL = 300  # in interquartile ranges


@dataclass(frozen=True)
class Surface:
    """A log density at the nodes of a curved mesh.

    Attributes
    ----------
    nodes
        x and y along a first axis, then the two axes of the mesh.
    points, logps, weights
        A weighted sample of the distribution: its x and y, and the log density there.
    """

    nodes: Array
    log_density: Array
    points: Array
    logps: Array
    weights: Array
    exact: bool

    @classmethod
    def at_quantiles(cls, x: Array, y: Array, log_density: Array) -> "Surface":
        """From x at `_LEVELS` along one axis of the mesh, and y given x along the other."""
        nodes = np.clip(np.nan_to_num(np.broadcast_arrays(x, y)), -HUGE, HUGE)
        logps = np.clip(np.nan_to_num(log_density, nan=-HUGE), -HUGE, HUGE)
        return cls(nodes, logps, nodes.reshape(2, -1), logps.ravel(), _WEIGHTS.ravel(), True)

    def level(self, mass: float) -> float:
        """The log density above which lies `mass`."""
        return float(_quantile(self.logps, 1 - mass, self.weights))

    @property
    def is_flat(self) -> bool:
        return bool(np.ptp(self.logps) < _ROUNDING)

    @property
    def is_diffuse(self) -> bool:
        """Whether its mass is spread over too many orders of magnitude for linear axes."""
        first, q1, q3, last = self._quantiles([0.005, 0.25, 0.75, 0.995])
        within = (last - first < _LONGEST_TAIL * (q3 - q1)) & (last < HUGE) & (first > -HUGE)
        return not within.all()

    def inside(self, mass: float) -> Array:
        """The x and y of the nodes in the smallest region with `mass`."""
        return self.nodes[:, self.log_density >= self.level(mass) - _ROUNDING]

    def bounds(self, mass: float) -> Array:
        """The least and the greatest x and y of the region with `mass`, short of any far spur."""
        inside = self.inside(mass)
        # Draws may have a small mode far away, which a closed form has not.
        tail = min((1 - mass) / 2, 0.05 if self.exact else 0.005)
        first, last = self._quantiles([tail, 1 - tail])
        reach = (last - first) / 2
        ends = np.array([inside.min(1), inside.max(1)])
        return np.asarray(np.clip(ends, first - reach, last + reach))

    def swapped(self) -> "Surface":
        return dataclasses.replace(self, nodes=self.nodes[::-1], points=self.points[::-1])

    def _quantiles(self, levels: Sequence[float]) -> Array:
        """Levels by x and y."""
        return np.transpose([_quantile(x, levels, self.weights) for x in self.points])


def independent(first: Frozen, second: Frozen) -> Surface:
    x, y = first.ppf(_LEVELS)[:, None], second.ppf(_LEVELS)
    return Surface.at_quantiles(x, y, first.logpdf(x) + second.logpdf(y))


def bivariate_t(df: float, loc: Array, shape: Array) -> Surface | None:
    """A Normal if `df` is infinite. None if the two lie on a line."""
    scale = np.sqrt(np.diag(shape))
    correlation = shape[0, 1] / scale.prod()
    if not abs(correlation) < 1 - 1e-12:
        return None
    first = scipy.stats.t.ppf(_LEVELS, df)[:, None]
    second = scipy.stats.t.ppf(_LEVELS, df + 1) * np.sqrt(1 + (first**2 - 1) / (df + 1))
    distance = first**2 + second**2
    kernel = -distance / 2 if np.isinf(df) else -(df / 2 + 1) * np.log1p(distance / df)
    mixed = correlation * first + np.sqrt(1 - correlation**2) * second
    return Surface.at_quantiles(loc[0] + scale[0] * first, loc[1] + scale[1] * mixed, kernel)


def normal_given_scale(loc: float, variance: float, other: Frozen, power: int) -> Surface:
    """x ~ Normal(loc, variance * y**power), where y follows `other`."""
    y, scores = other.ppf(_LEVELS), _SCORES[:, None]
    sd = np.sqrt(variance * y**power)
    return Surface.at_quantiles(loc + sd * scores, y, other.logpdf(y) - np.log(sd) - scores**2 / 2)


def dirichlet(a: Array) -> Surface:
    """The first two shares of three."""

    def split(part: float, rest: float) -> Array:
        # Each side by its own quantile, since 1 - x would round to 0.
        sides = scipy.special.betaincinv(
            [[part], [rest]], [[rest], [part]], [_LEVELS, _LEVELS[::-1]]
        )
        return np.asarray(np.maximum(sides, 1e-150))

    (first, rest), (second, third) = split(a[0], a[1] + a[2])[..., None], split(a[1], a[2])
    shares = np.broadcast_arrays(first, rest * second, rest * third)
    kernel = np.tensordot(a - 1, np.log(shares), 1)
    return Surface.at_quantiles(shares[0], shares[1], kernel)


def estimated(points: Array, mass: float) -> Surface | None:
    """A kernel estimate from draws of x and y, out to beyond `mass`. None if they lie on a line.

    Its levels enclose their share of the draws, however much the kernel blurs the density.
    """
    points = np.clip(points[:, np.isfinite(points).all(0)], -HUGE, HUGE)
    count, tail = points.shape[1], (1 - mass) / 40
    if count < 3:
        return None
    # Without their correlation, a round kernel suits the draws.
    centre, iqr = np.median(points, 1)[:, None], scipy.stats.iqr(points, 1)[:, None]
    if not iqr.all():
        return None
    x, y = (points - centre) / iqr
    bulk = np.maximum(abs(x), abs(y)) < 3
    slope = x[bulk] @ y[bulk] / (x[bulk] @ x[bulk])
    if (across := scipy.stats.iqr(y - slope * x)) < 1e-9:
        return None
    white = np.array([x, (y - slope * x) / across])
    bandwidth = count ** (-1 / 6)  # 1.35 times Scott's, which leaves contours ragged
    low, high = np.quantile(white, [tail, 1 - tail], 1) + np.array([[-3], [3]]) * bandwidth
    cells = np.minimum((high - low) / bandwidth * _CELLS, _MOST_CELLS).astype(int)
    counts, *edges = np.histogram2d(white[0], white[1], cells, np.transpose([low, high]))
    sigma = np.maximum(bandwidth * cells / (high - low), 1)
    density = scipy.ndimage.gaussian_filter(counts, sigma, mode="constant")
    axes = [(edge[1:] + edge[:-1]) / 2 for edge in edges]
    at_draws = scipy.interpolate.interpn(axes, density, white.T, bounds_error=False, fill_value=0)
    at_draws -= 1 / (2 * np.pi * sigma.prod())  # a draw's own kernel
    x, y = np.meshgrid(*axes, indexing="ij")
    nodes = centre[..., None] + iqr[..., None] * np.array([x, slope * x + across * y])
    # The kernel must not carry mass past the end of a support.
    nodes = np.clip(nodes, points.min(1)[:, None, None], points.max(1)[:, None, None])
    logs = [np.log(np.maximum(values, 1e-12)) for values in (density, at_draws)]
    return Surface(nodes, logs[0], points, logs[1], np.ones(count), False)


def _quantile(values: Array, levels: float | Sequence[float], weights: Array) -> Array:
    return np.asarray(np.quantile(values, levels, weights=weights, method="inverted_cdf"))
