"""What is known of how the elements of a vector depend on each other."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy

from conjmc import sparse
from conjmc.arrays import Array
from conjmc.errors import NotConjugateError, Refused, quoted
from conjmc.families.base import Frozen
from conjmc.families.dirichlet import Dirichlet
from conjmc.families.fixed import reshaped
from conjmc.families.vectors import student_t
from conjmc.forms import affine
from conjmc.forms.affine import Affine
from conjmc.forms.base import Opaque
from conjmc.gaussian.block import MixedScales
from conjmc.graph.rules import FormReader
from conjmc.results import gaussian
from conjmc.results.conditionals import components
from conjmc.results.distributions import Distributions
from conjmc.results.tree import Labels, named_arrays
from conjmc.solvers.pieces import lengths
from conjmc.solvers.solution import Solution

_MOST_DRAWS, _FEWEST_DRAWS, _DRAWN_ELEMENTS = 200_000, 20_000, 40_000_000
_CHUNK_ELEMENTS = 2**21


class Elements:
    """A free variable or Deterministic with one axis."""

    def __init__(
        self, solution: Solution, distributions: Distributions, labels: Labels, name: str
    ) -> None:
        graph = solution.graph
        if name not in (known := [*(v.name for v in graph.free), *graph.deterministics]):
            raise KeyError(
                f"`{name}` is not a free variable or Deterministic; those are {quoted(known)}"
            )
        self._solution, self._distributions, self.name = solution, distributions, name
        self._closed_form, self._variable = solution.plan.closed_form, graph.variables.get(name)
        one = {key: x[None] for key, x in solution.any_point.items()}
        value = named_arrays(graph, [name], one, 1)[name][0]
        if np.ndim(value) != 1 or not value.size:
            raise ValueError(
                f"`{name}` must be a vector with elements to choose from, and its shape is "
                f"{np.shape(value)}. A Deterministic can stack or slice variables into one."
            )
        self.count, self._size = len(value), value.size + sum(x.size for x in one.values())
        self.index = _index(labels, name, self.count)

    def place(self, label: Any) -> int:
        try:
            found = np.arange(self.count)[self.index.get_loc(label)]
        except (KeyError, TypeError, pd.errors.InvalidIndexError):
            known = ", ".join(map(repr, self.index[:8].tolist())) + ", ..." * (self.count > 8)
            raise KeyError(f"`{self.name}` has no element {label!r}; it has {known}") from None
        if np.size(found) != 1:
            raise ValueError(f"{label!r} labels {np.size(found)} elements of `{self.name}`")
        return int(found.item())

    @property
    def dirichlet(self) -> Array | None:
        family = self._closed_form.families.get(self.name)
        return family.a if isinstance(family, Dirichlet) else None

    @property
    def is_normal(self) -> bool:
        """Whether it is Gaussian given its precisions and any remainder."""
        kind = self._variable.kind if self._variable else None
        return self._form is not None or kind in ("Normal", "MvNormal", "ZeroSumNormal")

    def marginals(self, places: Array) -> Frozen | None:
        """None if they have no closed form."""
        try:
            if self._variable is not None:
                frozen = self._distributions.marginal(self._variable)
                return reshaped(frozen, lambda x: x[places], (self.count,))
            return None if self._form is None else self._joint(self._picked(places)).elementwise()
        except (NotConjugateError, MixedScales):
            return None

    def independent(self, places: Array) -> Frozen | None:
        """The marginals, if these elements are continuous and provably independent."""
        variable = self._variable
        if self._form is not None:
            separate = self._share_nothing(self._picked(places))
        else:
            drawn = any(v is variable for v in self._solution.plan.forward)
            separate = (
                variable is not None
                and not variable.support_ndim
                and (self.name in self._closed_form.families or (drawn and not variable.parents))
            )
        frozen = self.marginals(places) if separate else None
        continuous = isinstance(getattr(frozen, "dist", None), scipy.stats.rv_continuous)
        return frozen if continuous else None

    def difference(self, places: Array) -> Frozen | None:
        """The Normal or t that the first element less the second follows, if it is one."""
        if self._form is None:
            return None
        signs = np.array([1.0, -1.0])
        form = affine.contract(self._picked(places), signs)
        try:
            if not form.rows().count_nonzero():
                return None
            return self._joint(form).elementwise()
        except MixedScales:
            pass
        if not any(group.block.wishart for group in self._groups(form)):
            return None
        try:
            joint = self._joint(self._form, vector=True)
        except MixedScales:
            return None
        scale = np.sqrt(signs @ joint.shape[np.ix_(places, places)] @ signs)
        return student_t(joint.df, signs @ joint.loc[places], scale)

    @property
    def draw_count(self) -> int:
        return int(np.clip(_DRAWN_ELEMENTS // self._size, _FEWEST_DRAWS, _MOST_DRAWS))

    def draws(self) -> Iterator[Array]:
        """`draw_count` joint draws in pieces, the same ones every time."""
        rng, step = np.random.default_rng(0), max(_CHUNK_ELEMENTS // self._size, 1)
        for count in lengths(self.draw_count, step):
            try:
                drawn = self._solution.draw(rng, count)
                values = named_arrays(self._solution.graph, [self.name], drawn, count)[self.name]
            except Refused as refused:
                raise NotConjugateError(str(refused)) from None
            if np.isnan(values).any():
                raise ValueError(f"`{self.name}` is NaN in part of the posterior")
            yield values.astype(float, copy=False)

    @functools.cached_property
    def _form(self) -> Affine | None:
        """The vector as an affine map of the Gaussian variables in closed form, if it is one."""
        graph, closed_form = self._solution.graph, self._closed_form
        form: Any = closed_form.forms.get(self.name)
        if self._variable is None:
            forms = {
                v.name: closed_form.forms.get(v.name, Opaque(frozenset([v.name])))
                for v in graph.free
            }
            read = FormReader(
                graph.known(forms), graph.observations, lambda: closed_form.slots.generic_points
            )
            with np.errstate(all="ignore"):
                [form] = read([graph.deterministics[self.name]])
        finite = isinstance(form, Affine) and np.isfinite(form.offset).all()
        return form if finite and np.isfinite(form.matrix.data).all() else None

    def _picked(self, places: Array) -> Affine:
        assert self._form is not None
        return self._form.rearranged(lambda x: x[places])

    def _groups(self, form: Affine) -> list[Any]:
        return [g for g in self._closed_form.groups if not form.names.isdisjoint(g.forms)]

    def _joint(self, form: Affine, vector: bool = False) -> Frozen:
        closed_form = self._closed_form
        mean = gaussian.Mean(
            form, form.shape, vector, closed_form.slots.columns, closed_form.givens
        )
        return gaussian.distribution(closed_form, mean, None)

    def _share_nothing(self, form: Affine) -> bool:
        """Whether each element is random, and no two have a precision or correlated unknowns."""
        rows, slot_count = abs(form.rows()), len(self._closed_form.slots.accepts)
        users = np.zeros(0)
        by_slot = scipy.sparse.csr_array((rows.shape[0], slot_count))
        for group in self._groups(form):
            block, own = group.block, group.local(rows)
            if block.wishart:
                return False
            linked = components(block.precision)
            users = np.append(users, ((own @ _indicator(linked, len(linked))) > 0).sum(0))
            by_slot = by_slot + own @ _indicator(block.slot, slot_count)
        users = np.append(users, (by_slot > 0).sum(0)[1:])
        return bool(np.all(users <= 1) and np.all(rows.sum(1) > 0))


def _indicator(places: Array, width: int) -> Any:
    return sparse.summing(places, width).T


def _index(labels: Labels, name: str, count: int) -> pd.Index:
    [dim] = labels.dims.get(name) or [None]
    values = labels.coords.get(dim)
    if values is None or len(values) != count:
        return pd.RangeIndex(count, name=dim)
    if np.ndim(values) > 1:
        return pd.MultiIndex.from_arrays(np.transpose(values))
    index: pd.Index = pd.Index(list(values) if values.dtype == object else values, name=dim)
    return index
