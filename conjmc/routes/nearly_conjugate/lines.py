"""The density along each of many unknowns that share no row, at the cost of one pass for all."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc.forms.affine import Affine, take_rows
from conjmc.forms.calculus import Function
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Sparse
from conjmc.routes.nearly_conjugate.design import Design
from conjmc.routes.nearly_conjugate.joint import Hyper, Joint
from conjmc.routes.nearly_conjugate.read.sites import Site

_MOST_SETS = 6


class _Rows:
    """The rows of a site that have one of the unknowns, and which one each has."""

    def __init__(self, joint: Joint, site: Site, owner: Array, chosen: Array) -> None:
        self.site, self.owner, self.terms = site, owner, Function(site.terms)
        self.designs = [Design(form, joint.place, joint.size) for form in site.predictors]
        self.moved = [np.flatnonzero(_uses(joint, x, site.rows) @ chosen) for x in site.predictors]
        self.by_owner = sparse.summing(owner, int(chosen.sum()))


class Lines:
    """One for each of the `unknowns`, which are in increasing order.

    An *anchor* is a step that makes one predictor of one row zero. Under heavy tails that is where
    the row fits best. Anchors are in the order of their `owner`, a place in `unknowns`.
    """

    def __init__(self, joint: Joint, unknowns: Array) -> None:
        self.joint, self.unknowns, self._rows = joint, unknowns, list[_Rows]()
        self._chosen = np.bincount(unknowns, minlength=joint.size).astype(float)
        for site in joint.sites:
            uses = _site_uses(joint, site)[:, unknowns]
            if len(rows := sparse.entry_rows(uses)):
                self._rows.append(_Rows(joint, site.take(rows), uses.indices, self._chosen))
        pairs = [(rows, moved) for rows in self._rows for moved in rows.moved]
        owner = np.concatenate([rows.owner[moved] for rows, moved in pairs])
        self._order = np.argsort(owner, kind="stable")
        self.owner, self.counts = owner[self._order], np.bincount(owner)
        self.firsts = self.counts.cumsum() - self.counts
        is_robust = [np.full(len(moved), rows.site.is_robust) for rows, moved in pairs]
        self.is_robust = np.concatenate(is_robust)[self._order]

    def through(self, x: Array, hyper: Hyper) -> "Profiles":
        joint = self.joint
        z = joint.z(x, hyper)
        direction = joint.z(np.broadcast_to(self._chosen[:, None], x.shape), hyper, one=0)
        predictors = [[(y(z), y(direction)) for y in rows.designs] for rows in self._rows]
        slopes = joint.with_blocks([]).gradient(x, hyper)[self.unknowns]
        return Profiles(self._rows, predictors, slopes, self._order)

    def nearest(self, distances: Array) -> Array:
        """Each unknown's anchor of least distance."""
        return np.asarray(np.lexsort((distances, self.owner))[self.firsts])


@dataclass(frozen=True)
class Profiles:
    """Lines through some points. Those through a single point take any number of steps at once."""

    _rows: list[_Rows]
    _predictors: list[list[tuple[Array, Array]]]
    _slopes: Array
    _order: Array

    def logp(self, steps: Array) -> Array:
        """After each unknown's step, up to a constant for each."""
        total = self._slopes * steps
        for rows, predictors in zip(self._rows, self._predictors, strict=True):
            own = steps.take(rows.owner, axis=0)
            pairs = zip(predictors, rows.moved, strict=True)
            moved = [at + slope * own if len(some) else at for (at, slope), some in pairs]
            terms = rows.terms([*moved, *(x[:, None] for x in rows.site.constants)])
            weighted = (w[:, None] * x for w, x in zip(rows.site.weights, terms, strict=True))
            total += rows.by_owner @ functools.reduce(np.add, weighted)
        return np.where(total < np.inf, total, -np.inf)

    @functools.cached_property
    def anchors(self) -> Array:
        parts = (
            np.broadcast_to(-at / slope, (len(rows.owner), at.shape[1]))[moved]
            for rows, predictors in zip(self._rows, self._predictors, strict=True)
            for (at, slope), moved in zip(predictors, rows.moved, strict=True)
        )
        return np.asarray(np.concatenate(list(parts))[self._order])


def unlinked(joint: Joint, rng: np.random.Generator, among: Array | None = None) -> Iterator[Lines]:
    """Sets of unknowns of robust sites, by Luby's rule, with the rarest first.

    They have two or more, unless they are to be `among` some unknowns.
    """
    if not joint.sites or (among is not None and not len(among)):
        return
    by_site = [_site_uses(joint, site) for site in joint.sites]
    left = np.zeros(joint.size, dtype=bool)
    for site, uses in zip(joint.sites, by_site, strict=True):
        left[uses.indices] |= site.is_robust
    if among is not None:
        left &= np.isin(np.arange(joint.size), among)
    uses = scipy.sparse.vstack(by_site, format="csr")
    uses = uses[np.diff(uses.indptr) > 0]
    rank = np.bincount(uses.indices, minlength=joint.size) + rng.random(joint.size)
    for _ in range(_MOST_SETS):
        chosen, free = np.zeros_like(left), left.copy()
        while free.any():
            ranks = np.where(free, rank, np.inf)[uses.indices]
            least = np.minimum.reduceat(ranks, uses.indptr[:-1]).repeat(np.diff(uses.indptr))
            chosen |= free & (np.bincount(uses.indices, ranks > least, joint.size) == 0)
            free &= uses.T @ (uses @ (1.0 * chosen)) == 0
        if chosen.sum() < 1 + (among is None):
            return
        left &= ~chosen
        yield Lines(joint, np.flatnonzero(chosen))


def _uses(joint: Joint, form: Affine, rows: int) -> Sparse:
    """Positive where a row of the predictor has an unknown."""
    matrix = take_rows(form.matrix, np.broadcast_to(form.pick.ravel(), rows))
    columns = joint.unknowns[joint.place[matrix.indices]]
    return sparse.with_columns(abs(matrix), columns, joint.size + 1)[:, :-1]


def _site_uses(joint: Joint, site: Site) -> Sparse:
    first, *rest = (_uses(joint, form, site.rows) for form in site.predictors)
    uses = sum(rest, first)
    uses.eliminate_zeros()
    return uses
