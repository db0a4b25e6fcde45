"""The `gibbs` route for crossed effects."""

import contextlib
import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from conjmc import limits
from conjmc.eliminate import guard
from conjmc.errors import Refused, numerical_refusal, quoted
from conjmc.gaussian.cholesky import TooLarge
from conjmc.mcmc.convergence import Quantity
from conjmc.mcmc.driver import Chains
from conjmc.mcmc.stream import Chunk, Request, Stream, by_chain, end_to_end
from conjmc.numerics.arrays import Array
from conjmc.routes.component import Component
from conjmc.routes.crossed.kernel import State
from conjmc.routes.crossed.model import Crossed, read
from conjmc.routes.crossed.starts import Unsuited
from conjmc.routes.crossed.warm_up import Tuned, warm_up
from conjmc.routes.protocol import Part

_TIME_LEFT = 2.0  # the autocorrelation time, in draws, that thinning aims at
_BATCH_WORK = 1e7  # of a sweep of all the chains, beyond which NumPy's overhead is no matter


@dataclass(frozen=True)
class CrossedPart(Part):
    """Only for draws: an evidence or a `Posterior` needs all the effects integrated out."""

    route = "gibbs"
    summary = "each large factor is drawn in turn, with its scales and the shared effects"

    component: Component
    model: Crossed

    @classmethod
    def match(cls, component: Component) -> Self | None:
        context = component.context
        if context.is_for_draws and context.demanded in (None, cls.route):
            with contextlib.suppress(Refused, TooLarge):  # later routes give the cause
                model = read(component.graph, context.shapes)
                return cls(component, model) if model else None
        return None

    def check(self) -> None:
        """Bayes' rule at a draw of each block: the marginal times the block's conditional."""
        model, state = self.model, self._tuned.state.take(slice(1))
        rng, log_jacobian = np.random.default_rng(0), model.marginal.at(state.points).log_jacobian
        for block in model.blocks:
            logp, conditional = model.at(block, block.hold(state.x), state.points[None])
            picked, x = conditional.pick(), state.x.copy()
            noise = rng.standard_normal((1, block.noise_size))
            x[:, block.unknowns] = block.colour(picked, noise)
            logp = logp[0] - log_jacobian + block.log_density(picked, noise)
            point = {name: v[0, ...] for name, v in model.variables(x, state.points).items()}
            guard.check_joint(
                self.component.graph,
                point,
                logp[0] - model.group.log_jacobian,
                f"The density of {quoted(point)}",
                64 * picked.rounding[0],
            )

    def describe(self, name: str) -> str:
        if name in self.model.group.forms:
            return "Gibbs sweeps, which draw each large factor jointly with the shared effects."
        return "MCMC, with one large factor and the shared effects integrated out."

    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        model, tuned = self.model, self._tuned
        thin, work = max(round(tuned.time / _TIME_LEFT), 1), request.chains * model.work
        warm = len(tuned.state.x)
        state = tuned.state.take(np.arange(request.chains) % warm)
        steps = int(np.clip(limits.CHUNK_COLLAPSED_WORK // work, 1, limits.CHUNK_SWEEPS))
        chains = Chains(tuned.kernel, [state], rng, steps, thin=thin)
        if request.chains > warm:  # some share a start
            chains.advance(tuned.sweeps)
        chains.branch(request.draws, tuned.sweeps, tuned.time, int(_BATCH_WORK // work))
        if request.chains > 1:
            chains.halve()
        elements = self._monitored()

        def finish(chunk: Chunk) -> Chunk:
            x, points = chunk.draws["x"], chunk.draws["points"]
            drawn = by_chain(model.variables(end_to_end(x), end_to_end(points)), request.chains)
            series = [drawn[name].reshape(*x.shape[:2], -1)[..., at] for name, at in elements]
            return Chunk(drawn, chunk.stats, np.dstack([points, *series]))

        def review(series: Array) -> tuple[Array, list[Quantity]]:
            forms, names = model.group.forms, request.names
            effects = [names.at(name, forms[name].shape, at) for name, at in elements]
            return series, [*names.coordinates(model.marginal.coordinates), *effects]

        chunks = chains.chunks(request.draws, _record, request.step)
        return Stream(map(finish, chunks), review, math.ceil(tuned.sweeps / thin))

    @functools.cached_property
    def _tuned(self) -> Tuned:
        context, names = self.component.context, {v.name for v in self.component.graph.free}
        try:
            with np.errstate(all="ignore"):
                return warm_up(self.model, context.starts, context.search_rng)
        except Unsuited as unsuited:
            raise numerical_refusal(names, str(unsuited)) from None

    def _monitored(self) -> list[tuple[str, int]]:
        """The element of each variable that moves most along the direction that mixes worst."""
        moved = self.model.effects(self._tuned.slowest[None])
        return [(name, int(np.abs(x).argmax())) for name, x in moved.items() if x.size]


def _record(state: State) -> dict[str, Array]:
    return {"x": state.x, "points": state.points}
