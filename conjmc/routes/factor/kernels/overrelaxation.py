"""Each normal draw goes past its mean by a share of the last one's distance from it.

That speeds the slow components several times over (Adler, Physical Review D 23, 1981).
"""

import numpy as np

from conjmc.numerics.arrays import Array

OVERRELAXATION = 0.6


def fresh_sd(overrelaxation: Array | float) -> Array:
    """The size of noise with which an overrelaxed draw keeps its variance."""
    return np.asarray(np.sqrt((1 - overrelaxation) / (1 + overrelaxation)))
