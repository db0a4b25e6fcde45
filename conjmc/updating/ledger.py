"""The data that a posterior has absorbed."""

import dataclasses
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from conjmc.data.alignment import SeenLabels, joined
from conjmc.data.codes import checked_reading
from conjmc.graph.model import ModelGraph
from conjmc.updating import signature
from conjmc.updating.batches import Conventions
from conjmc.updating.intake import Intake
from conjmc.updating.tally import Tally, total
from conjmc.updating.template import with_observed


@dataclass(frozen=True)
class Ledger:
    """A tally for each observed variable that has any data.

    `origins` names the first batch of each line of descent that led here. Two ledgers share data
    only if they share an origin, and a chain of updates adds none. `columns` has the labels that
    batches gave to axes for which the model has none.
    """

    intake: Intake
    tallies: Mapping[str, Tally] = dataclasses.field(default_factory=dict)
    origins: frozenset[str] = frozenset()
    discounted: bool = False
    columns: SeenLabels = dataclasses.field(default_factory=dict)

    @classmethod
    def of_own_data(cls, intake: Intake, origin: str) -> "Ledger":
        tallies = {name: s.tally(s.template.own)[0].folded() for name, s in intake.streams.items()}
        tallies = {name: tally for name, tally in tallies.items() if tally}
        return cls(intake, tallies, frozenset([origin] if tallies else []))

    def updated(self, batch: Any, discount: float, numbers: Any = None) -> tuple["Ledger", bool]:
        """Also says whether the batch is sure to be possible."""
        if not 0 < discount <= 1:
            raise ValueError(f"`discount` must be above 0 and at most 1, not {discount!r}")
        tallies = dict(self.tallies)
        for name in tallies if discount < 1 else ():
            if tallies[name].kept:
                raise ValueError(
                    f"`discount` needs statistics of fixed size, but the rows of `{name}` have none"
                )
            tallies[name] = tallies[name].weighted(discount)
        conventions = Conventions(dict(self.columns), checked_reading(numbers))
        added, sure = self.intake.absorb(batch, conventions)
        for name, tally in added.items():
            if tally:
                tallies[name] = tallies[name] + tally if name in tallies else tally
        origins = self.origins or frozenset([new_origin()] if tallies else [])
        discounted = self.discounted or (discount < 1 and bool(self.tallies))
        return Ledger(self.intake, tallies, origins, discounted, conventions.seen), sure

    def graph(self) -> tuple[ModelGraph, float]:
        """The model given this data, and what to add to its log evidence."""
        parts = [self.intake.streams[name].observed(tally) for name, tally in self.tallies.items()]
        observed = [variable for variables, _ in parts for variable in variables]
        return with_observed(self.intake.graph, observed), sum(constant for _, constant in parts)


def new_origin() -> str:
    return uuid.uuid4().hex


def merged(ledgers: Sequence[Ledger]) -> Ledger:
    intake, holders = ledgers[0].intake, dict[str, int]()
    tallies: dict[str, list[Tally]] = {}
    own = None
    for place, ledger in enumerate(ledgers):
        for origin in ledger.origins:
            if (first := holders.setdefault(origin, place)) != place:
                raise ValueError(
                    f"posteriors {first} and {place} descend from the same data, which would count "
                    "twice. Update each shard from a posterior with no data, as `prior()` gives."
                )
        for name in ledger.tallies:
            ledger.intake.check_separable(name)
        if ledger.intake is not intake:
            own = own or signature.of(intake)
            if difference := signature.difference(own, ledger.intake):
                raise ValueError(f"posteriors 0 and {place} differ in {difference}")
        for name, tally in ledger.tallies.items():
            if ledger.intake is not intake:
                tally = intake.streams[name].verified(tally, ledger.intake.point)
            tallies.setdefault(name, []).append(tally)
    return Ledger(
        intake,
        {name: total(parts) for name, parts in tallies.items()},
        frozenset(holders),
        any(ledger.discounted for ledger in ledgers),
        joined([ledger.columns for ledger in ledgers]),
    )
