"""Runs the chains of a latent Gaussian model."""

from collections.abc import Callable, Set
from dataclasses import dataclass

import numpy as np

from conjmc.arrays import Array
from conjmc.errors import Refused
from conjmc.factors.conditionals import Conditionals
from conjmc.factors.expansion import alike_sets, random_rotations
from conjmc.factors.invariants import invariants
from conjmc.factors.start import spectral_start
from conjmc.factors.sweep import State, Sweep
from conjmc.parallel import in_chunks
from conjmc.planning.latent.guard import check_conditionals
from conjmc.planning.latent.part import LatentPart
from conjmc.solvers.collapsed import Chains
from conjmc.solvers.monitor import progress, warn_unless_converged

TUNE = 200
_WATCHED_COLUMNS = 8
_SWEEPS_PER_EFFECTIVE_DRAW, _MOST_THINNING = 3, 8
_OWN_THREAD_WORK = 50_000
_BATCH = 25  # sweeps between looks at the keyboard
_CHUNK_ELEMENTS = 2**19


@dataclass(frozen=True)
class Prepared:
    """A sampler whose conditionals have passed the guard, and where it starts."""

    part: LatentPart
    sweep: Sweep
    loadings: Array
    u: Array


def prepare(part: LatentPart) -> Prepared:
    sweep = Sweep(part.model, part.prior)
    try:
        loadings, u = spectral_start(part.model, sweep.rows.table, part.prior)
        check_conditionals(part, loadings, u)
    except np.linalg.LinAlgError:
        raise _degenerate(part) from None
    return Prepared(part, sweep, loadings, u)


def sample(
    prepared: Prepared,
    draws: int,
    chains: int,
    tune: int,
    wanted: Set[str],
    rng: np.random.Generator,
    progressbar: bool,
) -> Chains:
    """The scores are drawn, at the end, only if some of them are `wanted`."""
    part = prepared.part
    runner = _Runner(prepared, chains, rng)
    try:
        with progress("Warming up", tune, progressbar) as advance:
            runner.run(tune // 4, 1, advance)
            thin = _thinning(_watched(part, *runner.run(tune - tune // 4, 1, advance)))
        with progress(
            f"Sampling, {thin} sweep{'s' * (thin > 1)} a draw", draws, progressbar
        ) as advance:
            loadings, u = runner.run(draws, thin, advance)
        if not np.isfinite(loadings).all():
            raise np.linalg.LinAlgError
    except np.linalg.LinAlgError:
        raise _degenerate(part) from None
    warn_unless_converged(
        _watched(part, loadings, u),
        "the variances and covariances that the loadings and noise imply",
    )

    loadings, u = (x.reshape(chains * draws, *x.shape[2:]) for x in (loadings, u))
    # The posterior is the same in every orientation that the priors cannot tell apart.
    sets = [own for block in part.model.blocks for own in alike_sets(part.model, block)]
    loadings = loadings @ random_rotations(sets, loadings.shape[-1], len(u), rng)
    scores = None if wanted.isdisjoint(part.score_names) else _scores(part, loadings, u, rng)
    return Chains(
        part.variables(loadings, u, scores, rng), {"sweeps": np.full((chains, draws), thin)}
    )


class _Runner:
    """Light chains share each NumPy call; heavy ones each get a thread."""

    def __init__(self, prepared: Prepared, chains: int, rng: np.random.Generator) -> None:
        self._sweep = sweep = prepared.sweep
        sizes = [1] * chains if sweep.work > _OWN_THREAD_WORK else [chains]
        self._rngs, self._states = rng.spawn(len(sizes)), list[State]()
        for size, own in zip(sizes, self._rngs, strict=True):
            # Chains that start apart show a failure to mix.
            lengths = np.where(
                prepared.part.model.scalable,
                own.lognormal(0, 0.2, (size, 1, prepared.part.model.latent)),
                1,
            )
            loadings = np.repeat(prepared.loadings[None], size, axis=0)
            loadings[..., : lengths.shape[-1]] *= lengths
            self._states.append(sweep.start(loadings, np.tile(prepared.u, (size, 1)), own))

    def run(self, draws: int, thin: int, advance: Callable[[int], None]) -> tuple[Array, Array]:
        """Loadings and precisions, with first axes (chains, draws)."""
        size, first = len(self._states[0].u), self._states[0]
        loadings, u = (
            np.empty((size * len(self._states), draws, *x.shape[1:]))
            for x in (first.loadings, first.u)
        )

        def run_batch(task: tuple[int, range]) -> None:
            index, steps = task
            own, state = slice(size * index, size * (index + 1)), self._states[index]
            with np.errstate(all="ignore"):
                for draw in steps:
                    for _ in range(thin):
                        state = self._sweep(state, self._rngs[index])
                    loadings[own, draw], u[own, draw] = state.loadings, state.u
            self._states[index] = state

        for start in range(0, draws, _BATCH):
            steps = range(start, min(start + _BATCH, draws))
            in_chunks(run_batch, [(index, steps) for index in range(len(self._states))])
            advance(len(steps))
        return loadings, u


def _watched(part: LatentPart, loadings: Array, u: Array) -> Array:
    """Series (quantity, chain, draw)."""
    flat_loadings, flat_u = (x.reshape(-1, *x.shape[2:]) for x in (loadings, u))
    found = np.hstack(
        list(invariants(part.model, flat_loadings, flat_u, _WATCHED_COLUMNS).values())
    )
    return found.T.reshape(found.shape[1], *u.shape[:2])


def _thinning(series: Array) -> int:
    """From the worst autocorrelation time in the warm-up, by the variance of batch means."""
    length = series.shape[-1] // 5
    if length < 10:
        return 1
    means = series[..., : 5 * length].reshape(len(series), -1, length).mean(-1)
    with np.errstate(all="ignore"):
        times = np.nan_to_num(length * means.var(1, ddof=1) / series.var((1, 2)))
    return int(np.clip(round(times.max() / _SWEEPS_PER_EFFECTIVE_DRAW), 1, _MOST_THINNING))


def _scores(part: LatentPart, loadings: Array, u: Array, rng: np.random.Generator) -> Array:
    model = part.model
    given, scores = (
        Conditionals(model, model.table),
        np.empty((len(u), len(model.table.values), model.latent)),
    )
    step = max(
        _CHUNK_ELEMENTS
        // (scores[0].size + loadings[0].size + len(model.table.counts) * model.latent**2),
        1,
    )
    chunks = [slice(start, start + step) for start in range(0, len(u), step)]

    def fill(task: tuple[slice, np.random.Generator]) -> None:
        own = task[0]
        scores[own] = given.scores(
            loadings[own], u[own], task[1].standard_normal(scores[own].shape)
        )

    in_chunks(fill, list(zip(chunks, rng.spawn(len(chunks)), strict=True)))
    return scores


def _degenerate(part: LatentPart) -> Refused:
    names = [variable.name for variable in part.graph.free]
    return Refused(names, "The factor model fits its data with next to no noise, and is singular")
