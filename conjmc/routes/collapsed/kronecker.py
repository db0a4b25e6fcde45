"""A Gaussian process on a grid, under Normal noise: it is integrated out one axis at a time."""

import dataclasses
import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters

from conjmc import limits
from conjmc.eliminate import guard
from conjmc.eliminate.marginal import Marginal
from conjmc.eliminate.remainder import all_shapes
from conjmc.errors import quoted
from conjmc.gaussian import kronecker
from conjmc.graph.density.coordinates import Coordinates, can_remain
from conjmc.graph.dependence import free_ancestors
from conjmc.graph.distributions import distribution_of
from conjmc.graph.evaluate.batched import Batch, batch_evaluator, per_draw
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.read.kronecker import Kronecker, read_kronecker
from conjmc.mcmc.stream import Chunk, Request, Stream, by_chain, end_to_end
from conjmc.numerics.arrays import Array, Shape
from conjmc.routes.collapsed.small import SmallPart
from conjmc.routes.component import Component
from conjmc.routes.protocol import Part


@dataclass(frozen=True)
class KroneckerPart(Part):
    """Only for draws. Without the standard normals `z`, the data `y` is `KroneckerNormal`."""

    route = "collapsed"
    summary = "a process on a grid is integrated out, and a sampler proposes the rest all at once"

    component: Component
    z: Variable
    shape: Shape
    y: Variable
    product: Kronecker
    small: SmallPart

    @classmethod
    def match(cls, component: Component) -> Self | None:
        graph, context = component.graph, component.context
        if not context.is_for_draws or context.demanded not in (None, cls.route):
            return None
        for z in graph.free:
            if (y := _only_outcome(graph, z)) is None:
                continue
            shapes = all_shapes(graph, context.shapes)
            size, others = math.prod(shapes[z.name]), [v for v in graph.free if v is not z]
            count = sum(math.prod(shapes[v.name]) for v in others)
            if (
                size < limits.MIN_KRONECKER_CELLS
                or size != graph.observed_value(y).size
                or not 0 < count <= limits.MAX_KRONECKER_REMAINDER
                or not all(can_remain(v) and not v.discrete for v in others)
            ):
                continue
            coordinates = Coordinates(graph, [v.name for v in others], shapes)
            point = coordinates.values(coordinates.any_point)
            product = read_kronecker(graph, y.parameters["mu"], z, shapes[z.name], point)
            if product and product.shape == graph.observed_value(y).shape:
                rest = _without(graph, z, y, product)
                small = SmallPart.match(Component(context, component.names - {z.name}, rest))
                return cls(component, z, shapes[z.name], y, product, small) if small else None
        return None

    def check(self) -> None:
        """By Bayes' rule, the joint density is the marginal times the conditional of `z`."""
        self.small.check()
        rng, mode = np.random.default_rng(0), self.small.found.modes[0]
        for reach in (0, 0.5):
            point = mode.centre + reach * mode.root @ rng.standard_normal(len(mode.centre))
            if np.isfinite((state := self._marginal.at(point[None])).log_density).all():
                z, log_conditional = self._draw(state.values, rng)
                values = {k: x[0, ...] for k, x in {**state.values, self.z.name: z}.items()}
                [logp] = state.log_density - state.log_jacobian + log_conditional
                subject = f"The closed form for `{self.z.name}`"
                guard.check_joint(self.component.graph, values, logp, subject)

    def describe(self, name: str) -> str:
        if name != self.z.name:
            return "MCMC."
        given = quoted(self.small.marginalised.remainder)
        return f"integrated out. Normal posterior, in closed form given {given}."

    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        def finish(chunk: Chunk) -> Chunk:
            values = {name: end_to_end(x) for name, x in chunk.draws.items()}
            batches = self._marginal.chunks(request.chains * chunk.length, math.prod(self.shape))
            z = [self._draw({k: x[span] for k, x in values.items()}, rng)[0] for span in batches]
            drawn = by_chain({self.z.name: np.concatenate(z)}, request.chains)
            return dataclasses.replace(chunk, draws={**chunk.draws, **drawn})

        return self.small.stream(request, rng).map(finish)

    @property
    def integrated(self) -> Set[str]:
        return {self.z.name}

    @property
    def _marginal(self) -> Marginal:
        return self.small.marginalised.cases[0].marginal

    def _draw(self, values: Mapping[str, Array], rng: np.random.Generator) -> tuple[Array, Array]:
        """A draw of `z` for each of these values of the rest, and its log density."""
        graph, product, count = self.component.graph, self.product, len(next(iter(values.values())))
        known = graph.known({name: Batch(x) for name, x in values.items()})
        symbols = [self.y.parameters["sigma"], product.offset, *product.factors]
        with np.errstate(all="ignore"):
            found = batch_evaluator(known, count, None, graph.observations)(symbols)
        sigma, offset, *factors = (per_draw(x, count) for x in found)
        residual = graph.observed_value(self.y).ravel()[product.rows] - offset
        noise = rng.standard_normal(residual.shape)
        z, logps = kronecker.draw(factors, residual, sigma.reshape(count), noise)
        return z[:, np.argsort(product.columns)].reshape(count, *self.shape), logps


def _only_outcome(graph: ModelGraph, z: Variable) -> Variable | None:
    """If `z` is standard normal, and in nothing but the mean of one Normal with a single scale."""
    if z.kind != "Normal" or z.parents or z.obstacle or z.transform or not z.symbol.ndim:
        return None
    children = [v for v in graph.variables.values() if z.name in v.parents]
    if len(children) != 1 or any(z.name in x.parents for x in graph.potentials.values()):
        return None
    [y] = children
    if y.kind != "Normal" or not y.observed or y.obstacle:
        return None
    sigma = y.parameters["sigma"]
    if not all(sigma.type.broadcastable) or z.name in free_ancestors(graph, [sigma]):
        return None
    mean, sd = graph.evaluator()(list(z.parameters.values()))
    return y if np.all(mean == 0) and np.all(sd == 1) else None


def _without(graph: ModelGraph, z: Variable, y: Variable, product: Kronecker) -> ModelGraph:
    # Unlike PyMC's Normal, its KroneckerNormal would allow a negative scale.
    sigma = y.parameters["sigma"].sum()
    sigma = check_parameters(sigma, sigma > 0, msg="sigma > 0")
    symbol = pm.KroneckerNormal.dist(product.offset, chols=product.factors, sigma=sigma)
    value = pt.constant(graph.observed_value(y).ravel()[product.rows])
    marginal = dataclasses.replace(
        y,
        symbol=symbol,
        node=symbol.owner,
        distribution=distribution_of(symbol.owner.op),
        label="KroneckerNormal",
        value=value,
        size=None,
        axes=(0,),
        parents=y.parents - {z.name},
    )
    variables = {k: marginal if v is y else v for k, v in graph.variables.items() if v is not z}
    observations = {**graph.observations, symbol: value}
    return dataclasses.replace(graph, variables=variables, observations=observations)
