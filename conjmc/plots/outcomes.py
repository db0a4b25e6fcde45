"""The predictive density or mass of a quantity, over the histogram of its data, group by group."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from conjmc.families.base import TINY, Frozen
from conjmc.families.fixed import reshaped
from conjmc.numerics.arrays import Array
from conjmc.plots.covariates import Axis
from conjmc.plots.densities import Extent, common_view, frame, grid, interval_text, peak_of
from conjmc.plots.figure import check_panels, ink, new_figure, side_note
from conjmc.plots.marginals import MOST_STEMS, Exact
from conjmc.plots.text import label_text, legend, plain

MOST_GROUPS = 8
_SKEWED = 6  # a positive quantity whose 95% point is this many medians gets a log axis
_FEWEST_IN_A_HISTOGRAM, _MOST_BINS = 20, 50
_POINTS_OF_A_BLEND = 600


@dataclass(frozen=True)
class _Predictive:
    """A group's predictive: the average of its rows', which differ in their trials at most.

    Attributes
    ----------
    rows, weights
        The distinct ones, by their number of trials, and their shares of the group.
    atom
        The probability of exactly 0, for a continuous quantity. The rest is given that it is not.
    log
        Whether the rest is of the common logarithm.
    """

    rows: Exact
    weights: Array
    atom: float
    log: bool = False

    @property
    def discrete(self) -> bool:
        return self.rows.discrete

    def quantiles(self, levels: Sequence[float]) -> Array:
        """The quantiles; of several rows, the outermost."""
        moved = np.array([self.atom + (1 - self.atom) * level for level in levels])
        values = self.rows.element(0).quantiles(list(moved))
        if self.rows.size > 1:
            most = self.rows.element(self.rows.size - 1).quantiles(list(moved))
            values = np.where(moved[:, None] > 0.5, most, values)
        return np.log10(np.maximum(values, TINY)) if self.log else values

    def density(self, x: Array) -> Array:
        at = 10**x if self.log else x
        values = self.rows.density(at).reshape(len(x), -1) @ self.weights / (1 - self.atom)
        values[(at == 0) & (self.atom > 0)] = np.nan
        return np.asarray(values * at * np.log(10) if self.log else values)


def alike_within(
    frozen: Frozen, count: int, groups: Array, trials: Array | None, table: Array | None
) -> bool:
    """Whether each group's rows have one distribution, but for their numbers of trials.

    `frozen` has `count` of them, and `table` the probabilities of a variable of categories.
    """
    if count != len(groups) or count == len(np.unique(groups)):
        return count in (1, len(groups))
    if table is not None:
        marks = table.T
    elif trials is not None:
        marks = np.array([frozen.mean() / trials])
    else:
        probes = Exact(frozen, count, False).element(0).quantiles([0.2, 0.6, 0.99])
        marks = np.array([frozen.mean(), frozen.std(), *map(frozen.cdf, probes)])
    by_group = pd.DataFrame(marks.T).groupby(groups)
    return bool(np.allclose(by_group.min(), by_group.max(), 1e-9, 0, equal_nan=True))


def plot_outcomes(
    frozen: Frozen,
    name: str,
    axis: Axis,
    trials: Array | None,
    points: tuple[Array, Array] | None,
    ci_prob: float,
    *,
    discrete: bool,
) -> Figure:
    """A panel for each group of the axis. An atom at 0 gets a small panel of its own."""
    groups, count = np.unique(axis.predicted), len(axis.predicted)
    check_panels(len(groups))
    rows = Exact(reshaped(frozen, np.ravel, (count,)), count, discrete)
    sizes = np.broadcast_to(0 if trials is None else trials, count)
    members = [np.flatnonzero(axis.predicted == group) for group in groups]
    curves = _scaled([_of_group(rows, places, sizes) for places in members])
    extents = [Extent.of(curve) for curve in curves]
    places, values = points or (np.empty(0), np.empty(0))
    data = [values[(places == group) & ~np.isnan(values)] for group in groups]
    has_atom, log = any(curve.atom for curve in curves), curves[0].log
    rest = [y[y != 0] if has_atom else y for y in data]
    rest = [np.log10(np.maximum(y, TINY)) for y in rest] if log else rest
    view, cut = common_view(extents, discrete)
    view = _with_data(view, np.concatenate(rest))

    figure = new_figure(7.5, 1.4 + max(3, 1.6 * len(groups)))
    widths = [1, 7] if has_atom else [1]
    panels = figure.subplots(
        len(groups), len(widths), sharex="col", squeeze=False, width_ratios=widths
    )
    entries: dict[str, Any] = {}
    for place, (*left, panel) in enumerate(panels):
        curve, n = curves[place], sizes[members[place]]
        entries |= _draw(panel, curve, extents[place], view, rest[place])
        if has_atom:
            _draw_atom(left[0], curve.atom, data[place])
        notes = [] if trials is None else [_trials_text(n.min(), n.max())]
        if place in cut:
            notes.append(interval_text(dataclasses.replace(curve, log=False), ci_prob))
        if beyond := np.count_nonzero((rest[place] < view[0]) | (rest[place] > view[1])):
            notes.append(f"{beyond:,} observed beyond the axis")
        side_note(panel, "; ".join(notes))
        if axis.label:
            title = f"{plain(axis.label)}: {label_text(axis.levels[groups[place]])}"
            panel.set_title(title, loc="left", fontsize="medium")
    top = max(panel.get_ylim()[1] for panel in np.delete(panels[:, -1], cut))
    for panel in panels[cut, -1]:  # on the others' scale, it is as low as it is wide
        panel.set_ylim(0, top)
    panels[-1, -1].set_xlabel(plain(f"{name}, given that it is not 0" if has_atom else name))
    legend(figure, [(artist, label) for label, artist in entries.items()])
    return figure


def _of_group(rows: Exact, places: Array, trials: Array) -> _Predictive:
    _, first, counts = np.unique(trials[places], return_index=True, return_counts=True)
    frozen = reshaped(rows.frozen, lambda x: x[places[first]], (rows.size,))
    atom = 0 if rows.discrete else (frozen.cdf(0.0) - frozen.cdf(-TINY)).item()
    distinct = Exact(frozen, len(first), rows.discrete)
    return _Predictive(distinct, counts / len(places), atom if atom > 1e-12 else 0)


def _scaled(curves: list[_Predictive]) -> list[_Predictive]:
    """On a log axis if all are positive and far too skewed for a linear one."""
    least, median, upper = np.hstack([x.quantiles([0.001, 0.5, 0.95]) for x in curves])
    log = not curves[0].discrete and least.min() >= 0 and np.all(upper > _SKEWED * median)
    return [dataclasses.replace(curve, log=bool(log)) for curve in curves]


def _with_data(view: tuple[float, float], y: Array) -> tuple[float, float]:
    """The view widened to the data, short of outliers that would flatten the rest."""
    low, high = view
    near = y[(y >= 2 * low - high) & (y <= 2 * high - low)]
    return near.min(initial=low), near.max(initial=high)


def _draw(
    panel: Axes, curve: _Predictive, extent: Extent, view: tuple[float, float], y: Array
) -> dict[str, Any]:
    """Draw one group. Returns the legend's entries."""
    (low, high), discrete, entries = view, curve.discrete, dict[str, Any]()
    x = grid(low, high, extent, discrete)
    if len(curve.weights) > 1:  # each row's peak is narrower than their span
        x = np.union1d(x, np.linspace(low, high, _POINTS_OF_A_BLEND).round())
    density, place = curve.density(x), (lambda at: 10**at) if curve.log else np.asarray
    density[np.isinf(density)] = np.nan
    top = peak_of(density, np.inf if discrete else extent.height)
    if as_bars := discrete and high - low < MOST_STEMS:
        entries["predictive"] = panel.bar(x, density, color="C0", alpha=0.8)
    else:
        [entries["predictive"]] = panel.plot(place(x), density, color="C0", label="predictive")
    seen, counts = np.unique(y, return_counts=True)
    # The shares of a few observations would tower over the bars.
    if as_bars and len(y) and (len(y) >= _FEWEST_IN_A_HISTOGRAM or counts.max() < 3 * top * len(y)):
        [entries["observed share"]] = panel.plot(seen, counts / len(y), "o", color=ink(), ms=4)
        top = max(top, counts.max() / len(y))
    elif len(y) >= _FEWEST_IN_A_HISTOGRAM:
        edges = _edges(y, view, discrete)
        heights = np.histogram(y, edges)[0] / len(y) / np.diff(edges)
        style: dict[str, Any] = {"color": ink(), "alpha": 0.2, "fill": True, "linewidth": 0}
        entries["observed"] = panel.stairs(heights, place(edges), **style)
        top = max(top, heights.max())
    elif len(y):
        rug = {"transform": panel.get_xaxis_transform(), "color": ink(), "markersize": 12}
        [entries["observation"]] = panel.plot(place(y), np.full(len(y), 0.04), "|", **rug)
    frame(panel, view, top, discrete, log=curve.log)
    return entries


