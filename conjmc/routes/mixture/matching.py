"""Puts a mixture's draws in one labelling, by Stephens' algorithm (2000, JRSS B 62, 795).

Each draw's components are matched to those of a reference by the rows that they claim, so neither
the parameters' scales nor an empty component's draws from its prior have a say.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from conjmc import limits
from conjmc.numerics.arrays import Array, spans
from conjmc.routes.mixture.identified import Identified
from conjmc.routes.mixture.symmetry import reordered

_ROWS, _FEWEST_ROWS_EACH, _REFERENCE_DRAWS, _MOST_PASSES = 400, 8, 200, 20
_LEAST_SHARE = 1e-4  # so that one row cannot veto a match
_MEMBERSHIP_WORK, _FEWEST_DRAWS = 5e7, 200


@dataclass(frozen=True)
class Matched:
    """The parameters (element, draw) in one labelling.

    Attributes
    ----------
    renamed
        (draw, component): what each one is now called.
    membership
        (label, component): the posterior probabilities.
    """

    mixture: Identified
    values: Array
    renamed: Array
    membership: Array


@np.errstate(all="ignore")
def match(mixture: Identified, values: Array) -> Matched:
    """Of components that are alike, the one with the most rows comes first."""
    count, components = values.shape[1], mixture.labels.components
    order = np.tile(np.arange(components), (count, 1))
    if mixture.symmetries:
        rows = _telling_rows(mixture, values[:, :1])
        reference = _reference(mixture, spaced(values, _REFERENCE_DRAWS), rows)
        order = np.vstack([_orders(mixture, x, reference) for x in _shares(mixture, values, rows)])
    affordable = int(_MEMBERSHIP_WORK // (mixture.labels.count * components))
    some = spaced(reordered(mixture.symmetries, values, order.T), max(affordable, _FEWEST_DRAWS))
    membership = np.asarray(sum(x.sum(0) for x in _shares(mixture, some, None))).T / some.shape[1]
    by_size = np.arange(components)
    for own in (np.array(action.components) for action in mixture.symmetries):
        by_size[own] = own[np.argsort(-membership.sum(0)[own], kind="stable")]
    order = order[:, by_size]
    return Matched(
        mixture,
        reordered(mixture.symmetries, values, order.T),
        order.argsort(1),
        membership[:, by_size],
    )


def spaced(values: Array, most: int) -> Array:
    """Evenly spaced draws."""
    return values[:, :: -(-values.shape[1] // most)]


def _shares(mixture: Identified, values: Array, rows: Array | None) -> Iterator[Array]:
    """In chunks of (draw, component, row), the probabilities of these labels, or of all."""
    size = mixture.labels.components * (mixture.labels.count if rows is None else len(rows))
    for span in spans(values.shape[1], max(limits.CHUNK_STACK // (size + mixture.work), 1)):
        logits = mixture.logits(np.ascontiguousarray(values[:, span]), rows)
        if not np.isfinite(shares := scipy.special.softmax(logits, axis=0)).all():
            raise ValueError("Some draws in `idata` have no density under the model.")
        yield np.moveaxis(shares, -1, 0)


def _telling_rows(mixture: Identified, draw: Array) -> Array:
    """As many of each component's rows, so that a small one is matched as surely as a large one."""
    labels, components = next(_shares(mixture, draw, None))[0].argmax(0), mixture.labels.components
    rng, each = np.random.default_rng(0), max(_ROWS // components, _FEWEST_ROWS_EACH)
    own = (rng.permutation(np.flatnonzero(labels == k))[:each] for k in range(components))
    return np.union1d(np.concatenate(list(own)), rng.permutation(len(labels))[: _ROWS // 2])


def _reference(mixture: Identified, values: Array, rows: Array) -> Array:
    """The mean shares of the draws, once they are matched to it."""
    shares = np.concatenate(list(_shares(mixture, values, rows)))
    reference: Array = shares[0]
    for _ in range(_MOST_PASSES):
        order, before = _orders(mixture, shares, reference), reference
        reference = np.take_along_axis(shares, order[..., None], 1).mean(0)
        if np.array_equal(reference, before):
            break
    return reference


def _orders(mixture: Identified, shares: Array, reference: Array) -> Array:
    """(draw, component): which of the draw's components is nearest to it, in KL divergence."""
    gains = np.log(reference + _LEAST_SHARE) @ shares.mT
    order = np.tile(np.arange(len(reference)), (len(shares), 1))
    for own in (np.array(action.components) for action in mixture.symmetries):
        each = gains[:, own[:, None], own]
        order[:, own] = own[np.array([scipy.optimize.linear_sum_assignment(-x)[1] for x in each])]
    return order
