"""What is known of how the elements of an array depend on each other."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from conjmc import limits
from conjmc.errors import NotConjugateError, quoted, without_fallback
from conjmc.families.base import Frozen
from conjmc.families.dirichlet import Dirichlet
from conjmc.families.fixed import reshaped
from conjmc.families.vectors import student_t
from conjmc.forms import affine
from conjmc.forms.affine import Affine
from conjmc.gaussian.block import MixedScales
from conjmc.mcmc.stream import lengths
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse, flat_indices
from conjmc.results import gaussian
from conjmc.results.conditionals import components
from conjmc.results.decisions import coverage, huge_draws
from conjmc.results.decisions.element_sources import Dependence
from conjmc.results.decisions.infinite_moments import along_tails
from conjmc.results.decisions.segments import SegmentedArms
from conjmc.results.distributions import Distributions
from conjmc.results.predictive import form_reader
from conjmc.results.tree import Labels, named_arrays, stored_names

_MOST_DRAWS, _FEWEST_DRAWS, _DRAWN_ELEMENTS = 200_000, 20_000, 40_000_000


class Elements:
    """A free variable or Deterministic, as segments by arms. `arms` are positions in a segment."""

    def __init__(
        self, distributions: Distributions, labels: Labels, name: str, dim: str | None
    ) -> None:
        plan, graph = distributions.plan, distributions.plan.graph
        if name not in (known := stored_names(graph)):
            raise KeyError(
                f"`{name}` is not a free variable or Deterministic; those are {quoted(known)}"
            )
        self._plan, self._distributions, self.name = plan, distributions, name
        self._closed_form = plan.closed_form
        # Data with gaps is both a variable and a Deterministic.
        self._variable = None if name in graph.deterministics else graph.variables[name]
        one = {key: x[None] for key, x in plan.any_point.items()}
        self._shape = named_arrays(graph, [name], one, 1)[name].shape[1:]
        self.layout = SegmentedArms(labels, name, self._shape, dim)
        self._places = self.layout.places
        self.segment_count, self.count = self._places.shape
        self._size = self._places.size + sum(x.size for x in one.values())
        self.draw_count = int(np.clip(_DRAWN_ELEMENTS // self._size, _FEWEST_DRAWS, _MOST_DRAWS))

    @functools.cached_property
    def sources(self) -> dict[str, Sparse]:
        """For each element, segment by segment, those of the free variables that it is made of."""
        places = self._places.reshape(-1, 1)
        if self._variable is None:
            symbol = self._plan.graph.deterministics[self.name]
        else:
            symbol, shape = self._variable.symbol, self._plan.any_point[self.name].shape
            places = self._as_seen(flat_indices(shape)).take(places)
        rows = sparse.from_rows(np.ones(places.shape), places, places.size)
        return self._dependence.sources([(symbol, rows)])

    def has_data(self) -> Array:
        observed = coverage.observed_elements(self._plan.split, self._dependence)
        found = coverage.has_data(self.sources, observed, self._places.size)
        return found.reshape(self._places.shape)

    @property
    def dirichlet(self) -> Array | None:
        """The concentrations, if the arms are the shares of a Dirichlet."""
        family = self._closed_form.families.get(self.name)
        if not (isinstance(family, Dirichlet) and self._along_support):
            return None
        return self._as_seen(family.a).take(self._places)

    @property
    def is_normal(self) -> bool:
        """Whether it is Gaussian given its precisions and any remainder."""
        kind = self._variable.kind if self._variable else None
        return self._form is not None or kind in ("Normal", "MvNormal", "ZeroSumNormal")

    def marginals(self, arms: Array) -> Frozen | None:
        """None if they have no closed form."""
        try:
            if self._variable is not None:
                frozen = self._distributions.marginal(self._variable)
                return reshaped(frozen, lambda x: x.take(self._places[:, arms]), self._shape)
            return None if self._form is None else self._joint(self._picked(arms)).elementwise()
        except (NotConjugateError, MixedScales):
            return None

    def independent(self, arms: Array) -> Frozen | None:
        """The marginals, if in each segment these arms are continuous and provably independent."""
        variable = self._variable
        if self._form is not None:
            separate = self._share_nothing(self._picked(arms))
        else:
            drawn = any(v is variable for v in self._plan.forward)
            separate = (
                variable is not None
                and not self._along_support
                and (self.name in self._closed_form.families or (drawn and not variable.parents))
            )
        frozen = self.marginals(arms) if separate else None
        continuous = isinstance(getattr(frozen, "dist", None), scipy.stats.rv_continuous)
        return frozen if continuous else None

    def difference(self, arms: Array) -> Frozen | None:
        """The Normal or t that the first arm less the second follows, if it is one throughout."""
        if self._form is None:
            return None
        signs = np.array([1.0, -1.0])
        form = affine.contract(self._picked(arms), signs)
        try:
            if not abs(form.rows()).sum(1).all():
                return None
            return self._joint(form).elementwise()
        except MixedScales:
            pass
        if not any(group.block.wishart for group in self._groups(form)):
            return None
        try:
            joint = self._joint(self._picked(np.arange(self.count)), vector=True)
        except MixedScales:
            return None
        scale = np.sqrt(joint.shape[:, arms[:, None], arms] @ signs @ signs)
        return student_t(joint.df, joint.loc[:, arms] @ signs, scale)

    def drawn_attrs(self, probability: Array) -> dict[str, Any]:
        """How a result came from `draws`, with the largest standard error of its probabilities."""
        count = self.draw_count
        error = math.sqrt(max(np.max(probability * (1 - probability)), 1 / count) / count)
        return {"method": "draws", "draws": count, "probability_error": error}

    def draws(self) -> Iterator[Array]:
        """`draw_count` joint draws of all segments, in chunks; the same ones every time."""
        rng, step = np.random.default_rng(0), max(limits.CHUNK_DECISION // self._size, 1)
        graph = self._plan.graph
        for count in lengths(self.draw_count, step):
            with without_fallback():
                drawn = self._plan.draw(rng, count)
                values = named_arrays(graph, [self.name], drawn, count)[self.name]
                if self._variable is None:
                    values = huge_draws.in_order(graph, self.name, drawn, values)
            if np.isnan(values).any():
                raise ValueError(f"`{self.name}` is NaN in part of the posterior")
            yield values.reshape(count, -1).take(self._places, axis=1).astype(float, copy=False)

    def along_tails(self, remainder: bool) -> Iterator[Array]:
        """Values (levels, paths, segments, arms), as variables move out along their tails."""
        for values in along_tails(self._distributions, self.name, self.sources, remainder):
            yield values.reshape(*values.shape[:2], -1).take(self._places, axis=2)

    def _as_seen(self, values: Array) -> Array:
        """With the axes in the user's order."""
        return values if self._variable is None else self._variable.to_user_axes(values)

    @property
    def _along_support(self) -> bool:
        """Whether the arms are within one draw of a multivariate distribution."""
        assert self._variable is not None
        axes = self._variable.axes
        return axes[self.layout.axis] >= len(axes) - self._variable.support_ndim

    @functools.cached_property
    def _dependence(self) -> Dependence:
        return Dependence(self._plan.split, self._plan.any_point)

    @functools.cached_property
    def _form(self) -> Affine | None:
        """The array as an affine map of the Gaussian variables in closed form, if it is one."""
        graph, closed_form = self._plan.graph, self._closed_form
        form: Any = closed_form.forms.get(self.name)
        if self._variable is None:
            read = form_reader(graph, closed_form, closed_form.slots, {})
            with np.errstate(all="ignore"):
                [form] = read([graph.deterministics[self.name]])
        finite = isinstance(form, Affine) and np.isfinite(form.offset).all()
        return form if finite and np.isfinite(form.matrix.data).all() else None

    def _picked(self, arms: Array) -> Affine:
        assert self._form is not None
        return self._form.rearranged(lambda x: self._as_seen(x).take(self._places[:, arms]))

    def _groups(self, form: Affine) -> list[Any]:
        return [g for g in self._closed_form.groups if not form.names.isdisjoint(g.forms)]

    def _joint(self, form: Affine, vector: bool = False) -> Frozen:
        return gaussian.joint(self._closed_form, form, vector)

    def _share_nothing(self, form: Affine) -> bool:
        """Whether each is random, and no two in a segment share a precision or are correlated."""
        rows, slot_count = abs(form.rows()), len(self._closed_form.slots.accepts)
        by_slot, uses = scipy.sparse.csr_array((rows.shape[0], slot_count)), []
        for group in self._groups(form):
            block, local = group.block, group.local(rows)
            if block.wishart:
                return False
            linked = components(block.precision)
            uses.append(local @ sparse.summing(linked, len(linked)).T)
            by_slot = by_slot + local @ sparse.summing(block.slot, slot_count).T
        segment = np.arange(form.size) // form.shape[1]
        used = scipy.sparse.hstack([*uses, by_slot[:, 1:]], format="csr") > 0
        users = sparse.summing(segment, self.segment_count) @ used
        return bool(np.all(users.data <= 1) and np.all(rows.sum(1) > 0))
