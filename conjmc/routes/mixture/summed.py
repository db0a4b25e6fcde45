"""A small model whose labels are summed out, for the collapsed sampler, and then drawn back.

It takes components of any likelihood, and covariates under any link.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Self

import numpy as np
import pytensor.tensor as pt
import scipy
from pytensor.graph.replace import graph_replace

from conjmc.eliminate.marginal import Marginal
from conjmc.eliminate.remainder import all_shapes
from conjmc.errors import Refused, numerical_refusal
from conjmc.graph.density.logp import own_logp
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.evaluate.program import Program
from conjmc.graph.model import ModelGraph, Potential, Variable
from conjmc.graph.walk import Symbol
from conjmc.mcmc.importance import Estimate
from conjmc.mcmc.kernels.metropolis import accepts
from conjmc.mcmc.stream import Chunk, Request, Stream, by_chain, end_to_end
from conjmc.numerics.arrays import Array, compact
from conjmc.routes.collapsed.small import SmallPart
from conjmc.routes.component import Component
from conjmc.routes.mixture import identified, symmetry
from conjmc.routes.mixture.checking import INVALID, check_density
from conjmc.routes.mixture.choice import suits
from conjmc.routes.mixture.labelled import LabelledPart
from conjmc.routes.mixture.labelling import draw_labels
from conjmc.routes.mixture.parameters import Layout
from conjmc.routes.mixture.read.labels import Labels, Penalty, read_labels
from conjmc.routes.mixture.read.owners import NO_ONE

_SUMMED = "the sum over the labels"
_REACHES = np.linspace(0, 4, 24)[:, None]  # in standard deviations


@dataclass(frozen=True)
class SummedPart(LabelledPart):
    """`logits` is (component, label). `fixed` is the density of the rows that have no label."""

    route = "collapsed"
    summary = "the hidden labels are summed out, and a sampler proposes the rest all at once"

    component: Component
    labels: Labels
    logits: Symbol
    fixed: Symbol
    small: SmallPart

    @classmethod
    def match(cls, component: Component) -> Self | None:
        return cls.of(component) if suits(component, cls.route) else None

    @classmethod
    def of(cls, component: Component) -> Self | None:
        graph, context = component.graph, component.context
        try:
            labels = read_labels(graph, all_shapes(graph, context.shapes))
            logits, fixed = _logits(labels)
        except (Refused, NotImplementedError):  # the route before has said why
            return None
        parents = frozenset[str]().union(*(case.variable.parents for case in labels.cases))
        parents |= free_ancestors(graph, [x.symbol for x in labels.penalties])
        total = Potential(pt.logsumexp(logits, axis=0).sum() + fixed, parents)
        rest = dataclasses.replace(
            labels.rest, potentials={**labels.rest.potentials, _SUMMED: total}
        )
        names = frozenset([*rest.variables, *rest.potentials])
        small = SmallPart.match(Component(context, names, rewritten=rest)) if rest.free else None
        return cls(component, labels, logits, fixed, small) if small else None

    def check(self) -> None:
        self.small.check()
        state = self._marginal.at(self._near_mode)
        logits, _ = self._run(self._values)
        rest = state.log_density - state.log_jacobian - np.logaddexp.reduce(logits).sum(0)
        check_density(self.component.graph, self.labels, state.values, rest, logits)
        if self.labels.explicit and self._is_invalid_nearby():
            raise numerical_refusal(self._layout.shapes, INVALID)

    def _method_of(self, name: str) -> str:
        is_label = name in self.labels.explicit
        return "hidden labels, summed out and drawn back." if is_label else "MCMC."

    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        with_labels = not request.needed.isdisjoint(self.labels.explicit)
        size = self.labels.count * self.labels.components

        @np.errstate(all="ignore")
        def finish(chunk: Chunk) -> Chunk:
            values = self._layout.joined({k: end_to_end(x) for k, x in chunk.draws.items()})
            spans = list(self._marginal.chunks(values.shape[1], size))
            if self.labellings.symmetries:
                values = np.hstack([self._shuffled(values[:, x], rng) for x in spans])
            drawn = self._layout.split(values)
            if with_labels:
                labels = np.hstack([draw_labels(self._run(values[:, x])[0], rng) for x in spans])
                drawn |= {
                    k: labels.T[:, x].astype(np.int64) for k, x in self.labels.explicit.items()
                }
            return dataclasses.replace(chunk, draws=by_chain(drawn, request.chains))

        return self.small.stream(request, rng).map(finish)

    def log_evidence(self, rng: np.random.Generator) -> Estimate:
        return self.small.log_evidence(rng)

    def _is_invalid_nearby(self) -> bool:
        """Whether a component loses all its rows at once, within reach of the mode."""
        mode = self.small.found.modes[0]
        scores = _REACHES * np.random.default_rng(0).standard_normal(
            (len(_REACHES), len(mode.centre))
        )
        values = self._marginal.at(mode.centre + scores @ mode.root.T).values
        logits, log_prior = self._run(self._layout.joined(values))
        has_rows = np.isfinite(logits).any(1)
        return bool(np.any(has_rows[:, :1] & ~has_rows & np.isfinite(log_prior)))

    def _shuffled(self, values: Array, rng: np.random.Generator) -> Array:
        """A Metropolis step, as a symmetry that held where it was tried may fail elsewhere."""
        proposed = values
        for action in self.labellings.symmetries:
            proposed = action.shuffled(proposed, rng)
        before, after = (
            log_prior + scipy.special.logsumexp(logits, axis=0).sum(0)
            for logits, log_prior in map(self._run, (values, proposed))
        )
        return np.where(accepts(after - before, rng), proposed, values)

    @property
    def _marginal(self) -> Marginal:
        return self.small.marginalised.cases[0].marginal

    @functools.cached_property
    def _layout(self) -> Layout:
        return Layout(self.labels.rest, all_shapes(self.labels.rest, self.component.context.shapes))

    @functools.cached_property
    def _near_mode(self) -> Array:
        mode = self.small.found.modes[0]
        scores = np.random.default_rng(0).standard_normal((8, len(mode.centre))) / 2
        points = np.vstack([mode.centre + scores @ mode.root.T, mode.centre])
        return np.asarray(points[np.isfinite(self._marginal.log_density(points))][:2])

    @functools.cached_property
    def _values(self) -> Array:
        return self._layout.joined(self._marginal.at(self._near_mode).values)

    @functools.cached_property
    def _program(self) -> Program:
        """The logits and all the other terms, from the variables' values."""
        graph = self.labels.rest
        terms = [self.fixed, *(potential.symbol.sum() for potential in graph.potentials.values())]
        terms += [_logp(graph, variable).sum() for variable in graph.variables.values()]
        trial = {graph.variables[k].symbol: x for k, x in self._layout.split(self._values).items()}
        return Program(trial, [self.logits, pt.add(0.0, *terms)], graph.data, graph.observations)

    def _run(self, values: Array) -> tuple[Array, Array]:
        """The logits, with the chains last, and the log prior."""
        logits, log_prior = self._program(
            list(self._layout.split(values).values()), values.shape[1]
        )
        return np.ascontiguousarray(np.moveaxis(logits, 0, -1)), log_prior

    @functools.cached_property
    @np.errstate(all="ignore")
    def labellings(self) -> identified.Identified:
        """A trade must leave each component's logits to the other, as weights and all move."""
        labels, layout, values, sets = self.labels, self._layout, self._values, []
        if not any(variable.obstacle for variable in labels.rest.free):
            actions = symmetry.find_actions(labels, layout, lambda x: self._run(x)[0], values)
            sets = [
                x for y in actions for x in symmetry.alike(y, lambda x: self._run(x)[1], values)
            ]

        def logits(x: Array, rows: Array | None) -> Array:
            return self._run(x)[0][:, slice(None) if rows is None else rows]

        return identified.Identified(labels, layout, sets, values, logits, self._program.peak)


