"""Draws from a plan's parts chunk by chunk, and keeps only what was asked for."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conjmc import limits
from conjmc.errors import Refused
from conjmc.graph.density.forward import compute_deterministics
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.model import ModelGraph
from conjmc.graph.read.initvals import starts_by_chain
from conjmc.mcmc import interrupts
from conjmc.mcmc.convergence import warn_of_divergences, warn_unless_converged
from conjmc.mcmc.memory import check_memory
from conjmc.mcmc.naming import Names
from conjmc.mcmc.progress import progress
from conjmc.mcmc.stream import Chunk, Request, Stream, by_chain, end_to_end
from conjmc.numerics.arrays import Array, spans
from conjmc.numerics.parallel import in_chunks, one_blas_thread
from conjmc.plan import Plan
from conjmc.routes.protocol import Part

_SHARED_BYTES = 2**22
_TUNE = 200
# How the statistics of several samplers are pooled. Of any other, such as `diverging`, the largest.
_POOLS: dict[str, np.ufunc] = {"lp": np.add, "acceptance_rate": np.minimum, "step_size": np.minimum}
_CHUNK_COPIES = 5  # with the temporaries that it is made from
_MONITORED_BYTES = 1000  # of a draw, for checking a chain


@dataclass(frozen=True)
class Run:
    """A run's result. The `draws` that were asked for, and `stats`, are (chains, draws, ...)."""

    draws: Mapping[str, Array]
    stats: Mapping[str, Array]
    attrs: Mapping[str, Any]


