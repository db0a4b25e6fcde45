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
from conjmc.updating.statistics import SufficientStats, total
from conjmc.updating.template import with_observed
from conjmc.updating.updatable import UpdatableModel


@dataclass(frozen=True)
class AbsorbedData:
    """The sufficient statistics of each observed variable that has any data.

    `origins` names the first batch of each line of descent that led here. Two of these share data
    only if they share an origin, and a chain of updates adds none. `columns` has the labels that
    batches gave to axes for which the model has none.
    """

    updatable: UpdatableModel
    statistics: Mapping[str, SufficientStats] = dataclasses.field(default_factory=dict)
    origins: frozenset[str] = frozenset()
    discounted: bool = False
    columns: SeenLabels = dataclasses.field(default_factory=dict)

    @classmethod
    def of_own_data(cls, updatable: UpdatableModel, origin: str) -> "AbsorbedData":
        statistics = {
            name: stats.folded()
            for name, summariser in updatable.summarisers.items()
            if (stats := summariser.stats(summariser.template.model_rows)[0])
        }
        return cls(updatable, statistics, frozenset([origin] if statistics else []))

    def updated(
        self, batch: Any, discount: float, numbers: Any = None
    ) -> tuple["AbsorbedData", bool]:
        """With the batch added, and whether the batch is sure to be possible."""
        if not 0 < discount <= 1:
            raise ValueError(f"`discount` must be above 0 and at most 1, not {discount!r}")
        statistics = dict(self.statistics)
        for name in statistics if discount < 1 else ():
            if statistics[name].kept:
                raise ValueError(
                    f"`discount` needs statistics of fixed size, but the rows of `{name}` have none"
                )
            statistics[name] = statistics[name].weighted(discount)
        conventions = Conventions(dict(self.columns), checked_reading(numbers))
        added, sure = self.updatable.absorb(batch, conventions)
        for name, stats in added.items():
            if stats:
                statistics[name] = statistics[name] + stats if name in statistics else stats
        origins = self.origins or frozenset([new_origin()] if statistics else [])
        discounted = self.discounted or (discount < 1 and bool(self.statistics))
        return AbsorbedData(self.updatable, statistics, origins, discounted, conventions.seen), sure

    def graph(self) -> tuple[ModelGraph, float]:
        """The model given this data, and what to add to its log evidence."""
        summarisers = self.updatable.summarisers
        parts = [summarisers[name].observed(stats) for name, stats in self.statistics.items()]
        observed = [variable for variables, _ in parts for variable in variables]
        return with_observed(self.updatable.graph, observed), sum(constant for _, constant in parts)


def new_origin() -> str:
    return uuid.uuid4().hex


def merged(shards: Sequence[AbsorbedData]) -> AbsorbedData:
    updatable, holders = shards[0].updatable, dict[str, int]()
    statistics: dict[str, list[SufficientStats]] = {}
    first_signature = None
    for place, absorbed in enumerate(shards):
        for origin in absorbed.origins:
            if (first := holders.setdefault(origin, place)) != place:
                raise ValueError(
                    f"posteriors {first} and {place} descend from the same data, which would count "
                    "twice. Update each shard from a posterior with no data, as `prior()` gives."
                )
        for name in absorbed.statistics:
            absorbed.updatable.check_separable(name)
        if absorbed.updatable is not updatable:
            first_signature = first_signature or signature.of(updatable)
            if difference := signature.difference(first_signature, absorbed.updatable):
                raise ValueError(f"posteriors 0 and {place} differ in {difference}")
        for name, stats in absorbed.statistics.items():
            if absorbed.updatable is not updatable:
                stats = updatable.summarisers[name].verified(stats, absorbed.updatable.point)
            statistics.setdefault(name, []).append(stats)
    return AbsorbedData(
        updatable,
        {name: total(parts) for name, parts in statistics.items()},
        frozenset(holders),
        any(absorbed.discounted for absorbed in shards),
        joined([absorbed.columns for absorbed in shards]),
    )
