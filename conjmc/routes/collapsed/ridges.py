"""Follows a ridge out from a mode, by maximising over all coordinates but one at each step.

A thin, bent ridge may go on for hundreds of standard deviations, as where a truncated Normal
turns into an exponential. Random moves get only a little way along it.
"""

import functools

import numpy as np

from conjmc.mcmc.proposal import PoorFit
from conjmc.mcmc.search.modes import LogDensity, Mode, find_modes
from conjmc.numerics.arrays import Array

_MOST_STEPS = 60
_AIM, _ASTRAY = 1.5, 8.0  # how far below the crest a straight step lands, in log density
_NEGLIGIBLE, _MUCH = np.log(1e-7), np.log(1e-4)  # of the mode's mass, in one step
_OVERLAP = 0.6  # a standard deviation along the ridge, in steps


@np.errstate(all="ignore")
def along_ridge(log_density: LogDensity, mode: Mode, coordinate: int, sign: float) -> list[Mode]:
    """A chain of Gaussians. Raises `PoorFit` if the ridge has mass as far as it can be followed."""
    others = np.arange(len(mode.centre)) != coordinate

    def across(position: float, points: Array) -> Array:
        return log_density(np.insert(points, coordinate, position, axis=1))

    sd = np.linalg.norm(mode.root[coordinate])
    stride = sign * mode.root @ mode.root[coordinate] / sd
    root = np.linalg.inv(np.linalg.qr(np.linalg.inv(mode.root)[:, others], mode="r"))
    last, chain = mode, list[Mode]()
    for _ in range(_MOST_STEPS):
        ahead = last.centre + stride
        if not np.isfinite(logp := log_density(ahead[None])[0]):
            stride = stride / 3
            continue
        start = Mode(ahead[others], root, logp)
        [crest] = find_modes(functools.partial(across, ahead[coordinate]), [start])
        if (miss := crest.logp - logp) > _ASTRAY:
            stride = stride / 3
            continue
        ahead[others], root = crest.centre, crest.root
        stride = ahead - last.centre
        spread = np.column_stack([np.insert(root, coordinate, 0, axis=0), _OVERLAP * stride])
        chain.append(last := Mode(ahead, spread, crest.logp))
        if last.log_mass < mode.log_mass + _NEGLIGIBLE:
            return chain
        stride = stride * np.sqrt(_AIM / np.clip(miss, _AIM / 2, 4 * _AIM))
    if last.log_mass > mode.log_mass + _MUCH:
        raise PoorFit
    return chain