def _edges(y: Array, view: tuple[float, float], discrete: bool) -> Array:
    """Freedman and Diaconis's bins. Those of whole numbers hold equally many."""
    low, high = view
    wanted = 2 * np.subtract(*np.quantile(y, [0.75, 0.25])) / len(y) ** (1 / 3)
    count = int(np.ceil((high - low) / max(wanted, (high - low) / _MOST_BINS)))
    if not discrete:
        return np.linspace(low, high, count + 1)
    width = np.ceil((high - low + 1) / count)
    return np.asarray(low - 0.5 + width * np.arange(count + 1))


def _draw_atom(panel: Axes, atom: float, y: Array) -> None:
    panel.bar([0], [atom], color="C0", alpha=0.8)
    if len(y):
        panel.plot([0], [np.mean(y == 0)], "o", color=ink(), markersize=4, clip_on=False)
    panel.set(xlim=(-0.8, 0.8), ylim=(0, 1))
    panel.set_xticks([0], ["0"])
    panel.set_ylabel("probability", fontsize="medium")
    panel.set_title(f"{atom:.3g}", fontsize="small", fontweight="normal")
    panel.spines[["top", "right"]].set_visible(False)


def _trials_text(fewest: float, most: float) -> str:
    if fewest == most:
        return f"{most:,.0f} trials"
    return f"averaged over rows of {fewest:,.0f} to {most:,.0f} trials"
