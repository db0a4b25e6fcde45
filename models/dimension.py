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
    room = max(min(sum(widths) - len(widths), (n_rows - 1) // 2), 1)
    for offer in OFFERS:
        # All are offered as shared: each view's relevance scales switch off those it does not need.
        total = min(offer, room)
        views = fit(Structure(total, (0,) * len(widths)))
        whitened = [view.whitened()[:, view.informative()] for view in views]
        ranks = [_rank(loadings, n_rows) for loadings in whitened]
        crossing = _crossing(views, total, ranks, n_rows)
        if total == room or _rank(np.concatenate(whitened, axis=1), n_rows) < total:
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


def _rank(whitened: Array, n_rows: int) -> int:
    """Count the directions whose variance stands out from that of all the weaker ones."""
    n_draws, width, n_components = whitened.shape
    variances, count = np.ones((n_draws, width)), min(width, n_components)
    variances[:, :count] += np.linalg.eigvalsh(whitened.mT @ whitened)[:, ::-1][:, :count]
    # Not from the noise's: components to spare can take over part of it.
    weaker = np.cumsum(variances[:, :0:-1], axis=1)[:, ::-1] / np.arange(width - 1, 0, -1)
    # Chance alone lifts the largest sample eigenvalue of pure noise by about this much.
    return _count_above(variances[:, :-1] / weaker - 1, 2 * np.sqrt(width / n_rows))


def _crossing(views: Sequence[Columns], n_shared: int, ranks: Sequence[int], n_rows: int) -> int:
    """Count the canonical correlations above the largest that unrelated scores would show."""
    if len(views) == 1:
        return 0
    chance = np.sqrt(np.maximum(ranks, 1) / n_rows).sum()
    return _count_above(canonical_correlations(views[0], views[1], n_shared), np.tanh(chance))


def _count_above(draws: Array, threshold: float) -> int:
    """Count up to the last of some ordered quantities that is surely above the threshold."""
    above = np.flatnonzero(np.mean(draws > threshold, axis=0) >= _CONFIDENCE)
    return int(above.max(initial=-1)) + 1
