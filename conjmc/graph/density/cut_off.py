"""Finds a prior that reaches values which are invalid for a child, as a Normal does for a scale.

PyMC gives them no density, so the evidence would lack their share. That share is estimated from a
fixed set of the prior's draws, and so does not depend on the observations or the user's seed.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Set

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, walk

from conjmc import limits
from conjmc.errors import FAILURES, quoted
from conjmc.graph.density.forward import can_draw
from conjmc.graph.density.variable import Density
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.evaluate.batched import Batch, batch_evaluator, per_draw
from conjmc.graph.evaluate.program import Program
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array, spans

_MOST_SHARE = 1e-4
_DRAWS, _FEWEST_DRAWS, _EXTREMES = 2**15, 256, 40
_MOST_DRAWN = 64  # elements of a variable
_TINY = 1e-100


def why_cut_off(
    graph: ModelGraph,
    remainder: Set[str],
    point: Mapping[str, Array],
    draw_carried: Callable[[Set[str], int], Mapping[str, Array]] | None = None,
) -> str:
    """Why part of the remainder's prior has no density; empty if that part is negligible.

    `point` is a valid one. `draw_carried` draws variables of a carried posterior. Without it,
    their old priors are used.
    """
    rng, draws = np.random.default_rng(0), dict[str, Array]()
    point, drawn = {v.name: point[v.name] for v in graph.free}, set(remainder)
    for variable in reversed(graph.free):
        if variable.name in drawn:
            drawn |= {name for name in variable.parents if point[name].size <= _MOST_DRAWN}
    size = sum(point[name].size for name in drawn)
    count = int(np.clip(limits.CHUNK_FORWARD // max(size, 1), _FEWEST_DRAWS, _DRAWS))
    if draw_carried:
        draws |= draw_carried(drawn & graph.carried.names, count)
    for variable in graph.variables.values():
        varying = variable.name not in graph.carried.names and variable.parents & draws.keys()
        for holds, leaves, text in _conditions(graph, variable) if varying else ():
            names = free_ancestors(graph, leaves.values()) & draws.keys()
            if not names:
                continue
            used = {name: draws[name] for name in sorted(names)}
            with np.errstate(all="ignore"), contextlib.suppress(NotImplementedError, *FAILURES):
                broken = _Condition(graph, holds, leaves, used, point).broken_draws()
                if broken.mean() > _MOST_SHARE:
                    return (
                        f"about {100 * broken.mean():.2g}% of the prior of {quoted(used)} has no "
                        f"density, as `{variable.name}` needs {text}. Keep the prior to valid "
                        "values, as with `pm.Truncated`"
                    )
                if broken.any():
                    draws = {name: x[~broken] for name, x in draws.items()}
                    count -= int(broken.sum())
        if variable.name in drawn and variable.name not in draws:
            batches = {name: Batch(x) for name, x in draws.items()}
            draws |= _draw(graph, variable, {**point, **batches}, count, rng)
    return ""


def _conditions(
    graph: ModelGraph, variable: Variable
) -> Iterator[tuple[Symbol, dict[Symbol, Symbol], str]]:
    """PyMC's parameter checks, with a jitter so that no covariance fails by rounding alone."""
    if variable.node is None or (variable.support_ndim and not variable.distribution):
        return
    cov: Symbol = variable.parameters.get("cov")
    for holds, leaves, text in Density(variable, graph).conditions:
        jittered = {k: x * (1 + 1e-9 * pt.eye(x.shape[-1])) for k, x in leaves.items() if x is cov}
        yield holds, leaves | jittered, text


def _draw(
    graph: ModelGraph,
    variable: Variable,
    given: Mapping[str, Array | Batch],
    count: int,
    rng: np.random.Generator,
) -> dict[str, Array]:
    """Draw the variable if possible. Draws that underflow or overflow are brought into range."""
    known = graph.known({name: x for name, x in given.items() if name != variable.name})
    with np.errstate(all="ignore"), contextlib.suppress(NotImplementedError, *FAILURES):
        if can_draw(variable, graph):
            evaluate = batch_evaluator(known, count, rng, graph.observations)
            x = per_draw(evaluate([variable.distributed])[0], count)
            inside = np.where((x >= 0) & (x < _TINY), _TINY, x).clip(-1 / _TINY, 1 / _TINY)
            return {variable.name: x if variable.discrete else inside}
    return {}


class _Condition:
    """One of PyMC's conditions on a variable's parameters, at draws of some of its parents."""

    def __init__(
        self,
        graph: ModelGraph,
        holds: Symbol,
        leaves: Mapping[Symbol, Symbol],
        draws: Mapping[str, Array],
        point: Mapping[str, Array],
    ) -> None:
        def expand(symbol: Symbol) -> Sequence[Symbol]:
            is_logical = symbol.owner and symbol.dtype == "bool" and symbol not in leaves
            return symbol.owner.inputs if is_logical else ()

        self._holds, self._draws = holds, list(draws.values())
        self._operands = [
            x
            for x in walk([holds], expand)
            if not expand(x) and not leaves.keys().isdisjoint(ancestors([x]))
        ]
        inputs = {graph.variables[name].symbol: x[:1] for name, x in draws.items()}
        aliases = {**graph.observations, **{k: x for k, x in leaves.items() if k is not x}}
        self._program = Program(inputs, self._operands, graph.known(point), aliases)
        self._step = max(limits.CHUNK_POINTS // self._program.peak, 1)

    def broken_draws(self) -> Array:
        """Which draws fail. A parameter may be as long as the data, so extremes are tried first."""
        count = len(self._draws[0])
        if count > self._step:
            order = np.hstack([x.reshape(count, -1) for x in self._draws]).argsort(0)
            each = np.clip(self._step // (3 * order.shape[1]), 1, _EXTREMES)
            trial = np.union1d([order[:each], order[-each:]], np.arange(each))
            if not any(self._broken(trial[x]).any() for x in spans(len(trial), self._step)):
                return np.zeros(count, dtype=bool)
        return np.concatenate([self._broken(rows) for rows in spans(count, self._step)])

    def _broken(self, rows: Array | slice) -> Array:
        """Which of these draws fail, other than by rounding to 0 or by overflow."""
        inputs = [x[rows] for x in self._draws]
        count = len(inputs[0])
        run = self._program.run(inputs, count)
        broken = np.ones(count, dtype=bool)
        for values in (run.outputs, (np.where(x == 0, _TINY, x) for x in run.outputs)):
            if broken.any():
                known = dict(zip(self._operands, map(Batch, values), strict=True))
                [holds] = batch_evaluator(known, count)([self._holds])
                broken &= ~per_draw(holds, count).reshape(count, -1).all(1)
        for overflowed in run.overflowed:
            broken &= True if overflowed is None else ~overflowed
        return broken
