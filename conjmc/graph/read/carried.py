"""A posterior that is carried into another model as its prior, and how that model is read.

It is the old prior times the old likelihood, over their integral. PyMC sees only free variables.
The planner sees the old priors and observations again, so that it finds the same structure.
"""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pymc.distributions.distribution import SymbolicRandomVariable

from conjmc.errors import quoted
from conjmc.graph.compat import set_print_name
from conjmc.graph.model import Carried, ModelGraph, Potential, Variable
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array

_EARLIER = "earlier "


@dataclass(frozen=True, eq=False)
class CarriedPosterior:
    """The joint density of `graph`, which reads only constants, over `exp(log_normalizer)`.

    `sources` has the statistics or the rows that its observed variables were made from. `point` has
    a typical value of each free variable, which is also its `initval`.
    """

    graph: ModelGraph
    log_normalizer: float
    sources: Mapping[str, Any]
    point: Mapping[str, Array]


class CarriedRV(SymbolicRandomVariable):  # type: ignore[misc]
    """The variable `key` of a posterior. Its inputs are its draw, and the variables `given`."""

    def __init__(
        self, *args: Any, posterior: CarriedPosterior, key: str, given: Sequence[str], **kwargs: Any
    ) -> None:
        self.posterior, self.key, self.given = posterior, key, given
        super().__init__(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """The inner graph, by which PyTensor would compare them, says nothing of the density."""
        same = isinstance(other, CarriedRV) and other.posterior is self.posterior
        return same and getattr(other, "key", None) == self.key

    def __hash__(self) -> int:
        return hash((type(self), self.key))


set_print_name(CarriedRV, "Posterior")


@dataclass
class Unfolded:
    """What a model's carried posteriors stand for, under names that the model does not use.

    `priors` has the old record of each carried variable, by its name in the model.
    """

    priors: dict[str, Variable] = dataclasses.field(default_factory=dict)
    observed: dict[str, Variable] = dataclasses.field(default_factory=dict)
    potentials: dict[str, Potential] = dataclasses.field(default_factory=dict)
    carried: Carried = dataclasses.field(default_factory=Carried)


def unfold(symbols: Mapping[str, Symbol], taken: Container[str]) -> Unfolded:
    """Unfold the posteriors among a model's random `symbols`, avoiding the names `taken`."""
    found, sources = Unfolded(), {}
    members: dict[CarriedPosterior, dict[str, str]] = {}
    for name, symbol in symbols.items():
        if isinstance(op := symbol.owner.op, CarriedRV):
            members.setdefault(op.posterior, {})[op.key] = name

    def unused(name: str) -> str:
        stem = name = _EARLIER + name.removeprefix(_EARLIER).partition(" (")[0]
        count = 1
        while name in taken or name in found.observed or name in found.potentials:
            name = f"{stem} ({(count := count + 1)})"
        return name

    for posterior, names in members.items():
        graph = posterior.graph
        if lost := [v.name for v in graph.free if v.name not in names]:
            raise ValueError(
                f"the model has lost {quoted(lost)}, which `as_prior` made jointly with "
                f"{quoted(names.values())}. To fix a value, use `pm.observe`, not `pm.do`."
            )
        for key, variable in graph.variables.items():
            if not variable.observed:
                found.priors[names[key]] = variable
                continue
            name = unused(key)
            found.observed[name] = dataclasses.replace(variable, name=name)
            if key in posterior.sources:
                sources[name] = posterior.sources[key]
        for key, potential in graph.potentials.items():
            parents = frozenset(names[parent] for parent in potential.parents)
            found.potentials[unused(key)] = Potential(potential.symbol, parents)
    found.carried = Carried(
        frozenset([*found.priors, *found.observed, *found.potentials]),
        frozenset(found.observed),
        sum(posterior.log_normalizer for posterior in members),
        sources,
    )
    return found
