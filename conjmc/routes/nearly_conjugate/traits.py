"""Splits scores and multipliers into traits, each of which may have modes of its own.

Separate tests of separate groups are traits too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc.forms.expression import leaf, nodes
from conjmc.numerics.arrays import Array
from conjmc.numerics.linking import component_labels
from conjmc.routes.nearly_conjugate.design import Design
from conjmc.routes.nearly_conjugate.read.sites import Site


@dataclass(frozen=True)
class Trait:
    """Unknowns that products join to each other."""

    scores: Array
    multipliers: Array

    def split(self, sites: Sequence[Site], place: Array, unknowns: Array) -> list["Trait"]:
        """A product joins only the rarest unknown of each factor, as a slope may serve all traits.

        Those that nothing joins go with the largest trait. The arguments are as for `Block`.
        """
        one, members = int(unknowns.max()), np.append(self.scores, self.multipliers)
        if not len(members):
            return []
        products = list(_factors(sites, place, unknowns, members))
        used = [unknown for _, factors in products for _, unknown in factors]
        counts = np.bincount(np.concatenate([members, *used]), minlength=one)
        order = np.append(counts.argsort(kind="stable"), one)
        rarity, pairs = order.argsort(), [np.empty((2, 0), dtype=int)]
        for rows, factors in products:
            rarest = np.full((len(factors), rows), one)
            for ranks, (row, unknown) in zip(rarest, factors, strict=True):
                np.minimum.at(ranks, row, rarity[unknown])
            pairs += [order[np.stack([rarest.min(0), ranks])[:, ranks < one]] for ranks in rarest]
        labels = component_labels(one, *np.hstack(pairs))
        of_scores, of_multipliers = labels[self.scores], labels[self.multipliers]
        if len(whole := np.intersect1d(of_scores, of_multipliers)) < 2:
            return [self]
        for own in (of_scores, of_multipliers):
            own[~np.isin(own, whole)] = whole[np.bincount(labels)[whole].argmax()]
        return [
            Trait(self.scores[of_scores == k], self.multipliers[of_multipliers == k]) for k in whole
        ]


def _factors(
    sites: Sequence[Site], place: Array, unknowns: Array, members: Array
) -> Iterator[tuple[int, list[tuple[Array, Array]]]]:
    """Each product's number of rows, and the rows and `members` in each predictor of it."""
    for site in (site for site in sites if site.products):
        entries = {}
        for i, form in enumerate(site.predictors):
            if form.shape:
                row, element, value = Design(form, place, int(unknowns.max())).entries()
                kept = np.isin(unknowns[element], members) & (value != 0)
                entries[leaf(i)] = row[kept], unknowns[element[kept]]
        for product in site.products:
            yield site.rows, [entries[x] for x in nodes([product]) if x in entries]