def _logp(graph: ModelGraph, variable: Variable) -> Symbol:
    term, aliases = own_logp(graph, variable)
    # Unless it is named, a parent that shares an input with the term, such as a dim, is copied.
    kept = {symbol: symbol for symbol in graph.symbols}
    for _ in range(2):  # an alias may stand for an expression in others
        term = graph_replace(term, kept | aliases, strict=False)
    return term


def _logits(labels: Labels) -> tuple[Symbol, Symbol]:
    rows = [pt.zeros(labels.count + 1) for _ in range(labels.components)]
    cases = (Penalty(_logp(labels.rest, x.variable), x.value, x.owners) for x in labels.cases)
    for case in (x for x in (*cases, *labels.penalties) if x.owners.size):
        term, owners = case.symbol, compact(case.owners)
        repeated = [axis for axis, n in enumerate(owners.shape) if n < case.owners.shape[axis]]
        term = term.sum(repeated, keepdims=True).ravel() if repeated else term.ravel()
        first, owners = int(owners.flat[0]), owners.ravel()
        is_run = first != NO_ONE and np.array_equal(owners, first + np.arange(len(owners)))
        rows[case.value] = rows[case.value][
            slice(first, first + len(owners)) if is_run else owners
        ].inc(term)
    fixed = rows[0][NO_ONE]
    return pt.stack([row[:NO_ONE] for row in rows]), fixed
