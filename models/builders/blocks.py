"""The zero blocks of the loading matrix, and the names that go with the rest."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

VIEWS = ("x", "y")
COLUMN_DIMS = ("feature", "target")


class LoadingBlock(NamedTuple):
    """The loadings of one view on one group of scores."""

    name: str
    view: int
    scores: str
    dim: str
    components: slice


@dataclass(frozen=True)
class Structure:
    """How many components all views share, and how many each has to itself.

    If `is_rotated`, the model shares them all, and each draw is rotated into these blocks.
    """

    n_shared: int
    n_private: tuple[int, ...]
    is_rotated: bool = False

    @property
    def modelled(self) -> "Structure":
        return Structure(self.n_total, (0, 0)) if self.is_rotated else self

    @property
    def n_total(self) -> int:
        return self.n_shared + sum(self.n_private)

    def name(self, stem: str, view: int) -> str:
        """Return the name of a view's variable; a lone view needs no suffix."""
        return f"{stem}_{VIEWS[view]}" if len(self.n_private) > 1 else stem

    def private(self, view: int) -> slice:
        """Return where a view's own components lie among all of them."""
        start = self.n_shared + sum(self.n_private[:view])
        return slice(start, start + self.n_private[view])

    def blocks(self) -> Iterator[LoadingBlock]:
        """Yield the blocks that are not zero."""
        for view, count in enumerate(self.n_private):
            yield LoadingBlock(
                self.name("w", view), view, "z", "component", slice(0, self.n_shared)
            )
            if count:
                scores, dim = self.name("z", view), f"{VIEWS[view]}_private"
                yield LoadingBlock(self.name("b", view), view, scores, dim, self.private(view))

    def check_fits(self, n_rows: int, n_features: int) -> None:
        """Refuse more components than the data has dimensions."""
        if n_features < 2:
            raise ValueError("Components need two columns that vary, but n_features = 1.")
        if self.n_shared > n_features:
            raise ValueError(
                f"Too many components: n_components = {self.n_shared}, "
                f"but n_features = {n_features}."
            )
        # Any fewer rows lie exactly in a plane of that many dimensions, whatever the noise.
        widest = self.n_shared + max(self.n_private)
        if n_rows < widest + 2:
            raise ValueError(
                f"Too many components: {widest} in a view need {widest + 2} rows with data, "
                f"but n_samples = {n_rows}."
            )
