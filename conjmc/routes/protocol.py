"""What a route must provide."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence, Set
from typing import ClassVar, Protocol, Self

import numpy as np

from conjmc.errors import Kind, Refusal, Refused, quoted
from conjmc.mcmc.importance import Estimate
from conjmc.mcmc.stream import Request, Stream
from conjmc.numerics.arrays import Array
from conjmc.routes.component import Component


class Part(Protocol):
    """A component of a model, and the way to draw from its posterior. A route is a subclass.

    `match` and `check` may raise `Refused`, which passes the component on to the next route. If
    the stream raises it, the whole model goes to `pm.sample`.

    Attributes
    ----------
    route, summary
        The route's name for users, and what it does, as a clause.
    is_sampler
        True for any new route: a `Posterior` reads only closed forms and quadrature.
    is_joint
        Whether it is offered all the components that are still open as one.
    """

    route: ClassVar[str]
    summary: ClassVar[str]
    is_sampler: ClassVar[bool] = True
    is_joint: ClassVar[bool] = False

    component: Component

    @classmethod
    @abstractmethod
    def match(cls, component: Component) -> Self | None:
        """Prove the structure from the graph, or return None.

        Raise `Refused` only for a near miss, as `explain` shows it. Give it a `Kind`.
        """

    @abstractmethod
    def check(self) -> None:
        """Do the numerical work that comes before any draw, and hold it to PyMC's log density."""

    @abstractmethod
    def describe(self, name: str) -> str:
        """How a free variable is drawn, for `explain`."""

    @abstractmethod
    def stream(self, request: Request, rng: np.random.Generator) -> Stream:
        """Warm up, and return the draws of the free variables, to be made as they are taken."""

    def log_evidence(self, rng: np.random.Generator) -> Estimate:
        """The log integral of the component's joint density, with every constant.

        It is called after `check`, and only if the densities are normalised. Raise `Refused` for
        an error above `limits.MAX_EVIDENCE_ERROR`, as `mcmc.importance.log_mean_weight` does.
        """
        names = {variable.name for variable in self.component.graph.free}
        reason = f"The sampler of {quoted(names) or 'this model'} gives no estimate of it"
        raise Refused(names, reason, kind=Kind.UNSUPPORTED)

    @property
    def names(self) -> Set[str]:
        """The variables and Potentials that it takes."""
        return self.component.names

    @property
    def refusals(self) -> Sequence[Refusal]:
        """Why it integrates out no more than it does."""
        return ()

    @property
    def integrated(self) -> Set[str]:
        """The variables that it integrates out in closed form."""
        return frozenset()

    @property
    def conjugate(self) -> Set[str]:
        """`integrated`, and those conjugate given the rest: tests of propriety pass them over."""
        return self.integrated

    @property
    def on_demand(self) -> Set[str]:
        """The variables that the stream has only if `request.needed` has one of them."""
        return frozenset()

    def unidentified(self) -> Set[str]:
        """The variables and Deterministics that a symmetry, such as a rotation, changes."""
        return frozenset()

    def invariants(self, draws: Mapping[str, Array]) -> Mapping[str, Array]:
        """What `validate` compares in their place. Each array has the draws on its first axis."""
        return {}
