"""How far an answer from draws can be trusted."""

import math

import numpy as np

from conjmc.arrays import Array
from conjmc.results.decisions.elements import Elements

# Where a moment is infinite, the largest draw keeps a share of the sum however many there are.
LARGEST_SHARE = 0.01


def is_t_without_mean(elements: Elements) -> bool:
    """Whether two elements differ by so much that no choice has a finite loss."""
    difference = elements.difference(np.arange(2))
    return difference is not None and not np.isfinite(difference.mean())


def standard_error(probability: Array | float, count: int) -> float:
    return math.sqrt(max(np.max(probability * (1 - probability)), 1 / count) / count)
