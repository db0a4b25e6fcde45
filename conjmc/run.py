"""Draws from a solved model piece by piece, and keeps only what was asked for."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conjmc import limits
from conjmc.errors import Refused
from conjmc.graph.density.forward import compute_deterministics
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph
from conjmc.graph.read.initvals import starts_by_chain
from conjmc.mcmc import interrupts
from conjmc.mcmc.monitor import progress, warn_unless_converged
from conjmc.mcmc.naming import Names
from conjmc.mcmc.room import check_room, fitted_to_room
from conjmc.mcmc.stream import Piece, Request, Stream, by_chain, end_to_end
from conjmc.numerics.arrays import Array, spans
from conjmc.numerics.parallel import in_chunks, one_blas_thread
from conjmc.routes.collapsed import sampler as collapsed
from conjmc.routes.factor import gibbs
from conjmc.routes.pymc.fallback import sample_some, started_apart
from conjmc.routes.quadrature import rejection
from conjmc.routes.student_t import scale_mixture
from conjmc.solution import Solution

_SHARED_BYTES = 2**22
_TUNE = 200
_PIECE_COPIES = 5  # with the temporaries that it is made from
_WATCHED_BYTES = 1000  # of a draw, for checking a chain


@dataclass(frozen=True)
class Run:
    """`draws` have the names that were asked for. They and `stats` are (chains, draws, ...)."""

    draws: Mapping[str, Array]
    stats: Mapping[str, Array]
    attrs: Mapping[str, Any]


def run(
    solution: Solution,
    names: Sequence[str],
    draws: int,
    chains: int,
    rng: np.random.Generator,
    model: Any = None,
    options: Mapping[str, Any] | None = None,
    besides: Mapping[str, int] | None = None,
) -> Run:
    """`options` are those of `pm.sample`, which runs on the `model`'s parts that are left to it.

    There must also be room for the bytes a draw of `besides`, which the caller adds afterwards.
    """
    start, options, draws, chains = time.perf_counter(), options or {}, int(draws), int(chains)
    graph, sizes = solution.graph, solution.sizes
    starts = starts_by_chain(model, graph, solution.plan.shapes, options.get("initvals"), chains)
    needed = _needed_for(graph, names) if solution.latent or solution.left else set(names)
    drawn = sum(sizes.of[name] for name in _drawn(solution, needed))
    step = max(limits.CHUNK_DRAW_BYTES // max(chains * drawn, 1), 1)
    held = {name: sizes.of[name] for name in names} | dict(besides or {})
    working = _PIECE_COPIES * chains * min(step, draws) * drawn
    check_room(
        held, chains * draws, working + solution.runs_chains * chains * draws * _WATCHED_BYTES
    )

    streams, tuning_steps = [], 0
    if solution.left:
        free = [variable for variable in graph.free if variable.name in solution.left]
        kept = [v for v in free if v.name in needed] or [min(free, key=lambda v: sizes.of[v.name])]
        own = fitted_to_room(options, sizes.of, (v.name for v in kept), (v.name for v in free))
        rivals = [modes for modes in solution.rivals if modes[0].keys() <= solution.left]
        own = started_apart(own, rivals, chains)
        own["random_seed"] = rng.integers(2**30)
        piece, tuning_steps = sample_some(model, solution.plan, solution.left, kept, own)
        chains, draws = len(piece.draws[kept[0].name]), piece.length  # fewer, if interrupted
        streams.append(Stream(iter([piece])))

    shown = solution.runs_chains and bool(options.get("progressbar")) and not options.get("quiet")
    tune = _TUNE if options.get("tune") is None else options["tune"]
    request = Request(draws, chains, tune, step, shown, starts[:chains], Names(graph, model))
    record = _Record(solution, names, draws)
    with one_blas_thread():  # rounding must not depend on the number of cores
        try:
            streams += _start(solution, request, needed, rng)
            remainder = sorted(name for part, _ in solution.sampled for name in part.remainder)
            with progress(f"Sampling {', '.join(remainder)}".strip(), draws, shown) as advance:
                while record.done < draws:
                    length = min(step, draws - record.done, *(x.ready() for x in streams))
                    record.add([stream.take(length) for stream in streams], chains, length, rng)
                    advance(length)
        except KeyboardInterrupt:
            if not solution.runs_chains:
                raise
            interrupts.accept(record.done, draws)
    _review(streams, record.done, draws, options.get("compute_convergence_checks", True))

    attrs = {
        "conjmc_route": solution.route,
        "sampling_time": time.perf_counter() - start,
        "tuning_steps": tune if solution.latent or solution.mixtures else tuning_steps,
    }
    return Run(*record.finished(), attrs)


def _start(
    solution: Solution, request: Request, needed: set[str], rng: np.random.Generator
) -> list[Stream]:
    """Warm every sampler up."""
    return [
        *(collapsed.start(part, found, request, rng) for part, found in solution.sampled),
        *(gibbs.start(prepared, request, needed, rng) for prepared in solution.latent),
        *(scale_mixture.start(prepared, request, rng) for prepared in solution.mixtures),
        *(
            Stream(rejection.stream(own, request, rng))
            for own in solution.quadratures
            if own.part.graph.free  # a constant Potential is a part with nothing to draw
        ),
    ]


def _review(streams: Sequence[Stream], done: int, draws: int, check_convergence: bool) -> None:
    try:
        watched = [found for stream in streams if (found := stream.reviewed(done))]
    except Refused as refused:
        if done == draws:
            raise
        # `pm.sample` must not take over from a user who wants to stop.
        raise ValueError(f"The draws up to the interrupt cannot be used. {refused}") from None
    if watched and check_convergence:
        series, quantities = zip(*watched, strict=True)
        warn_unless_converged(np.concatenate(series), [x for some in quantities for x in some])


class _Record:
    """Completes the samplers' pieces, and stores the draws of `names`. `done` are whole."""

    def __init__(self, solution: Solution, names: Sequence[str], draws: int) -> None:
        self._solution, self._names, self._length, self.done = solution, names, draws, 0
        self._draws: dict[str, Array] = {}
        self._stats: dict[str, Array] = {}

    def add(
        self, pieces: Sequence[Piece], chains: int, length: int, rng: np.random.Generator
    ) -> None:
        graph, sizes = self._solution.graph, self._solution.sizes
        sampled = {name: end_to_end(x) for piece in pieces for name, x in piece.draws.items()}
        drawn = by_chain(self._solution.draw(rng, chains * length, sampled), chains)
        self._store(self._stats, self._pooled(pieces), self.done)
        self._store(self._draws, {n: drawn[n] for n in self._names if n in drawn}, self.done)
        if computed := [name for name in self._names if name in graph.deterministics]:
            size = chains * (sizes.peak + sum(sizes.of[name] for name in computed))
            for span in spans(length, max(limits.CHUNK_DRAW_BYTES // max(size, 1), 1)):
                given = {name: end_to_end(x[:, span]) for name, x in drawn.items()}
                count = chains * (span.stop - span.start)
                values = compute_deterministics(graph, computed, given, count)
                self._store(self._draws, by_chain(values, chains), self.done + span.start)
        self.done += length

    def finished(self) -> tuple[dict[str, Array], dict[str, Array]]:
        draws = {name: self._draws[name][:, : self.done] for name in self._names}
        return draws, {name: x[:, : self.done] for name, x in self._stats.items()}

    def _store(self, into: dict[str, Array], arrays: Mapping[str, Array], start: int) -> None:
        for name, values in arrays.items():
            chains, length, *shape = values.shape
            if length == self._length:
                into[name] = values
                continue
            if name not in into:
                into[name] = np.empty((chains, self._length, *shape), values.dtype)
            target = into[name][:, start : start + length]
            if values.nbytes > _SHARED_BYTES:  # fresh memory is slow to touch: a thread a chain
                in_chunks(lambda pair: np.copyto(*pair), list(zip(target, values, strict=True)))
            else:
                np.copyto(target, values)

    def _pooled(self, pieces: Sequence[Piece]) -> dict[str, Array]:
        """The statistics, with those of the collapsed samplers as of one."""
        solution = self._solution
        first = bool(solution.left)
        own = [piece.stats for piece in pieces[first : first + len(solution.sampled)]]
        others = [*pieces[:first], *pieces[first + len(own) :]]
        stats = {name: x for piece in others for name, x in piece.stats.items()}
        if own:
            prefix = "collapsed_" if solution.left else ""
            stats[f"{prefix}lp"] = np.sum([x["lp"] for x in own], axis=0)
            stats[f"{prefix}acceptance_rate"] = np.min([x["acceptance_rate"] for x in own], axis=0)
        return stats


def _drawn(solution: Solution, needed: set[str]) -> list[str]:
    """The free variables, but for scores that are not needed and what hangs on them."""
    scores = (prepared.part.score_names for prepared in solution.latent)
    skipped = set[str]().union(*(names for names in scores if names.isdisjoint(needed)))
    for variable in solution.plan.forward:
        if variable.parents & skipped:
            skipped.add(variable.name)
    return [variable.name for variable in solution.graph.free if variable.name not in skipped]


def _needed_for(graph: ModelGraph, names: Sequence[str]) -> set[str]:
    computed = [graph.deterministics[name] for name in names if name in graph.deterministics]
    needed = {*names, *free_ancestors(graph, computed)}
    for variable in reversed(graph.free):
        needed |= variable.parents if variable.name in needed else set()
    return needed
