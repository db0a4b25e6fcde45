"""Labels for points, placed so that none covers another."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.transforms import Bbox

from conjmc.numerics.arrays import Array
from conjmc.plots.figure import ink

# Where a label may go, nearest first: a gap in points, and a direction.
_GAPS = (5, 14, 26, 42, 62)
_ANGLES = np.radians([0, 180, 90, 270, 45, 135, 315, 225, 20, 160, 340, 200, 70, 110, 290, 250])


def label_points(panel: Axes, points: Array, labels: Sequence[str]) -> int:
    """Label the first points in turn, while there is room, and return how many were.

    Call it last: it measures the finished figure.
    """
    figure = panel.figure
    assert isinstance(figure, Figure)
    figure.draw_without_rendering()
    pixels, frame = figure.dpi / 72, panel.get_window_extent()
    spots = panel.transData.transform(points)
    taken = [_around(spot, 3 * pixels) for spot in spots]
    halo = [withStroke(linewidth=2.5, foreground=panel.get_facecolor())]
    style: dict[str, Any] = {"fontsize": "small", "ha": "center", "va": "center", "zorder": 5}
    style["path_effects"] = halo
    written: list[Bbox] = []
    for point, spot, label in zip(points, spots, labels, strict=False):
        trial = panel.text(0, 0, label, **style)
        half = np.array(trial.get_window_extent().size) / 2 + pixels
        trial.remove()
        for gap, angle in itertools.product(_GAPS, _ANGLES):
            direction = np.array([np.cos(angle), np.sin(angle)])
            shift = direction * gap * pixels + half * np.clip(2 * direction, -1, 1)
            box = _around(spot + shift, half)
            if box.count_overlaps(taken) or not all(frame.contains(*x) for x in box.get_points()):
                continue
            leader = [_around(x, pixels) for x in np.linspace(spot, spot + shift, gap // 3)]
            if any(dot.count_overlaps(written) for dot in leader):
                continue
            line = {"arrowstyle": "-", "color": ink(), "linewidth": 0.5, "shrinkA": 0}
            arrow = line if gap > _GAPS[0] else None
            text = panel.annotate(
                label, point, shift / pixels, textcoords="offset points", arrowprops=arrow, **style
            )
            text.set_in_layout(False)
            taken += [box, *leader]
            written.append(box)
            break
    return len(written)


def _around(centre: Array, half: Array | float) -> Bbox:
    return Bbox(np.array([centre - half, centre + half]))
