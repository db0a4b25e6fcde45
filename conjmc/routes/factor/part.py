"""The `gibbs` route of a factor model.

Every model is offered to it first, so the rest of the route is imported only when one may match.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from conjmc import limits
from conjmc.graph.dependence import has_normal_product
from conjmc.mcmc.stream import Request, Stream
from conjmc.numerics.arrays import Array
from conjmc.routes.component import Component
from conjmc.routes.protocol import Part

if TYPE_CHECKING:
    from conjmc.routes.factor.mixed import MixedSampler
    from conjmc.routes.factor.normal import NormalSampler
    from conjmc.routes.factor.read.component import FactorComponent


@dataclass(frozen=True)
class FactorPart(Part):
    route = "gibbs"
    summary = "blocks of variables are updated in turn, each given the others"

    component: Component
    factors: FactorComponent

    @classmethod
    def match(cls, component: Component) -> Self | None:
        if not has_normal_product(component.graph):
            return None
        from conjmc.routes.factor.read.component import read_factor_model

        factors = read_factor_model(component.graph)
        context = component.context
        if not (context.is_for_draws or context.demanded) and _suits_quadrature(factors):
            return None
        context.shapes |= {name: x for name, (_, x) in factors.reading.spans.items()}
        return cls(component, factors)

    @functools.cached_property
    def sampler(self) -> NormalSampler | MixedSampler:
        """One that has passed the guard."""
        from conjmc.routes.factor.mixed import MixedSampler
        from conjmc.routes.factor.normal import NormalSampler

        factors, items = self.factors, self.factors.items
        sampler = MixedSampler(factors, items) if items else NormalSampler(factors)
        sampler.check()
        return sampler

    def as_if(self, rows: int) -> Self:
        """For this many rows with the mean and covariance of its own. It draws no scores."""
        from conjmc.routes.factor.normal import NormalSampler

        larger = replace(self)
        assert isinstance(self.sampler, NormalSampler)
        vars(larger)["sampler"] = self.sampler.as_if(rows)
        return larger

    def check(self) -> None:
        _ = self.sampler

    def describe(self, name: str) -> str:
        factors = self.factors
        is_normal = factors.items is None
        how = "Normal given the rest" if is_normal else "Hamiltonian and expansion steps"
        if name in factors.score_names:
            count = factors.model.latent
            return f"scores of a factor model with {count} component{'s' * (count != 1)}. {how}."
        if name in factors.reading.priors:
            return f"loadings or offsets of a factor model. {how}."
        if factors.items and name in factors.owners(factors.items.auxiliary.places):
            return "cutpoints or a dispersion in a factor model. Hamiltonian steps."
        if name in factors.owners(factors.prior.coupled):
            return "a positive loading, or a parameter of a factor model's scales. Slice steps."
        how = "Conjugate" if factors.prior.log_density is None else "Metropolis steps"
        return f"a scale of a factor model. {how}, given sums of squares."

    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        return self.sampler.stream(request, rng)

    @property
    def conjugate(self) -> Set[str]:
        return self.names

    @property
    def on_demand(self) -> Set[str]:
        return self.factors.score_names

    def unidentified(self) -> Set[str]:
        from conjmc.routes.factor import orientation

        return orientation.oriented_names(self.factors, self.component.context.whole)

    def invariants(self, draws: Mapping[str, Array]) -> Mapping[str, Array]:
        from conjmc.routes.factor import orientation

        return orientation.implied_moments(self.factors, draws)


def _suits_quadrature(factors: FactorComponent) -> bool:
    """Whether few unknowns have no closed form. Only then is there a `Posterior` or an evidence."""
    model = factors.model
    unknowns = model.unknowns - 1 + model.free[:, : model.latent].sum()
    return factors.items is None and bool(unknowns <= limits.MAX_QUADRATURE)
