"""A few stages of knowledge about the same variables, side by side."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from conjmc.numerics.arrays import Array
from conjmc.plots.densities import WIDEST, Series, draw_densities
from conjmc.plots.figure import fits, panel_grid, percent
from conjmc.plots.marginals import Marginals
from conjmc.plots.selection import Selection
from conjmc.plots.text import legend, name_ticks, plain, wrapped

type Kind = Literal["auto", "panels", "intervals"]
type Stages = Sequence[tuple[Series, Marginals]]

_MOST_PANELS_OF_ONE = 12
_MOST_TICKS = 60


def arrange(selections: Sequence[Selection], kind: Kind) -> tuple[list[Selection], list[Selection]]:
    """The variables that get a panel for each element, and those that get one for all."""
    if kind not in ("auto", "panels", "intervals"):
        raise ValueError(f"`kind` must be 'auto', 'panels' or 'intervals', not {kind!r}")
    for most in {"auto": (_MOST_PANELS_OF_ONE, 1), "panels": (np.inf,), "intervals": (1,)}[kind]:
        apart = [selection for selection in selections if len(selection.places) <= most]
        together = [selection for selection in selections if len(selection.places) > most]
        if fits(sum(len(selection.places) for selection in apart) + len(together)):
            break
    return apart, together


def grid_for(
    apart: Sequence[Selection], together: Sequence[Selection]
) -> tuple[Figure, list[Axes]]:
    """Titled panels, in the order of `arrange`."""
    figure, panels = panel_grid(sum(len(selection.places) for selection in apart), len(together))
    titles = [wrapped(label) for selection in apart for label in selection.labels()]
    for panel, title in zip(panels, titles + [s.title for s in together], strict=True):
        panel.set_title(title, fontsize="large")
    return figure, panels


def compare(
    apart: Sequence[Selection],
    together: Sequence[Selection],
    stages: Mapping[str, Stages],
    notes: Mapping[str, Sequence[str]],
    ci_prob: float,
) -> Figure:
    """`stages` and `notes` go by variable. The last stage sets the view."""
    figure, panels = grid_for(apart, together)
    unused = iter(panels)
    for selection in apart:
        for place in range(len(selection.places)):
            panel = next(unused)
            curves = [(series, each.element(place)) for series, each in stages[selection.name]]
            said = [*draw_densities(panel, curves, ci_prob), *notes.get(selection.name, ())]
            panel.set_xlabel("\n".join(said), fontsize="small")
    for selection, panel in zip(together, unused, strict=True):
        said = _draw_intervals(panel, stages[selection.name], ci_prob)
        name_ticks(panel.xaxis, selection.labels(named=False), _MOST_TICKS)
        panel.set_xlabel(plain(", ".join(map(str, selection.indexes))), fontsize="medium")
        note = "\n".join([*said, *notes.get(selection.name, ())])
        panel.set_title(note, loc="right", fontsize="small", fontweight="normal")
    fullest_first = sorted(stages.values(), key=len, reverse=True)
    drawn = dict.fromkeys(series for own in fullest_first for series, _ in own)
    keys = [
        Line2D([], [], color=s.color, ls=s.linestyle, marker="" if apart else "o") for s in drawn
    ]
    legend(figure, [(key, series.label) for key, series in zip(keys, drawn, strict=True)])
    return figure


def central(marginals: Marginals, ci_prob: float) -> Array:
    """The lower bounds, the medians and the upper bounds."""
    return marginals.quantiles([(1 - ci_prob) / 2, 0.5, (1 + ci_prob) / 2])


def limit_view(panel: Axes, intervals: Sequence[Array]) -> bool:
    """Cut off the intervals that would flatten the last ones. Returns whether there were any."""
    spans = [(np.nanmin(bounds[0]), np.nanmax(bounds[2])) for bounds in intervals]
    width = spans[-1][1] - spans[-1][0]
    shown = [(low, high) for low, high in spans if high - low <= WIDEST * width]
    if len(shown) == len(spans) or not 0 < width < np.inf:
        return False
    low, high = np.min(shown), np.max(shown)
    panel.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))
    return True


def _draw_intervals(panel: Axes, stages: Stages, ci_prob: float) -> list[str]:
    intervals = [central(marginals, ci_prob) for _, marginals in stages]
    count = intervals[0].shape[1]
    size = float(np.clip(300 / (count * len(stages)), 1, 4))
    for place, ((series, _), bounds) in enumerate(zip(stages, intervals, strict=True)):
        x = np.arange(count) + 0.7 * (place - (len(stages) - 1) / 2) / len(stages)
        style: dict[str, Any] = {"color": series.color}
        style["alpha"] = 1 if place == len(stages) - 1 else 0.55
        panel.vlines(x, bounds[0], bounds[2], linewidth=size / 2, ls=series.linestyle, **style)
        panel.plot(x, bounds[1], "o", markersize=size + 1, label=series.label, **style)
    panel.set_xlim(-0.7, count - 0.3)
    panel.set_ylabel(f"median, {percent(ci_prob)} interval", fontsize="medium")
    return ["the widest intervals are cut off"] if limit_view(panel, intervals) else []
