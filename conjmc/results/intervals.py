"""Credible intervals."""

import numpy as np


def probability(ci_prob: float | None) -> float:
    """The mass of an interval, which defaults to ArviZ's `stats.ci_prob`."""
    if ci_prob is None:
        from arviz_base import rcParams  # slow to import

        ci_prob = rcParams["stats.ci_prob"]
    if not (isinstance(ci_prob, float | np.floating) and 0 < ci_prob < 1):
        raise ValueError(f"`ci_prob` must be between 0 and 1, not {ci_prob!r}")
    return float(ci_prob)


def tail_levels(mass: float) -> tuple[float, float]:
    """The levels of an equal-tailed interval's ends."""
    return (1 - mass) / 2, (1 + mass) / 2


def interval_ends(ci_prob: float | None) -> dict[str, float]:
    """The `tail_levels`, by ArviZ's names for their columns."""
    mass = probability(ci_prob)
    lower, upper = tail_levels(mass)
    return {f"eti{100 * mass:g}_lb": lower, f"eti{100 * mass:g}_ub": upper}
