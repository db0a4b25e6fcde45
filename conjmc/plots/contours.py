"""Regions of highest density, as the joint plots draw them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from conjmc.numerics.arrays import Array
from conjmc.plots.figure import ink, percent
from conjmc.plots.surfaces import Surface
from conjmc.plots.text import legend

_SHADE = 0.22


def draw_regions(
    panel: Axes, nodes: Array, surface: Surface, masses: Sequence[float], colour: str
) -> list[Any]:
    """Shade the smallest region with each mass, at `nodes` in place of the surface's.

    Returns the artists. A flat density has no such regions, and is shaded throughout.
    """
    # Beside an infinite density, a contour could not be placed between two nodes.
    logps = np.clip(surface.log_density, surface.level(0.9999) - 5, surface.level(1e-4) + 5)
    levels = [] if surface.is_flat else sorted({surface.level(mass) for mass in masses})
    shade: dict[str, Any] = {"colors": colour, "alpha": _SHADE}
    artists = [
        panel.contourf(*nodes, logps, [level, logps.max() + 1], **shade)
        for level in levels or [logps.min() - 1]
    ]
    if levels:
        artists.append(panel.contour(*nodes, logps, levels, colors=colour, linestyles="solid"))
    return artists


def title_of(stage: str, surface: Surface) -> str:
    return stage + (", uniform" if surface.is_flat else "" if surface.exact else ", from draws")


def explain_regions(figure: Figure, masses: Sequence[float]) -> None:
    keys = [
        (Patch(color=ink(), alpha=1 - (1 - _SHADE) ** depth, lw=0), f"{percent(mass)} of the mass")
        for depth, mass in enumerate(masses, 1)
    ]
    legend(figure, keys)
