"""The `mixture` route."""

import functools
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Self

import numpy as np

from conjmc import limits
from conjmc.eliminate.marginal import Marginal
from conjmc.eliminate.remainder import all_shapes
from conjmc.errors import Kind, Refused, quoted
from conjmc.families.priors import IMPROPER_PRIORS
from conjmc.graph.model import ModelGraph
from conjmc.mcmc.importance import Estimate
from conjmc.mcmc.stream import Request, Stream
from conjmc.numerics.arrays import Shape
from conjmc.routes.affordable import require_affordable
from conjmc.routes.component import Component
from conjmc.routes.mixture import identified, sampler
from conjmc.routes.mixture.choice import suits, was_left_to_quadrature
from conjmc.routes.mixture.labelled import LabelledPart
from conjmc.routes.mixture.model import Mixture, prepare, read_sweep
from conjmc.routes.mixture.read.labels import Labels, read_labels, without_order
from conjmc.routes.mixture.summed import SummedPart
from conjmc.routes.mixture.sweep import MixtureSweep


@dataclass(frozen=True)
class MixturePart(LabelledPart):
    route = "mixture"
    summary = "the hidden labels and the components are drawn in turn, each given the others"

    component: Component
    shapes: Mapping[str, Shape]
    labels: Labels
    ordered: Sequence[str]
    sweep: MixtureSweep

    @classmethod
    def match(cls, component: Component) -> Self | None:
        return cls.of(component) if suits(component, cls.route) else None

    @classmethod
    def of(cls, component: Component) -> Self | None:
        graph, ordered = without_order(component.graph)
        if flat := [variable.name for variable in graph.free if variable.kind in IMPROPER_PRIORS]:
            reason = (
                f"The prior of {quoted(flat)} is flat, so an empty component's posterior may be too"
            )
            raise Refused(flat, reason, kind=Kind.IMPROPER)
        shapes = all_shapes(graph, component.context.shapes)
        labels = read_labels(graph, shapes)
        if labels.penalties:
            reason = f"A Potential depends on the labels {quoted(labels.explicit)}"
            raise Refused(labels.explicit, reason, kind=Kind.UNSUPPORTED)
        if not labels.rest.free:
            return None
        sweep = read_sweep(labels, shapes)
        parameters, is_demanded = sweep.parameters, component.context.demanded == cls.route
        # With covariates under a link, each evaluation of the remainder takes all the rows.
        is_by_row = parameters.reading.tape.count > labels.count / 2 + 10 * parameters.layout.size
        is_small = parameters.layout.size <= limits.MAX_COLLAPSED
        if is_by_row and not is_demanded:
            if is_small:
                return None
            _require_affordable(graph, parameters.marginal)
        return cls(component, shapes, labels, ordered, sweep)

    @functools.cached_property
    def mixture(self) -> Mixture:
        with np.errstate(all="ignore"):
            return prepare(self.component.graph, self.labels, self.sweep, self.ordered, self.shapes)

    def check(self) -> None:
        _ = self.mixture

    def _method_of(self, name: str) -> str:
        reading = self.sweep.parameters.reading
        if name in self.labels.explicit:
            return "hidden labels, which are independent given the rest."
        if name in reading.families or name in reading.gaussians:
            return "conjugate given the labels and the rest."
        return "Metropolis steps, given the sums of each component's rows."

    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        return sampler.start(self.mixture, request, rng)

    def log_evidence(self, rng: np.random.Generator) -> Estimate:
        if (summed := SummedPart.of(self.component)) is None:
            return super().log_evidence(rng)
        summed.check()
        return summed.log_evidence(rng)

    @property
    def conjugate(self) -> Set[str]:
        return self.names

    @functools.cached_property
    def labellings(self) -> identified.Identified:
        own, work = self.mixture, len(self.sweep.parameters.kind)
        return identified.Identified(
            self.labels, own.layout, own.symmetries, own.likely, own.logits, work
        )


class LateMixturePart(MixturePart):
    """A mixture of so few unknowns that quadrature came first, and then failed."""

    @classmethod
    def match(cls, component: Component) -> Self | None:
        return cls.of(component) if was_left_to_quadrature(component) else None


def _require_affordable(graph: ModelGraph, marginal: Marginal) -> None:
    """The remainder's gradients come from differences, so each takes a pass for each unknown."""
    work = limits.MARGINAL_EVALUATIONS * marginal.dimension * marginal.work
    names = [axis.variable.name for axis in marginal.coordinates.axes]
    require_affordable(graph, work, names, "Moving {} given the labels")
