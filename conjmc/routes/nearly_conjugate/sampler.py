"""Continues the short chains of the warm-up, and puts several end to end as each chain."""

import math
from collections.abc import Set

import numpy as np

from conjmc import limits
from conjmc.errors import numerical_refusal
from conjmc.mcmc.convergence import Quantity
from conjmc.mcmc.driver import Chains
from conjmc.mcmc.stream import Chunk, Request, Stream
from conjmc.numerics.arrays import Array
from conjmc.routes.nearly_conjugate.guide import PoorGuide
from conjmc.routes.nearly_conjugate.kernel import State
from conjmc.routes.nearly_conjugate.sticking import require_free
from conjmc.routes.nearly_conjugate.warm_up import POINTS, Tuned, is_cheap, record, variables

_BRANCH_DRAWS = 60
_SHOWN = ("lp", "acceptance_rate")


def start(tuned: Tuned, names: Set[str], request: Request, rng: np.random.Generator) -> Stream:
    kernel, joint = tuned.kernel, tuned.kernel.guide.joint
    # Long paths overshoot, so neighbouring draws offset each other, and thinning gains less.
    time_left = 3.0 if joint.is_bilinear else 1.5 if is_cheap(joint) else 2.2
    thin = max(round(tuned.time / time_left), 1)
    warm = sum(len(state.logp) for state in tuned.groups)
    branches = max(min(warm // request.chains, request.draws // _BRANCH_DRAWS), 1)
    groups, counts = [], np.array_split(np.arange(branches * request.chains), len(tuned.groups))
    for state, count in zip(tuned.groups, map(len, counts), strict=True):
        if count:
            at = np.arange(count) % len(state.logp)
            taken = State.at(kernel.guide, state.hyper.take(at), state.u.take(at, axis=1))
            groups.append(kernel.init(taken, rng))
    work = joint.work * (kernel.steps + 2) + joint.factor_work * bool(joint.dimension)
    steps = int(10 * limits.CHUNK_COLLAPSED_WORK // (work * branches * request.chains))
    steps = min(max(steps, 1), limits.CHUNK_SWEEPS)
    chains = Chains(kernel, groups, rng, steps, thin=thin, branches=branches)
    if request.chains > warm:  # some share a start
        chains.advance(tuned.steps)
    coordinates, seen = joint.marginal.coordinates, list[Chunk]()
    elements = [x for x in tuned.slowest if x[0] not in {a.variable.name for a in coordinates.axes}]
    shapes = {}

    def finish(chunk: Chunk) -> Chunk:
        drawn, points = variables(joint, chunk), chunk.draws[POINTS]
        seen.append(Chunk({POINTS: points}, chunk.stats))
        shapes.update({name: x.shape[2:] for name, x in drawn.items()})
        series = [
            np.moveaxis(drawn[name], (0, 1), (-2, -1))[np.unravel_index(place, shapes[name])]
            for name, place in elements
        ]
        stats = {name: chunk.stats[name] for name in _SHOWN}
        return Chunk(drawn, stats, np.dstack([points, *series]))

    def review(series: Array) -> tuple[Array, list[Quantity]]:
        try:
            require_free(joint, Chunk.joined(seen, axis=1), tuned.time)
        except PoorGuide as poor:
            raise numerical_refusal(names, str(poor)) from None
        quantities = [request.names.at(name, shapes[name], place) for name, place in elements]
        return series, [*request.names.coordinates(coordinates), *quantities]

    chunks = chains.chunks(request.draws, record, request.step)
    return Stream(map(finish, chunks), review, math.ceil(tuned.steps / thin))
