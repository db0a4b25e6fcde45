"""What the two parts that take hidden labels have in common."""

from abc import abstractmethod
from collections.abc import Mapping, Set

from conjmc.numerics.arrays import Array
from conjmc.routes.mixture.identified import Identified
from conjmc.routes.mixture.read.labels import Labels
from conjmc.routes.protocol import Part

_SHUFFLED = " Each draw has the components in a random order: see `conjmc.relabel`."


class LabelledPart(Part):
    labels: Labels

    @property
    @abstractmethod
    def labellings(self) -> Identified:
        """The mixture's symmetries."""

    @abstractmethod
    def _method_of(self, name: str) -> str:
        """How a free variable is drawn."""

    def describe(self, name: str) -> str:
        return self._method_of(name) + _SHUFFLED * (name in self.unidentified())

    @property
    def on_demand(self) -> Set[str]:
        return self.labels.explicit.keys()

    def unidentified(self) -> Set[str]:
        return self.labellings.changed(self.component.context.whole)

    def invariants(self, draws: Mapping[str, Array]) -> Mapping[str, Array]:
        return self.labellings.invariants(draws)
