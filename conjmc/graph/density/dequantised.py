"""A continuous coordinate for a discrete variable, which gives each value an interval."""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
import scipy

from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array


@dataclass(frozen=True)
class Dequantised:
    """A transform to the logit of a place in the `support`, of which each value has a unit length.

    The density is level within a unit, so its integral is the sum over the values.
    """

    support: range
    dtype: str

    def centres(self, values: Array) -> Array:
        """The coordinate of each value, or of the nearer end for one outside the support."""
        count = len(self.support)
        places = np.clip(np.asarray(values, dtype=float) - self.support.start, 0, count - 1)
        return np.asarray(scipy.special.logit((places + 0.5) / count))

    def forward(self, value: Symbol, *_: Symbol) -> Symbol:
        return pt.log((value - self.support.start + 0.5) / (self.support.stop - 0.5 - value))

    def backward(self, free: Symbol, *_: Symbol) -> Symbol:
        count = len(self.support)
        place = pt.minimum(pt.floor(count * pt.sigmoid(free)), count - 1)
        return place.astype(self.dtype) + self.support.start

    def log_jac_det(self, free: Symbol, *_: Symbol) -> Symbol:
        return np.log(len(self.support)) - pt.softplus(free) - pt.softplus(-free)
