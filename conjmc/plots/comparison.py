"""Panels that compare distributions of the same variables, such as prior and posterior."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from conjmc.numerics.arrays import Array
from conjmc.plots.densities import WIDEST, Series, draw_densities
from conjmc.plots.figure import fits, padded, panel_grid, percent, side_note
from conjmc.plots.marginals import Marginals
from conjmc.plots.selection import Selection
from conjmc.plots.text import legend, name_ticks, plain, wrapped
from conjmc.results.intervals import tail_levels

type Kind = Literal["auto", "panels", "intervals"]
# A panel, with the variable that it shows, and the element unless it shows them all.
type Cell = tuple[Axes, Selection, int | None]
type Stages = Sequence[tuple[Series, Marginals]]

_MOST_PANELS_OF_ONE = 12
_MOST_TICKS = 60
CUT_OFF = "the widest intervals are cut off"


def grid_for(selections: Sequence[Selection], kind: Kind) -> tuple[Figure, list[Cell]]:
    """Titled panels: one for each element of a small variable, then one for each large one."""
    if kind not in ("auto", "panels", "intervals"):
        raise ValueError(f"`kind` must be 'auto', 'panels' or 'intervals', not {kind!r}")
    for most in {"auto": (_MOST_PANELS_OF_ONE, 1), "panels": (np.inf,), "intervals": (1,)}[kind]:
        apart = [selection for selection in selections if len(selection.places) <= most]
        together = [selection for selection in selections if len(selection.places) > most]
        if fits(sum(len(selection.places) for selection in apart) + len(together)):
            break
    shown: list[tuple[Selection, int | None, str]] = [
        (x, place, wrapped(label)) for x in apart for place, label in enumerate(x.labels())
    ]
    figure, panels = panel_grid(len(shown), len(together))
    shown += [(selection, None, selection.title) for selection in together]
    cells = []
    for panel, (selection, place, title) in zip(panels, shown, strict=True):
        panel.set_title(title, fontsize="large")
        cells.append((panel, selection, place))
    return figure, cells


def compare(
    selections: Sequence[Selection],
    kind: Kind,
    stages: Mapping[str, Stages],
    notes: Mapping[str, Sequence[str]],
    ci_prob: float,
) -> Figure:
    """Draw the `stages` and `notes` of each variable. Its last stage sets the view."""
    figure, cells = grid_for(selections, kind)
    for panel, selection, place in cells:
        if place is not None:
            curves = [(series, each.element(place)) for series, each in stages[selection.name]]
            said = [*draw_densities(panel, curves, ci_prob), *notes.get(selection.name, ())]
            panel.set_xlabel("\n".join(said), fontsize="small")
        else:
            said = _draw_intervals(panel, stages[selection.name], ci_prob)
            name_ticks(panel.xaxis, selection.labels(named=False), _MOST_TICKS)
            panel.set_xlabel(plain(", ".join(map(str, selection.indexes))), fontsize="medium")
            side_note(panel, "\n".join([*said, *notes.get(selection.name, ())]))
    fullest_first = sorted(stages.values(), key=len, reverse=True)
    drawn = dict.fromkeys(series for each in fullest_first for series, _ in each)
    marker = "o" if all(place is None for _, _, place in cells) else ""
    keys = [(Line2D([], [], color=s.color, ls=s.linestyle, marker=marker), s.label) for s in drawn]
    legend(figure, keys)
    return figure


def central(marginals: Marginals, ci_prob: float) -> Array:
    """The lower bounds, the medians and the upper bounds."""
    lower, upper = tail_levels(ci_prob)
    return marginals.quantiles([lower, 0.5, upper])


def limit_view(panel: Axes, intervals: Sequence[Array]) -> bool:
    """Cut off the intervals that would flatten the last ones. Returns whether there were any."""
    spans = [(np.nanmin(bounds[0]), np.nanmax(bounds[2])) for bounds in intervals]
    width = spans[-1][1] - spans[-1][0]
    shown = [(low, high) for low, high in spans if high - low <= WIDEST * width]
    if len(shown) == len(spans) or not 0 < width < np.inf:
        return False
    panel.set_ylim(padded(np.min(shown), np.max(shown)))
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
    return [CUT_OFF] if limit_view(panel, intervals) else []