def run(
    plan: Plan,
    names: Sequence[str],
    draws: int,
    chains: int,
    rng: np.random.Generator,
    model: Any = None,
    options: Mapping[str, Any] | None = None,
    besides: Mapping[str, int] | None = None,
) -> Run:
    """Draw the variables in `names`.

    `options` are those of `pm.sample`, which runs on the `model`'s parts that are left to it.
    There must also be memory for the bytes a draw of `besides`, which the caller adds afterwards.
    """
    start, options, draws, chains = time.perf_counter(), options or {}, int(draws), int(chains)
    graph, sizes, is_sampled = plan.graph, plan.sizes, plan.needs_sampler
    starts = starts_by_chain(model, graph, plan.context.shapes, options.get("initvals"), chains)
    needed = _needed_for(graph, names) if is_sampled else set(names)
    drawn = sum(sizes.of[name] for name in _drawn(plan, needed))
    step = max(limits.CHUNK_DRAW_BYTES // max(chains * drawn, 1), 1)
    held = {name: sizes.of[name] for name in names} | dict(besides or {})
    working = _CHUNK_COPIES * chains * min(step, draws) * drawn
    check_memory(held, chains * draws, working + is_sampled * chains * draws * _MONITORED_BYTES)

    shown = is_sampled and bool(options.get("progressbar")) and not options.get("quiet")
    tune = _TUNE if options.get("tune") is None else options["tune"]
    request = Request(
        draws, chains, tune, step, shown, starts, Names(graph, model), needed, sizes.of, options
    )
    # A constant Potential or likelihood is a part with nothing to draw.
    free = {variable.name for variable in graph.free}
    parts, streams = [part for part in reversed(plan.parts) if part.names & free], []
    if plan.fallback in parts:  # it has its own threads, and an interrupt leaves it fewer draws
        streams.append(parts[0].stream(request, rng))
        chains, draws = next(iter(streams[0].peek().draws.values())).shape[:2]
        request = replace(request, draws=draws, chains=chains, starts=starts[:chains])
    # `nuts={"target_accept": ...}` is PyMC's other spelling.
    request = replace(request, options={**(options.get("nuts") or {}), **options})

    record = _Record(plan, parts, names, draws)
    with one_blas_thread():  # rounding must not depend on the number of cores
        try:
            streams += [part.stream(request, rng) for part in parts[len(streams) :]]
            with progress("Sampling", draws, shown) as advance:
                while record.done < draws:
                    length = min(step, draws - record.done, *(x.peek().length for x in streams))
                    record.add([stream.take(length) for stream in streams], chains, length, rng)
                    advance(length)
        except KeyboardInterrupt:
            if not is_sampled:
                raise
            interrupts.accept(record.done, draws)
    _review(streams, record, draws, options.get("compute_convergence_checks", True))

    attrs = {
        "conjmc_route": plan.route,
        "sampling_time": time.perf_counter() - start,
        "tuning_steps": max((stream.tuning_steps for stream in streams), default=0),
    }
    return Run(*record.finished(), attrs)


def _review(
    streams: Sequence[Stream], record: "_Record", draws: int, check_convergence: bool
) -> None:
    try:
        monitored = [found for stream in streams if (found := stream.reviewed(record.done))]
    except Refused as refused:
        if record.done == draws:
            raise
        # `pm.sample` must not take over from a user who wants to stop.
        raise ValueError(f"The draws up to the interrupt cannot be used. {refused}") from None
    if monitored and check_convergence:
        warn_of_divergences(sum(stream.divergences for stream in streams))
        series, stored = np.concatenate([x for x, _ in monitored]), record.finished()[0]
        quantities = [quantity for _, some in monitored for quantity in some]
        # A sampler may hold a scale's log, but the warning must agree with `az.summary`.
        for index, quantity in enumerate(quantities):
            if quantity.element and quantity.element[0] in stored:
                name, position = quantity.element
                element = np.unravel_index(position, stored[name].shape[2:])
                series[index] = np.moveaxis(stored[name], (0, 1), (-2, -1))[element]
        warn_unless_converged(series, quantities)


class _Record:
    """Completes the samplers' chunks, and stores the draws of `names`. `done` are whole."""

    def __init__(self, plan: Plan, parts: Sequence[Part], names: Sequence[str], draws: int) -> None:
        self._parts = parts
        self._plan, self._names, self._length, self.done = plan, names, draws, 0
        self._draws: dict[str, Array] = {}
        self._stats: dict[str, Array] = {}

    def add(
        self, chunks: Sequence[Chunk], chains: int, length: int, rng: np.random.Generator
    ) -> None:
        graph, sizes = self._plan.graph, self._plan.sizes
        sampled = {name: end_to_end(x) for chunk in chunks for name, x in chunk.draws.items()}
        drawn = by_chain(self._plan.completed(sampled, rng, chains * length), chains)
        self._store(self._stats, self._pooled(chunks), self.done)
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

    def _pooled(self, chunks: Sequence[Chunk]) -> dict[str, Array]:
        """The statistics of all the samplers, as of one. PyMC's keep their names."""
        stats: dict[str, Array] = {}
        for part, chunk in zip(self._parts, chunks, strict=True):
            is_beside_pymc = self._plan.fallback in self._parts and part is not self._plan.fallback
            for name, values in chunk.stats.items():
                pool = _POOLS.get(name, np.maximum)
                key = f"{part.route}_{name}" if is_beside_pymc and name in _POOLS else name
                stats[key] = pool(stats[key], values) if key in stats else values
        return stats


def _drawn(plan: Plan, needed: set[str]) -> list[str]:
    """The free variables, but for those that parts need not draw, and what hangs on them."""
    optional = (part.on_demand for part in plan.parts)
    skipped = set[str]().union(*(names for names in optional if names.isdisjoint(needed)))
    for variable in plan.forward:
        if variable.parents & skipped:
            skipped.add(variable.name)
    return [variable.name for variable in plan.graph.free if variable.name not in skipped]


def _needed_for(graph: ModelGraph, names: Sequence[str]) -> set[str]:
    computed = [graph.deterministics[name] for name in names if name in graph.deterministics]
    needed = {*names, *free_ancestors(graph, computed)}
    for variable in reversed(graph.free):
        needed |= variable.parents if variable.name in needed else set()
    return needed
