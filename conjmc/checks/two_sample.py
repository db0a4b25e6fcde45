"""Tests that two sets of chains share one distribution, on arrays of (element, chain, draw).

Every test compares the mean of one bounded score between the candidate and the reference.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # loads scipy.special on first use; `import pymc` does not load it

from conjmc.checks.convergence import Vector, effective_size
from conjmc.checks.pair_selection import build_features, centred, choose_pairs, unit_rows
from conjmc.checks.ranks import Draws, Scores, pooled_ranks, spread_scores

MARGINAL_CHECKS = ("location", "spread", "lower_tail", "upper_tail")
DEPENDENCE_CHECKS = ("correlation", "spread_dependence")

# Half the promised 1%, since the far tail of each test's null distribution is approximate.
FAMILY_LEVEL = 0.005
TAIL_MASS = 0.025
# The start of each chain chooses the pairs and the rest tests them, so the choice is no bias.
PILOT_SHARE = 0.2
MIN_DRAWS_PER_CHAIN = 10
# An ESS sums autocorrelations over a window several correlation times wide, so the variance it
# implies rests on about one independent window per this many effective draws.
ESS_PER_DEGREE_OF_FREEDOM = 6
# A chain that never moved says nothing of its autocorrelation: it may have missed a sticky state.
ESS_OF_CONSTANT_CHAIN = 100.0
# Keeps float32 rounding in the scores of duplicated elements from counting as a difference.
MIN_VARIANCE = 1e-12
BATCH = 256


@dataclass(frozen=True)
class Outcome:
    """One test.

    Attributes
    ----------
    check : str
        One of `MARGINAL_CHECKS` or `DEPENDENCE_CHECKS`.
    z : float
        Candidate minus reference, as the normal deviate with the test's p-value.
    elements : range
        The element tested, or those of a variable whose average was tested.
    partner : range or None
        Likewise, the other member of a pair.
    """

    check: str
    z: float
    elements: range
    partner: range | None = None


@dataclass(frozen=True)
class Comparison:
    """All the tests of two samples."""

    outcomes: tuple[Outcome, ...]

    @property
    def critical_z(self) -> float:
        """The size of z at which a test fails: Bonferroni's, as the tests are dependent."""
        return float(-scipy.special.ndtri(FAMILY_LEVEL / 2 / len(self.outcomes)))


def compare_samples(candidate: Sequence[Draws], reference: Sequence[Draws]) -> Comparison:
    """Test the marginals and the dependence of two samples, each given as an array a variable."""
    ranked = [pooled_ranks(variable) for variable in zip(candidate, reference, strict=True)]
    candidate_ranks, reference_ranks = (np.concatenate(side) for side in zip(*ranked, strict=True))
    del ranked
    sizes = [len(variable) for variable in reference]
    return Comparison(
        (
            *_test_marginals(candidate_ranks, reference_ranks),
            *compare_dependence(candidate_ranks, reference_ranks, sizes),
        )
    )


@dataclass(frozen=True)
class _MeanScore:
    """The mean of each row of scores in one sample, and what its precision depends on."""

    mean: Vector
    variance: Vector
    ess: Vector
    draws: int


def _mean_score(scores: Scores, ess_if_constant: Vector | float) -> _MeanScore:
    ess = effective_size(scores)
    return _MeanScore(
        mean=scores.mean(axis=(1, 2), dtype=float),
        variance=scores.var(axis=(1, 2), dtype=float),
        ess=np.where(np.isnan(ess), ess_if_constant, ess),
        draws=scores.shape[1] * scores.shape[2],
    )


def _welch_z(candidate: _MeanScore, reference: _MeanScore) -> Vector:
    """Run Welch's test on effective sample sizes, and express its p-values as normal deviates."""
    sides = candidate, reference
    pooled = sum(side.variance * side.draws for side in sides) / sum(side.draws for side in sides)
    # A sample that happens to see few rare events underestimates its own variance, and one that
    # sees many has more than the pooled variance. The larger is safe both ways.
    errors = [np.maximum(side.variance, pooled) / side.ess + MIN_VARIANCE for side in sides]
    total = errors[0] + errors[1]
    freedom = total**2 / sum(
        error**2 * ESS_PER_DEGREE_OF_FREEDOM / side.ess
        for error, side in zip(errors, sides, strict=True)
    )
    t = (candidate.mean - reference.mean) / np.sqrt(total)
    tail = np.maximum(scipy.special.stdtr(freedom, -np.abs(t)), np.finfo(float).tiny)
    z: Vector = np.copysign(scipy.special.ndtri(tail), t)
    return z


def _test_marginals(candidate: Scores, reference: Scores) -> Iterator[Outcome]:
    for start in range(0, len(reference), BATCH):
        sides = (_marginal_means(ranks[start : start + BATCH]) for ranks in (candidate, reference))
        for check, in_candidate, in_reference in zip(MARGINAL_CHECKS, *sides, strict=True):
            for element, z in enumerate(_welch_z(in_candidate, in_reference), start):
                yield Outcome(check, float(z), range(element, element + 1))


def _marginal_means(ranks: Scores) -> list[_MeanScore]:
    location = _mean_score(ranks, ESS_OF_CONSTANT_CHAIN)
    tails = ((sign * ranks > 0.5 - TAIL_MASS).astype(np.float32) for sign in (-1, 1))
    return [location, *(_mean_score(s, location.ess) for s in (spread_scores(ranks), *tails))]


def compare_dependence(
    candidate: Scores, reference: Scores, sizes: Sequence[int]
) -> Iterator[Outcome]:
    """Test the pooled ranks of elements, which form variables of the given sizes, in pairs."""
    features = build_features(candidate, reference, sizes)
    candidate_pilot, candidate_rest = _split_off_pilot(features.candidate)
    reference_pilot, reference_rest = _split_off_pilot(features.reference)
    pairs = choose_pairs(features, candidate_pilot, reference_pilot)
    for start in range(0, len(pairs), BATCH):
        batch = pairs[start : start + BATCH]
        left, right = batch.T
        correlation = np.vecdot(unit_rows(reference_pilot[left]), unit_rows(reference_pilot[right]))
        in_candidate, in_reference = (
            _mean_score(_pair_scores(rest[left], rest[right], correlation), ESS_OF_CONSTANT_CHAIN)
            for rest in (candidate_rest, reference_rest)
        )
        for (first, second), z in zip(batch, _welch_z(in_candidate, in_reference), strict=True):
            involves_spread = bool(first % 2 or second % 2)
            yield Outcome(
                DEPENDENCE_CHECKS[involves_spread],
                float(z),
                elements=features.members[first // 2],
                partner=features.members[second // 2],
            )


def _split_off_pilot(scores: Scores) -> list[Scores]:
    return np.split(scores, [int(PILOT_SHARE * scores.shape[2])], axis=2)


def _pair_scores(left: Scores, right: Scores, correlation: Scores) -> Scores:
    """Score draws by their influence on a correlation that is near the given one.

    Unlike the plain product, this stays sensitive close to a correlation of 1.
    """
    left, right = centred(left), centred(right)
    scores: Scores = left * right - correlation[:, None, None] / 2 * (left**2 + right**2)
    return scores
