"""Rejection sampling of the remainder, under a piecewise-exponential envelope on the grids."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.errors import numerical_refusal
from conjmc.mcmc.stream import Chunk, Request, by_chain, lengths
from conjmc.numerics.arrays import Array, spans
from conjmc.routes.quadrature.grid import Grid, to_points
from conjmc.routes.quadrature.integration import Quadrature


@dataclass(frozen=True)
class _Envelope:
    """An envelope whose log is `tops + slopes @ offset` in each cell, for offsets up to 1/2."""

    grid: Grid
    tops: Array
    slopes: Array

    @classmethod
    def of(cls, grid: Grid) -> "_Envelope":
        logps = np.where(np.isnan(grid.logps), -np.inf, grid.logps)
        with np.errstate(invalid="ignore"):
            steps = np.clip(np.nan_to_num(grid.neighbours - logps, nan=-30), -30, 30)
        behind, ahead = -steps[:, 0], steps[:, 1]
        central, bend = (ahead + behind) / 2, ahead - behind
        # Limited, so that the envelope beside a jump does not tower over the other side.
        limit = 2 * np.minimum(np.abs(ahead), np.abs(behind)) + 0.5
        slopes = np.clip(central, -limit, limit)
        gap = np.abs(central - slopes)
        offset = np.minimum(gap / np.maximum(-bend, 1e-9), 0.5)
        excess = np.maximum(gap * offset + bend * offset**2 / 2, bend / 8)
        tops = logps + np.clip(excess, 0, 1).sum(0)
        return cls(grid, tops, np.where(np.abs(slopes) < 1e-6, 1e-6, slopes).T)

    def log_masses(self) -> Array:
        volumes = np.log(2 * np.sinh(self.slopes / 2) / self.slopes * self.grid.spacing)
        return np.asarray(self.tops + volumes.sum(1))

    def place(self, cells: Array, uniform: Array) -> tuple[Array, Array]:
        """Points in the cells, and the envelope's log density at them."""
        slopes = self.slopes[cells]
        offsets = np.log1p(uniform * np.expm1(slopes)) / slopes - 0.5
        t = self.grid.t[cells] + offsets * self.grid.spacing
        points, log_jacobian = to_points(self.grid.mode, t)
        return points, self.tops[cells] + np.sum(slopes * offsets, axis=1) - log_jacobian


class Proposals:
    """Maps uniform numbers to points, which follow the posterior once weighted by their ratios."""

    def __init__(self, quadrature: Quadrature) -> None:
        self._regions = [region for region, _ in quadrature.region_grids]
        self._envelopes = [_Envelope.of(grid) for _, grid in quadrature.region_grids]
        log_masses = [envelope.log_masses() for envelope in self._envelopes]
        self._starts = np.cumsum([0, *map(len, log_masses)])
        self._cumulative = np.cumsum(scipy.special.softmax(np.concatenate(log_masses)))

    def __call__(self, uniform: Array) -> tuple[Array, Array, Array]:
        """The region, point and density ratio for each row of `uniform`, of d + 1 columns."""
        masses = uniform[:, 0] * self._cumulative[-1]
        cells = np.searchsorted(self._cumulative, masses, side="right")
        regions = np.searchsorted(self._starts, cells, side="right") - 1
        points, ratios = np.empty_like(uniform[:, 1:]), np.ones(len(uniform))
        for region in np.unique(regions) if points.shape[1] else ():
            rows = regions == region
            local = cells[rows] - self._starts[region]
            points[rows], log_envelope = self._envelopes[region].place(local, uniform[rows, 1:])
            log_ratios = self._regions[region].log_density(points[rows]) - log_envelope
            ratios[rows] = np.exp(np.minimum(log_ratios, 50))
        return regions, points, np.nan_to_num(ratios)


def draw(quadrature: Quadrature, rng: np.random.Generator, count: int) -> dict[str, Array]:
    """Draws of all the part's free variables."""
    return _completed(quadrature, *_draw_remainder(quadrature, rng, count), rng)


def stream(quadrature: Quadrature, request: Request, rng: np.random.Generator) -> Iterator[Chunk]:
    """Chunks of draws. Rejection needs many proposals at once, so the remainder comes first."""
    chains = request.chains
    for length in lengths(request.draws, math.ceil(limits.CHUNK_ROWS / chains)):
        regions, points = _draw_remainder(quadrature, rng, chains * length)
        for span in spans(len(points), chains * request.step):
            yield Chunk(by_chain(_completed(quadrature, regions[span], points[span], rng), chains))


def _completed(
    quadrature: Quadrature, regions: Array, points: Array, rng: np.random.Generator
) -> dict[str, Array]:
    count = len(points)
    draws: dict[str, Array] = {}
    for region in np.unique(regions):
        case, mask = quadrature.region_grids[region][0].case, regions == region
        drawn = case.marginal.completed(points[mask], rng)
        drawn |= {name: np.repeat(x[None], mask.sum(), axis=0) for name, x in case.values.items()}
        if mask.all():
            return drawn
        for name, x in drawn.items():
            draws.setdefault(name, np.empty((count, *x.shape[1:]), x.dtype))[mask] = x
    return draws


def _draw_remainder(
    quadrature: Quadrature, rng: np.random.Generator, count: int
) -> tuple[Array, Array]:
    remainder, dimension = quadrature.marginalised.remainder, quadrature.marginalised.dimension
    propose, batches, wanted = Proposals(quadrature), [], count + 100
    while True:
        batches.append((*propose(rng.random((wanted, dimension + 1))), rng.random(wanted)))
        regions, points, ratios, thresholds = map(np.concatenate, zip(*batches, strict=True))
        accepted = np.flatnonzero(thresholds * _bound(ratios) < ratios)
        if len(accepted) >= count:
            return regions[accepted[:count]], points[accepted[:count]]
        wanted = int(1.1 * (count - len(accepted)) * len(ratios) / max(len(accepted), 1)) + 20
        if len(ratios) + wanted > limits.MAX_PROPOSALS_PER_DRAW * (count + 100):
            reason = "The density of {} has features that quadrature missed"
            raise numerical_refusal(remainder, reason)


def _bound(ratios: Array) -> float:
    """The least bound above which the ratios hold no more than the tolerated share of the mass."""
    largest = np.sort(ratios)[::-1]
    tolerated = limits.QUADRATURE_TOLERANCE * largest.sum()
    return float(np.max((np.cumsum(largest) - tolerated) / np.arange(1, len(largest) + 1)))
