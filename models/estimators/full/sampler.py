"""Draws from the posterior: independent ones, or else a chain over the gaps or a low rank."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conjmc import limits
from conjmc.mcmc.convergence import (
    MAX_R_HAT,
    MIN_CHECKED_DRAWS,
    Quantity,
    autocorrelation_time,
    rank_diagnostics,
    warn_unless_converged,
)
from conjmc.mcmc.driver import Chains
from conjmc.mcmc.kernels.base import ChainState, Info, Kernel
from conjmc.models.estimators.full.covariance import InverseWishart, Scatter, bartlett
from conjmc.models.estimators.full.directions import count_strong, with_noise_refitted
from conjmc.models.estimators.full.gap_moves import FullDraws, GapMoves
from conjmc.models.estimators.full.regression import Draw, Ridge
from conjmc.models.estimators.full.rows import TrainingRows
from conjmc.numerics.arrays import Array, evenly_spaced, spans
from conjmc.numerics.dense import solve_triangular

_TUNE = 100
_MONITORED = 8  # of each kind of quantity
# A chain is made twice as long, up to so many times, until its autocorrelation time is below this.
_DOUBLINGS, _MAX_TIME = 4, 2.5
_MAX_WORK = 2e9  # of all its sweeps, in about as many multiplications


@dataclass(frozen=True)
class Settings:
    """How long to sample. Of the `draws` of each chain, one in `stride` is kept."""

    draws: int
    chains: int
    tune: int | None
    stride: int

    @property
    def kept(self) -> int:
        return -(-self.draws // self.stride)


@dataclass(frozen=True)
class DrawBatch:
    """`count` draws. Each scatter has one table for all of them, or one for each."""

    count: int
    x: Scatter
    labelled: Scatter
    regression: Draw | None


@dataclass(frozen=True)
class FullPosterior:
    """The rows, and the priors that have the most evidence.

    Attributes
    ----------
    completions
        Fillings of the gaps. A chain starts from one. If the rows are too few for a chain to
        draw the gaps, they stay as they are, and the draws pool the fillings' posteriors.
    ridge
        None if there is no `y`.
    """

    rows: TrainingRows
    completions: Array
    prior: InverseWishart
    ridge: Ridge | None

    @classmethod
    def of(cls, rows: TrainingRows, completions: Array, rank: int | None) -> "FullPosterior":
        """`rank` is that of the slopes; None for full rank."""
        x, labelled = rows.scatters(completions[:1])
        prior = InverseWishart.of_most_evidence(x.values[0], x.dof, x.width)
        if not labelled.cross.shape[2]:
            return cls(rows, completions, prior, None)
        ridge = Ridge.of(labelled)
        if count := rank or count_strong(ridge, labelled):
            ridge = with_noise_refitted(ridge, labelled, count)
            ridge = dataclasses.replace(ridge, rank=count, has_ridge=rank is None)
            if not len(rows.gappy) and 2 * x.width < labelled.count:
                ridge = ridge.stretched(labelled, prior.scale)
        return cls(rows, completions, prior, ridge)

    @property
    def rank(self) -> int | None:
        """That of the slopes; None for full rank."""
        return self.ridge.rank if self.ridge and not self.ridge.has_ridge else None

    @property
    def n_strong(self) -> int:
        """The rank of the slopes' low-rank part."""
        return self.ridge.rank if self.ridge else 0

    @property
    def draws_gaps(self) -> bool:
        return bool(len(self.rows.gappy)) and self.rows.is_long

    def batches(
        self, settings: Settings, rng: np.random.Generator, names: Sequence[str] = ()
    ) -> Iterator[DrawBatch]:
        """Yield the kept draws, with the chain changing fastest.

        Given the columns' `names`, it checks that a chain has converged.
        """
        width = self.completions.shape[2]
        per_draw = width * min(width, 100) + (width - self.rows.width) ** 2
        size = max(limits.CHUNK_STACK // per_draw, 1)
        if self.draws_gaps or self.n_strong:
            sweeps = self._chain(settings, rng, names)
            yield from map(_stacked, itertools.batched(sweeps, -(-size // settings.chains)))
            return
        total, ridge = settings.kept * settings.chains, self.ridge
        shares = np.array_split(range(total), len(self.completions))
        for filled, share in zip(self.completions, shares, strict=True):
            x, labelled = self.rows.scatters(filled[None])
            logs = ridge.log_variances(labelled, len(share), rng) if ridge else share
            for span in spans(len(share), size):
                drawn = ridge.independent(labelled, logs[span], rng) if ridge else None
                yield self.completed(DrawBatch(span.stop - span.start, x, labelled, drawn), rng)

    def parameters(self, batch: DrawBatch, rng: np.random.Generator) -> FullDraws:
        x, count, width = batch.x, batch.count, self.rows.width
        triangle = bartlett(self.prior.dof + x.dof, width, count, rng)
        noise = solve_triangular(triangle.mT, rng.standard_normal((count, width, 1)), lower=False)
        mean = x.mean[:, :width] + self.prior.power(x, noise, 0.5)[..., 0] / np.sqrt(x.count)
        x_root = self.prior.power(x, triangle, -0.5)
        if (drawn := batch.regression) is None:
            none = np.empty((count, width, 0))
            return FullDraws(mean, x_root, none[:, 0], none, none[:, :0])
        return FullDraws(
            mean, x_root, intercepts(batch, rng), drawn.left @ drawn.right, drawn.precision_root()
        )

    def _chain(
        self, settings: Settings, rng: np.random.Generator, names: Sequence[str]
    ) -> list[DrawBatch]:
        """Return the kept sweeps."""
        draws, kernel = settings.draws, _Sweep(self, settings.chains)
        chains = Chains(kernel, [kernel.start], rng)
        chains.advance(_TUNE if settings.tune is None else settings.tune, tune=True)
        monitor, series, kept = _Monitor(self, names), list[Array](), list[DrawBatch]()
        for doubling in range(_DOUBLINGS + 1):
            thin, series, kept = 2**doubling, series[1::2], kept[1::2]
            while len(series) < draws:
                chains.advance(thin)
                [state] = chains.groups
                series.append(monitor(state.batch, state.parameters, rng))
                if len(kept) * draws < len(series) * settings.kept:
                    kept.append(self.completed(state.batch, rng))
            by_quantity = np.stack(series, axis=-1)
            if len(self.rows.gappy) and not self.draws_gaps:  # each chain has its own filling
                by_quantity -= by_quantity.mean(axis=-1, keepdims=True)
            if draws < MIN_CHECKED_DRAWS or 2 * thin * draws * self._work > _MAX_WORK:
                break
            # A series can mix well in its mean and slowly in its scale, which only R-hat shows.
            is_quick = autocorrelation_time(by_quantity) < _MAX_TIME
            if is_quick and not np.any(rank_diagnostics(by_quantity)[0] > MAX_R_HAT):
                break
        if names:
            warn_unless_converged(by_quantity, monitor.quantities)
        return kept

    def completed(self, state: DrawBatch, rng: np.random.Generator) -> DrawBatch:
        """Add any ridge part to the slopes."""
        ridge, drawn = self.ridge, state.regression
        if not (ridge and drawn):
            return state
        return dataclasses.replace(state, regression=ridge.completed(state.labelled, drawn, rng))

    @property
    def _work(self) -> int:
        """About how much arithmetic one sweep of a chain takes."""
        n_gappy, width = self.rows.gappy.shape
        n_targets = width - self.rows.width
        depth = min(self.rows.width, self.rows.n_labelled)
        gaps = (n_gappy + 4 * width) * width**2 if self.draws_gaps else 0
        return int(gaps + n_targets**2 * (n_targets + depth) // 8 + 100 * depth * self.n_strong)


@dataclass(frozen=True)
class _State(ChainState):
    """The last sweep's draws. There are `parameters` only if the gaps are to be drawn from them."""

    batch: DrawBatch
    parameters: FullDraws | None = None


class _Sweep(Kernel[_State]):
    """Draws the gaps given the parameters, and then the regression given the completed rows."""

    def __init__(self, posterior: FullPosterior, chains: int) -> None:
        self._posterior, rows = posterior, posterior.rows
        starts = posterior.completions[np.arange(chains) % len(posterior.completions)]
        self._redraw = GapMoves(rows, posterior.prior, starts[0]) if posterior.draws_gaps else None
        x, labelled = rows.scatters(starts if len(rows.gappy) else starts[:1])
        self.start = _State(DrawBatch(chains, x, labelled, None))

    def step(self, state: _State, rng: np.random.Generator) -> tuple[_State, Info]:
        posterior, ridge, last = self._posterior, self._posterior.ridge, state.batch
        chains, x, labelled, drawn = last.count, last.x, last.labelled, last.regression
        if self._redraw and state.parameters:
            x, labelled = posterior.rows.scatters(self._redraw(state.parameters, rng))
        if ridge and not ridge.rank:
            drawn = ridge.independent(labelled, ridge.log_variances(labelled, chains, rng), rng)
        elif ridge and drawn:
            drawn = ridge.step(labelled, drawn, rng)
        elif ridge:
            drawn = ridge.start(labelled, chains, rng)
        batch = DrawBatch(chains, x, labelled, drawn)
        if not self._redraw:
            return _State(batch), {}
        return _State(batch, posterior.parameters(posterior.completed(batch, rng), rng)), {}


def intercepts(batch: DrawBatch, rng: np.random.Generator) -> Array:
    """Draw the mean of `y` where `x` is 0."""
    drawn, scatter = batch.regression, batch.labelled
    assert drawn is not None
    noise = rng.standard_normal((batch.count, drawn.right.shape[2], 1))
    noise = drawn.scatter_root @ solve_triangular(drawn.triangle.mT, noise, lower=False)
    x_mean, y_mean = np.hsplit(scatter.mean, [scatter.width])
    fitted = x_mean[:, None] @ drawn.left @ drawn.right
    return np.asarray(y_mean - fitted[:, 0] + noise[..., 0] / np.sqrt(scatter.count))


def _stacked(sweeps: Sequence[DrawBatch]) -> DrawBatch:
    def joined(parts: Sequence[Any]) -> Any:
        arrays = (name for name, x in vars(parts[0]).items() if isinstance(x, np.ndarray))
        fields = {name: np.concatenate([getattr(x, name) for x in parts]) for name in arrays}
        return dataclasses.replace(parts[0], **fields)

    first = sweeps[0]
    shares_tables = len(first.x.values) == 1 and first.x is sweeps[-1].x
    return DrawBatch(
        first.count * len(sweeps),
        first.x if shares_tables else joined([sweep.x for sweep in sweeps]),
        first.labelled if shares_tables else joined([sweep.labelled for sweep in sweeps]),
        first.regression and joined([sweep.regression for sweep in sweeps]),
    )


class _Monitor:
    """What is checked of a chain: some columns, by preference those with the most gaps."""

    def __init__(self, posterior: FullPosterior, names: Sequence[str]) -> None:
        rows, self._posterior = posterior.rows, posterior
        counts, width = np.isnan(rows.gappy).sum(axis=0), rows.width
        by_gaps = np.argsort(-counts[:width], kind="stable")[:_MONITORED]
        self._columns = by_gaps if counts[:width].any() else evenly_spaced(width, _MONITORED)
        n_targets = len(counts) - width
        self._targets = np.linspace(0, n_targets - 1, len(self._columns)).astype(int)
        names = names or [""] * len(counts)
        x_names, titles = [names[j] for j in self._columns], []
        if posterior.draws_gaps:
            titles += [f"the mean of {name}" for name in x_names]
            titles += [f"the variance of {name} given the other columns" for name in x_names]
        if n_targets:
            y_names = [names[width + j] for j in self._targets]
            titles += [f"the slope of {y} on {x}" for x, y in zip(x_names, y_names, strict=True)]
            titles += [f"the noise of {name}" for name in y_names]
            titles += [f"canonical correlation {k + 1}" for k in range(posterior.n_strong)]
        self.quantities = [Quantity(title, predictive=True) for title in titles]

    def __call__(
        self, batch: DrawBatch, parameters: FullDraws | None, rng: np.random.Generator
    ) -> Array:
        """Return (quantity, chain)."""
        found = []
        if parameters:
            precisions = np.sum(parameters.x_root[:, self._columns] ** 2, axis=2)
            found += [parameters.mean[:, self._columns], np.log(precisions)]
        if (drawn := batch.regression) and (ridge := self._posterior.ridge):
            scatter, count = batch.labelled, len(self._targets)
            targets = np.tile(np.eye(drawn.right.shape[2])[:, self._targets], (batch.count, 1, 1))
            # Scores of `y` with white noise: all if they are few, or else the strong ones.
            strong = np.linalg.solve(np.linalg.cholesky(drawn.right @ drawn.pull), drawn.pull.mT).mT
            if ridge.rank and len(ridge.levels) <= 2 * _MONITORED:
                strong = drawn.precision_root()
            slopes = ridge.on_axes(scatter, drawn, np.dstack([targets, strong]), rng)
            found.append(np.vecdot(scatter.axes[:, self._columns], slopes.mT[:, :count]))
            noise = solve_triangular(drawn.triangle, drawn.scatter_root[:, self._targets].mT)
            found.append(np.log(np.sum(noise**2, axis=1)))
            signal = np.sqrt(scatter.values)[..., None] * slopes[..., count:]
            found.append(np.log(np.linalg.svd(signal, compute_uv=False)[:, : ridge.rank]))
        return np.hstack(found).T
