"""Runs the chains of a latent Gaussian model."""

import dataclasses
import os
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from conjmc.arrays import Array
from conjmc.errors import Refused, quoted
from conjmc.factors.conditionals import Conditionals
from conjmc.factors.expansion import alike_sets, random_rotations
from conjmc.factors.hamiltonian import HamiltonianSweep
from conjmc.factors.invariants import invariants, other_invariants
from conjmc.factors.start import small_start, spectral_start
from conjmc.factors.sweep import State, Sweep
from conjmc.parallel import in_chunks
from conjmc.planning.latent.guard import check_conditionals, check_density
from conjmc.planning.latent.part import LatentPart
from conjmc.solvers.branches import Branches, autocorrelation_time
from conjmc.solvers.collapsed import Chains
from conjmc.solvers.monitor import progress, warn_unless_converged

_WATCHED_COLUMNS = 8
_OWN_THREAD_WORK = 50_000
_BATCH_WORK = 4_000_000  # between looks at the keyboard
_CHUNK_ELEMENTS = 2**19


@dataclass(frozen=True)
class Prepared:
    """A sampler whose conditionals have passed the guard, and where it starts."""

    part: LatentPart
    sweep: Any  # a Sweep or a HamiltonianSweep
    loadings: Array
    u: Array


def prepare(part: LatentPart) -> Prepared:
    if part.softmax is not None:
        gliding = HamiltonianSweep(part.model, part.prior, part.softmax)
        loadings, u = small_start(part.model, part.prior)
        check_density(part, gliding, loadings, u)
        return Prepared(part, gliding, loadings, u)
    prepared = _started(part)
    try:
        check_conditionals(part, prepared.loadings, prepared.u)
    except np.linalg.LinAlgError:
        raise _degenerate(part) from None
    return prepared


def as_if(rows: int, prepared: Prepared) -> Prepared:
    """The sampler for this many rows with the mean and covariance of a part's own. No scores."""
    part, table = prepared.part, prepared.part.model.table
    if rows == len(table.values):
        return prepared
    if table.weights is not None or np.any(table.fixed != 1) or not len(prepared.sweep.rows.empty):
        raise ValueError("Only a complete table that can be compressed can stand for more rows.")
    table = dataclasses.replace(table, copies=rows / len(table.values))
    return _started(dataclasses.replace(part, model=dataclasses.replace(part.model, table=table)))


def _started(part: LatentPart) -> Prepared:
    sweep = Sweep(part.model, part.prior)
    try:
        loadings, u = spectral_start(part.model, sweep.rows.table, part.prior)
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
    """Scores come back only if some are `wanted`. Given normal data, they are drawn at the end."""
    part, runner = prepared.part, _Runner(prepared, chains, rng)
    with_scores = not wanted.isdisjoint(part.score_names)
    if with_scores:
        _check_room(part, chains * draws)
    try:
        with progress("Warming up", tune, progressbar) as advance:
            runner.run(tune // 2, advance, adapt=True)
            loadings, u, _ = runner.run(tune - tune // 2, advance, adapt=True)
            time = autocorrelation_time(_watched(part, loadings, u))
            runner.pace(time)
            room = _OWN_THREAD_WORK // prepared.sweep.work if part.softmax is None else 1
            runner.branch(Branches.of(draws, tune, time, room, runner.thin))
        with progress("Sampling", draws, progressbar) as advance:
            loadings, u, scores = runner.run(
                draws, advance, keep_scores=with_scores and part.softmax is not None
            )
        if not np.isfinite(loadings).all():
            raise np.linalg.LinAlgError
    except np.linalg.LinAlgError:
        raise _degenerate(part) from None
    implied = _watched(part, loadings, u)
    loadings, u, scores = (x.reshape(chains * draws, *x.shape[2:]) for x in (loadings, u, scores))
    others = other_invariants(part.model, loadings, u, _WATCHED_COLUMNS).T
    warn_unless_converged(
        np.concatenate([implied, others.reshape(len(others), chains, draws)]),
        "the factor model's offsets, scales and implied covariances",
    )

    # The posterior is the same in every orientation that the priors cannot tell apart.
    sets = [own for block in part.model.blocks for own in alike_sets(part.model, block)]
    turns, latent = random_rotations(sets, loadings.shape[-1], len(u), rng), part.model.latent
    loadings = loadings @ turns
    if with_scores and part.softmax is None:
        scores = _scores(part, loadings, u, rng)
    else:
        for own, turn in zip(scores, turns, strict=True):
            own[...] = own @ turn[:latent, :latent]
    drawn = part.variables(loadings, u, scores if with_scores else None, rng)
    return Chains(drawn, {"sweeps": np.full((chains, draws), runner.thin)})


def _check_room(part: LatentPart, draws: int) -> None:
    """The scores are drawn last, so a result that cannot be held would waste the whole run."""
    needed = 8 * draws * part.places.scores.size
    if hasattr(os, "sysconf") and needed > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise ValueError(
            f"{draws} draws of {quoted(part.score_names)} take {needed / 1e9:,.0f} GB, more than "
            "this computer's memory. Take fewer, or give `var_names` that do not depend on them."
        )


class _Runner:
    """Light chains share each NumPy call; heavy ones each get a thread."""

    def __init__(self, prepared: Prepared, chains: int, rng: np.random.Generator) -> None:
        self._sweep = sweep = prepared.sweep
        self.thin, self._branches = 1, Branches()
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

    def pace(self, time: float) -> None:
        for index, state in enumerate(self._states):
            self._states[index], self.thin = self._sweep.paced(state, time)

    def branch(self, branches: Branches) -> None:
        self._states = [
            dataclasses.replace(
                state, **{n: branches.split(getattr(state, n)) for n in ("loadings", "u", "scores")}
            )
            for state in self._states
        ]
        self.run(branches.gap, lambda _: None)
        self._branches = branches

    def run(
        self,
        draws: int,
        advance: Callable[[int], None],
        adapt: bool = False,
        keep_scores: bool = False,
    ) -> list[Array]:
        """Loadings, precisions, and scores (of no rows, unless kept), as (chains, draws, ...)."""

        def kept(state: State) -> list[Array]:
            return [state.loadings, state.u, state.scores[:, : None if keep_scores else 0]]

        size, length = len(self._states[0].u), self._branches.length(draws)
        records = [
            np.empty((size * len(self._states), length, *x.shape[1:]))
            for x in kept(self._states[0])
        ]

        def run_batch(task: tuple[int, range]) -> None:
            index, steps = task
            state = self._states[index]
            with np.errstate(all="ignore"):
                for draw in steps:
                    for _ in range(self.thin):
                        state = self._sweep(state, self._rngs[index], adapt)
                    for record, values in zip(records, kept(state), strict=True):
                        record[size * index : size * (index + 1), draw] = values
            self._states[index] = state

        batch = int(np.clip(_BATCH_WORK // self._sweep.work, 1, 25))
        for start in range(0, length, batch):
            steps = range(start, min(start + batch, length))
            in_chunks(run_batch, [(index, steps) for index in range(len(self._states))])
            advance(len(steps) * self._branches.count)
        return [self._branches.join(record, draws) for record in records]


def _watched(part: LatentPart, loadings: Array, u: Array) -> Array:
    """Series (quantity, chain, draw)."""
    flat_loadings, flat_u = (x.reshape(-1, *x.shape[2:]) for x in (loadings, u))
    found = np.hstack(
        list(invariants(part.model, flat_loadings, flat_u, _WATCHED_COLUMNS).values())
    )
    return found.T.reshape(found.shape[1], *u.shape[:2])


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
