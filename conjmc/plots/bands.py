"""Predictive intervals along an axis: bands for a curve, and else bars."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from arviz_base import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from conjmc.families.base import Frozen
from conjmc.numerics.arrays import Array
from conjmc.plots.comparison import CUT_OFF
from conjmc.plots.covariates import Axis
from conjmc.plots.densities import Extent, common_view
from conjmc.plots.figure import ink, nested, new_figure, padded, percent, side_note
from conjmc.plots.marginals import HUGE
from conjmc.plots.text import date_ticks, label_text, legend, name_ticks, plain
from conjmc.results.intervals import tail_levels

FEWEST_IN_A_CURVE = 10
ORDERED = "fiuM"  # the kinds of numbers and dates


def plot_bands(
    frozen: Frozen, name: str, axis: Axis, points: tuple[Any, Any] | None, ci_prob: float
) -> Figure:
    """Draw `frozen`, which has a prediction for each place on the axis, or one for all."""
    order = np.argsort(axis.predicted, kind="stable") if axis.levels is not None else slice(None)
    x = axis.shown(axis.predicted)
    points = None if points is None else (axis.shown(points[0]), points[1])
    word, centre = centre_of(frozen)
    bounds = {m: np.broadcast_to(_interval(frozen, m), (2, len(x))) for m in nested(ci_prob)}
    figure = new_figure(7.5, 4.5)
    panel = figure.add_subplot()
    places, points = _on_axis(panel, x, points, x[order])
    ordered = x.dtype.kind in ORDERED
    entries = _draw(panel, places, np.broadcast_to(centre, len(x)), word, bounds, ordered)
    if points is not None and len(points[0]):
        crowd = np.sqrt(len(points[0]))
        style = {"s": np.clip(150 / crowd, 3, 18), "alpha": np.clip(12 / crowd, 0.15, 0.85)}
        entries.append((panel.scatter(*points, color=ink(), lw=0, zorder=3, **style), "observed"))
    if axis.levels is not None:
        _frame_groups(panel, bounds[ci_prob], np.empty(0) if points is None else points[1])
    panel.set(xlabel=plain(axis.label), ylabel=plain(name))
    legend(figure, entries)
    return figure


def centre_of(frozen: Frozen) -> tuple[str, Array]:
    """ArviZ's point estimate and its name, unless that is a mean that does not exist."""
    mean = np.asarray(frozen.mean(), dtype=float)
    if rcParams["stats.point_estimate"] == "mean" and np.isfinite(mean).all():
        return "mean", mean
    return "median", np.asarray(frozen.ppf(0.5), dtype=float)


def _interval(frozen: Frozen, mass: float) -> Array:
    ends = np.array([frozen.ppf(level) for level in tail_levels(mass)])
    return np.asarray(np.clip(ends, -HUGE, HUGE)).reshape(2, -1)


def _frame_groups(panel: Axes, bounds: Array, y: Array) -> None:
    """Set the view, so that a group with no data does not flatten the others."""
    extents = [Extent((low, high), low, high, 0) for low, high in bounds.T]
    view, cut = common_view(extents, discrete=False)
    low, high = np.nanmin([*view, *y]), np.nanmax([*view, *y])
    if cut and low < high:
        panel.set_ylim(padded(low, high))
        side_note(panel, CUT_OFF)


def _on_axis(panel: Axes, x: Any, points: tuple[Any, Any] | None, in_order: Any) -> tuple[Any, Any]:
    """Numbers and dates stand for themselves, and any other label gets a tick."""
    if x.dtype.kind == "M":
        date_ticks(panel.xaxis)
    if x.dtype.kind in ORDERED:
        return x, points
    seen = np.concatenate([in_order, x if points is None else points[0]])
    labels = pd.Index(pd.unique(seen))
    name_ticks(panel.xaxis, list(map(label_text, labels)), 50)
    places = labels.get_indexer(x)
    return places, None if points is None else (labels.get_indexer(points[0]), points[1])


def _draw(
    panel: Axes, x: Any, centre: Array, word: str, bounds: Mapping[float, Array], ordered: bool
) -> list[tuple[Any, str]]:
    order = np.argsort(x, kind="stable")
    x, centre = x[order], centre[order]
    curve = ordered and is_curve(x, centre)
    thickness = float(np.clip(120 / len(np.unique(x)), 0.7, 4))
    entries: list[tuple[Any, str]] = []
    for depth, (mass, (lower, upper)) in enumerate(bounds.items(), 1):
        ends = x, lower[order], upper[order]
        artist: Any
        if curve:
            artist = panel.fill_between(*ends, color="C0", linewidth=0, alpha=0.15 + 0.12 * depth)
        else:
            artist = panel.vlines(*ends, "C0", linewidth=thickness * depth, alpha=0.3 * depth)
        # The inner interval lies on the outer, and so must its key.
        under = entries[-1][0] if entries else ()
        entries.append(((*under, artist), f"{percent(mass)} predictive"))
    [line] = panel.plot(x, centre, "-" if curve else "_", color="C0", markersize=3 + 3 * thickness)
    return [(line, word), *entries]


def is_curve(x: Any, y: Array) -> bool:
    """Whether `y` is a function of the sorted `x` that seldom turns."""
    steps, moved = np.diff(y), x[1:] != x[:-1]
    steps[np.abs(steps) <= 1e-9 * np.ptp(y)] = 0
    turns = np.count_nonzero(np.diff(np.sign(steps[steps != 0])))
    is_function = not any(steps[~moved])
    return bool(is_function and moved.sum() + 1 >= FEWEST_IN_A_CURVE and 4 * turns < moved.sum())
