"""Reads a Gaussian linear model as blocks, one for each large factor, if that pays."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.eliminate import causes
from conjmc.eliminate.conjugate import Conjugate
from conjmc.eliminate.elimination import Elimination
from conjmc.eliminate.groups import Group, keyed_rows
from conjmc.eliminate.marginal import Marginal
from conjmc.eliminate.remainder import all_shapes, to_demote, with_parents
from conjmc.forms.affine import Affine
from conjmc.gaussian.cholesky import require_small_gram
from conjmc.gaussian.crossed import decentring, partition
from conjmc.gaussian.factor_block import BlockConditional, FactorBlock, Held
from conjmc.gaussian.pattern import dense_work
from conjmc.gaussian.varying import Keyed
from conjmc.graph.density.coordinates import Coordinates, can_remain, may_have_atoms
from conjmc.graph.model import ModelGraph
from conjmc.graph.read.multimodality import is_regular
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Shape, Sparse

_TYPICAL_TRIES = 4


@dataclass(frozen=True)
class Crossed:
    """The density of the effects x, which end in the number 1, and of the remainder's points.

    Attributes
    ----------
    marginal
        All of the density but the Gaussian exponent.
    change
        From x to the unknowns of the `group`, unless they are the same.
    rival_work
        That of one point with all the effects integrated out.
    """

    marginal: Marginal
    group: Group
    rows: Keyed
    change: Sparse | None
    blocks: Sequence[FactorBlock]
    rival_work: float

    @property
    def work(self) -> int:
        """Of one chain's sweep."""
        return sum(
            x.held_work + _TYPICAL_TRIES * (x.work + self.marginal.work) for x in self.blocks
        )

    @property
    def most_sweeps(self) -> float:
        """For one effective draw. With more, a later route is likely to be quicker."""
        return min(self.rival_work / self.work, limits.MAX_CROSSED_SWEEPS)

    def at(self, block: FactorBlock, held: Held, points: Array) -> tuple[Array, BlockConditional]:
        """The log densities of `points` (states, tries, d) with the block integrated out.

        They are NaN where rounding hides them.
        """
        rest, lead = self.marginal.at(points.reshape(-1, points.shape[-1])), points.shape[:2]
        conditional = block.at(held, rest.closed_form.givens.T.reshape(*lead, -1))
        others = rest.log_density.reshape(lead)
        logp = others + conditional.log_integral
        is_known = conditional.rounding < limits.MAX_ROUNDING + 1e-9 * np.abs(logp)
        return np.where(others == -np.inf, -np.inf, np.where(is_known, logp, np.nan)), conditional

    def effects(self, x: Array) -> dict[str, Array]:
        return self.group.variables((x.T if self.change is None else self.change @ x.T)[:-1])

    def variables(self, x: Array, points: Array) -> dict[str, Array]:
        return self.effects(x) | self.marginal.coordinates.values(points)


class _Rows(Elimination):
    """Gives the Gaussian variables their rows, and integrates nothing out."""

    def finish(self, sources: Sequence[Array] = ()) -> Conjugate:
        return Conjugate({}, [], [], {}, self._slots)

    def read(self) -> tuple[Group, Keyed] | None:
        """None for an ICAR with unconnected parts, whose posterior may be improper."""
        columns, (white, log_jacobian) = self._slots.columns, self._unknowns.white_rows()
        self._slots.add_constant(log_jacobian)
        unknowns, _ = columns.numbered()
        forms = {name: form for name, form in self._forms.items() if isinstance(form, Affine)}
        found = Group(forms, unknowns, log_jacobian), keyed_rows(white, columns, unknowns)
        return None if self._unknowns.islands else found


def read(graph: ModelGraph, known_shapes: Mapping[str, Shape]) -> Crossed | None:
    """Raises `Refused` or `TooLarge` for some models that are not for this route."""
    gaussian = {variable.name for variable in graph.free if causes.is_gaussian(variable)}
    if len(gaussian) < 2 or not all(v.kind in ("Normal", "LogNormal") for v in graph.observed):
        return None
    shapes = all_shapes(graph, known_shapes)
    sizes = sorted(math.prod(shapes[name]) for name in gaussian)
    if sum(sizes[:-1]) < limits.MIN_CROSSED_CORE or not is_regular(graph):
        return None
    if not (split := _split(graph, gaussian, shapes)):
        return None
    coordinates, elimination = split
    if not (found := elimination.read()):
        return None
    group, rows = found
    require_small_gram(rows.matrix, limits.MAX_PRODUCTS)
    gram = sparse.gram(rows.matrix)
    variables = [np.unique(group.local(form.matrix).indices) for form in group.forms.values()]
    parts = partition(rows, gram, variables)
    if parts.core < limits.MIN_CROSSED_CORE or len(parts.border) > limits.MAX_CROSSED_BORDER:
        return None
    marginal = Marginal(graph, coordinates, elimination)
    givens = marginal.at(coordinates.any_point).closed_form.givens[:, 0]
    if (change := decentring(rows, parts.border, givens)) is not None:
        rows = rows.rebased(change)
        gram = sparse.gram(rows.matrix)
    blocks = [FactorBlock(rows, gram, levels, parts.border) for levels in parts.factors]
    rival_work = dense_work(parts.core + len(parts.border))
    crossed = Crossed(marginal, group, rows, change, blocks, rival_work)
    return crossed if crossed.most_sweeps >= limits.MIN_CROSSED_GAIN else None


def _split(
    graph: ModelGraph, gaussian: Set[str], shapes: Mapping[str, Shape]
) -> tuple[Coordinates, _Rows] | None:
    """The least remainder given which the rest is Gaussian. A log scale must join it."""
    free = {variable.name for variable in graph.free}
    remainder = free - gaussian
    while True:
        remainder = with_parents(graph, remainder)
        staying = [variable for variable in graph.free if variable.name in remainder]
        if sum(math.prod(shapes[name]) for name in remainder) > limits.MAX_COLLAPSED or any(
            v.discrete or not can_remain(v) or may_have_atoms(graph, v) for v in staying
        ):
            return None
        coordinates = Coordinates(graph, [variable.name for variable in staying], shapes)
        elimination = _Rows(graph, free - remainder, coordinates.values(coordinates.any_point))
        if not elimination.refusals:
            return (coordinates, elimination) if coordinates.dimension else None
        remainder |= to_demote(graph, elimination.refusals, remainder, shapes)
