"""Draws every free variable of a solved model, running a sampler where one is needed."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conjmc.arrays import Array
from conjmc.graph.model import ModelGraph
from conjmc.graph.products import free_ancestors
from conjmc.solvers import collapsed, gibbs, scale_mixture
from conjmc.solvers.fallback import sample_some
from conjmc.solvers.solution import Solution

_TUNE = 200


@dataclass(frozen=True)
class Run:
    """`draws` hold chain after chain; `stats` have the `shape` (chains, draws)."""

    shape: tuple[int, int]
    draws: Mapping[str, Array]
    stats: Mapping[str, Array]
    attrs: Mapping[str, Any]


def run(
    solution: Solution,
    draws: int,
    chains: int,
    rng: np.random.Generator,
    model: Any = None,
    options: Mapping[str, Any] | None = None,
    names: Sequence[str] = (),
) -> Run:
    """`options` are those of `pm.sample`, which runs on the `model`'s parts that are left to it.

    The scores of a factor model are drawn only if the variables in `names` need them.
    """
    start, options = time.perf_counter(), options or {}
    sampled: dict[str, Array] = {}
    stats: dict[str, Array] = {}
    tuning_steps = 0
    if solution.left:
        tree = sample_some(model, solution.left, {**options, "random_seed": rng.integers(2**30)})
        posterior = tree["posterior"]
        chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]  # fewer, if interrupted
        for variable in (v for v in solution.graph.free if v.name in solution.left):
            values = posterior[variable.name].to_numpy()
            values = values.reshape(chains * draws, *values.shape[2:])
            sampled[variable.name] = values.transpose(0, *(np.argsort(variable.axes) + 1))
        stats = {str(name): x.to_numpy() for name, x in tree["sample_stats"].data_vars.items()}
        tuning_steps = posterior.attrs["tuning_steps"]

    shown = bool(options.get("progressbar")) and not options.get("quiet")
    parts = [
        collapsed.sample(part, modes, draws, chains, rng, shown) for part, modes in solution.sampled
    ]
    for part in parts:
        sampled |= part.draws
    if parts:
        own = {
            "lp": np.sum([p.stats["lp"] for p in parts], axis=0),
            "acceptance_rate": np.min([p.stats["acceptance_rate"] for p in parts], axis=0),
        }
        stats |= {f"collapsed_{name}" if solution.left else name: x for name, x in own.items()}

    tune = _TUNE if options.get("tune") is None else options["tune"]
    wanted = _needed_for(solution.graph, names) if solution.latent else set()
    for result in (
        *(gibbs.sample(x, draws, chains, tune, wanted, rng, shown) for x in solution.latent),
        *(scale_mixture.sample(x, draws, chains, tune, rng, shown) for x in solution.mixtures),
    ):
        sampled, stats, tuning_steps = sampled | result.draws, stats | result.stats, tune

    everything = solution.draw(rng, chains * draws, sampled)
    attrs = {
        "conjmc_route": solution.route,
        "sampling_time": time.perf_counter() - start,
        "tuning_steps": tuning_steps,
    }
    return Run((chains, draws), everything, stats, attrs)


def _needed_for(graph: ModelGraph, names: Sequence[str]) -> set[str]:
    computed = [graph.deterministics[name] for name in names if name in graph.deterministics]
    needed = {*names, *free_ancestors(graph, computed)}
    for variable in reversed(graph.free):
        needed |= variable.parents if variable.name in needed else set()
    return needed
