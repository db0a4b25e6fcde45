"""The choice of pairs to test for dependence, in time linear in the number of elements."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from conjmc.checks.ranks import Scores, spread_scores

type Indices = NDArray[np.intp]

# A feature looks for partners among this many on either side of it, and among the hubs.
REACH = 4096
HUBS = 512
BLOCK = 512
# Rank scores that vary less than this are constant but for float32 rounding.
NEGLIGIBLE_SD = 1e-6


@dataclass(frozen=True)
class Features:
    """The scores whose correlations are compared: a location and a spread for each unit.

    The units are the elements, then the average over each variable that has several. Averages
    show dependence that is too thinly shared to see in any pair, as between a hyperparameter
    and a thousand groups.

    Attributes
    ----------
    candidate, reference : ndarray of shape (2 * units, chain, draw)
        Row ``2 * u`` is the location of unit ``u`` and the next its spread. Both samples are
        scaled alike, to a pooled variance of 1.
    members : list of range
        The elements in each unit.
    position : ndarray of shape (units,)
        How far through its variable a unit lies, from 0 to 1.
    siblings : ndarray of shape (units,)
        The size of a unit's variable; 1 for an average.
    """

    candidate: Scores
    reference: Scores
    members: list[range]
    position: NDArray[np.float64]
    siblings: Indices


def build_features(candidate: Scores, reference: Scores, sizes: Sequence[int]) -> Features:
    """Derive features from pooled ranks, whose elements form variables of the given sizes."""
    ends = np.cumsum(sizes)
    averaged = [range(end - size, end) for size, end in zip(sizes, ends, strict=True) if size > 1]
    samples = [_unit_scores(ranks, averaged) for ranks in (candidate, reference)]
    for rows in zip(*samples, strict=True):
        sd = np.concatenate(rows, axis=None).std()
        for row in rows:
            row *= 1 / sd if sd > NEGLIGIBLE_SD else 0
    siblings = [*sizes, *[1] * len(averaged)]
    return Features(
        candidate=samples[0],
        reference=samples[1],
        members=[range(element, element + 1) for element in range(ends[-1])] + averaged,
        position=np.concatenate([(np.arange(size) + 0.5) / size for size in siblings]),
        siblings=np.repeat(siblings, siblings),
    )


def choose_pairs(features: Features, candidate: Scores, reference: Scores) -> Indices:
    """Give each feature two partners, judging by the pilot draws in `candidate` and `reference`.

    One is the feature it is most correlated with in the reference, and the other the one where
    the two samples' correlations differ most. Returns distinct pairs of rows, shaped (pairs, 2).
    """
    # This order puts a[i] near both a[i + 1] and b[i].
    order = np.argsort(features.position.repeat(2), kind="stable")
    hubs = np.argsort(features.siblings.repeat(2), kind="stable")[:HUBS]
    candidate_rows, reference_rows = unit_rows(candidate), unit_rows(reference)
    pairs = []
    for start in range(0, len(order), BLOCK):
        rows = order[start : start + BLOCK]
        partners = np.union1d(order[max(start - REACH, 0) : start + BLOCK + REACH], hubs)
        in_reference = reference_rows[rows] @ reference_rows[partners].T
        in_candidate = candidate_rows[rows] @ candidate_rows[partners].T
        same_unit = rows[:, None] // 2 == partners // 2
        for interest in np.abs(in_reference), np.abs(in_candidate - in_reference):
            interest[same_unit] = 0
            chosen = np.column_stack([rows, partners[interest.argmax(axis=1)]])
            pairs.append(chosen[interest.max(axis=1) > 0])
    return np.unique(np.sort(np.concatenate(pairs), axis=1), axis=0)


def unit_rows(scores: Scores) -> Scores:
    """Flatten, centre and scale rows so that their dot products are correlations."""
    rows = centred(scores).reshape(len(scores), -1)
    length = np.linalg.norm(rows, axis=1, keepdims=True)
    rows /= np.where(length > 0, length, 1)
    return rows


def centred(scores: Scores) -> Scores:
    """Subtract each row's mean, leaving a constant row exactly 0."""
    mean: Scores = scores.mean(axis=(1, 2), keepdims=True, dtype=float).astype(np.float32)
    return scores - mean


def _unit_scores(ranks: Scores, averaged: Sequence[range]) -> Scores:
    scores = np.empty((len(ranks) + len(averaged), 2, *ranks.shape[1:]), dtype=np.float32)
    scores[: len(ranks), 0] = ranks
    scores[: len(ranks), 1] = spread_scores(ranks)
    for unit, members in enumerate(averaged, start=len(ranks)):
        scores[unit] = scores[members.start : members.stop].mean(axis=0, dtype=float)
    return scores.reshape(-1, *ranks.shape[1:])
