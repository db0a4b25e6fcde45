"""Choose numbers of components: offer too many under relevance priors, and count the survivors."""

from collections.abc import Callable, Sequence

import numpy as np

from conjmc.models.association import canonical_correlations
from conjmc.models.blocks import Structure
from conjmc.models.conditioning import Columns
from conjmc.models.inputs import Array

# How many components the trial fit has; the next offer is made if it uses them all.
OFFERS = (10, 20, 40)
# The posterior probability with which a component must stand out from chance.
_CONFIDENCE = 0.95


def choose_structure(
    n_shared: int | None,
    n_private: Sequence[int | None],
    n_rows: int,
    widths: Sequence[int],
    most_shared: int,
    fit: Callable[[Structure], Sequence[Columns]],
) -> Structure:
    """Fill in the counts that are None. `fit` returns each view's draws under relevance priors."""
    # The noise needs a dimension to itself, and enough rows to be told from the components.
    most = (n_rows - 1) // 2
    limits = [min(width - 1, most) for width in widths]
    room = max(min(sum(limits), most), 1)
    for offer in OFFERS:
        # All are offered as shared: each view's relevance scales switch off those it does not need.
        total = min(offer, room)
        views = fit(Structure(total, (0,) * len(widths)))
        ranks = [_rank(view, n_rows, limit) for view, limit in zip(views, limits, strict=True)]
        crossing = _crossing(views, total, ranks, n_rows)
        if total == room or sum(ranks) - crossing < total:
            break

    if n_shared is None:
        # What belongs to one view alone must be shared if it finds no private place.
        pairs = zip(ranks, n_private, strict=True)
        unplaced = sum(max(rank - crossing - own, 0) for rank, own in pairs if own is not None)
        n_shared = int(np.clip(crossing + unplaced, 1, min(total, most_shared)))
    counts = zip(ranks, n_private, strict=True)
    return Structure(
        n_shared, tuple(max(rank - n_shared, 0) if own is None else own for rank, own in counts)
    )


def _rank(view: Columns, n_rows: int, limit: int) -> int:
    """Count the directions whose variance, over the noise's, the rows suffice to detect."""
    whitened = view.whitened()
    strengths = np.linalg.eigvalsh(whitened.mT @ whitened)
    # Chance alone lifts the noise's largest sample eigenvalue by about this much.
    return min(_count_above(strengths, 2 * np.sqrt(whitened.shape[1] / n_rows)), limit)


def _crossing(views: Sequence[Columns], n_shared: int, ranks: Sequence[int], n_rows: int) -> int:
    """Count the canonical correlations above the largest that unrelated scores would show."""
    if len(views) == 1:
        return 0
    chance = np.sqrt(np.maximum(ranks, 1) / n_rows).sum()
    return _count_above(canonical_correlations(views[0], views[1], n_shared), np.tanh(chance))


def _count_above(draws: Array, threshold: float) -> int:
    return int(np.sum(np.mean(draws > threshold, axis=0) >= _CONFIDENCE))
