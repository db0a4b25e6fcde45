"""The predictive probability of each category, beside its observed share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from conjmc.data.codes import Reading
from conjmc.data.containers import axis_labels
from conjmc.data.floats import as_floats
from conjmc.data.labels import Coord, taken
from conjmc.families.base import Frozen
from conjmc.numerics.arrays import Array, Sparse
from conjmc.plots.bands import FEWEST_IN_A_CURVE, ORDERED, is_curve
from conjmc.plots.covariates import Axis, positions
from conjmc.plots.figure import MOST_COLOURS, colours, ink, new_figure
from conjmc.plots.text import date_ticks, label_text, legend, name_ticks, plain

_MOST_BARS, _MOST_TICKS = 150, 50
_BINS = 10

type Entries = list[tuple[Any, str]]


def probabilities(frozen: Frozen, count: int, *, of_counts: bool) -> Array:
    """Rows by categories. For counts, those of one more trial, or NaN for a row without trials."""
    if of_counts:
        mean = np.atleast_2d(frozen.mean())
        return np.asarray(mean / mean.sum(-1, keepdims=True))
    return np.atleast_2d(np.stack([frozen.pmf(k) for k in range(count)], -1))


def as_counts(name: str, values: Any, labels: Any, numbers: Reading | None) -> Sparse:
    """Rows by categories, from such a table, or from each row's category."""
    if np.ndim(values) == 1:
        return _indicators(positions(name, values, labels, numbers), len(labels))
    counts = np.nan_to_num(as_floats(name, values))
    if counts.shape[1:] != (len(labels),):
        raise ValueError(f"`observed` must have a count for each of {len(labels)} categories")
    coord = Coord(labels, labels.name or name)
    if coord.reads(columns := axis_labels(values, 1)):
        counts = taken(counts, coord.order(name, columns), 1)
    return scipy.sparse.csr_array(counts)


def _indicators(places: Array, count: int) -> Sparse:
    """A row for each place, which is empty if that is missing."""
    [seen] = np.nonzero(places >= 0)
    cells = np.ones(len(seen)), (seen, places[seen])
    return scipy.sparse.csr_array(cells, shape=(len(places), count))


def plot_categories(
    table: Array, labels: Any, name: str, axis: Axis, points: tuple[Any, Sparse] | None
) -> Figure:
    """Draw a `table` of probabilities, with a row for each place on the axis or one for all.

    Rows at the same place are averaged. `points` are places, and their counts by category.
    """
    table = np.broadcast_to(table, (len(axis.predicted), len(labels)))
    ordered = axis.predicted.dtype.kind in ORDERED
    by_place = pd.DataFrame(table).groupby(axis.predicted, sort=ordered)
    predicted = by_place.mean()
    averaged = np.any((by_place.max() - by_place.min()).to_numpy() > 1e-9)
    x = axis.shown(predicted.index.to_numpy())
    # Of yes and no, the yes says it all, and a rare one would be lost beside its complement.
    kept = [1] if axis.label and list(labels) == [0, 1] else list(range(len(labels)))
    names = [label_text(labels[k]) for k in kept]
    crowded = len(x) * len(kept) > _MOST_BARS
    continuous = x.dtype.kind in ORDERED and len(x) >= FEWEST_IN_A_CURVE
    if axis.levels is not None:  # numbers may merely name the groups
        continuous = continuous and crowded and bool(np.all(x[1:] > x[:-1]))
    as_bars = not axis.label or not (continuous or crowded)
    # Categories lie along the axis, and groups take the colours, where those would be too many.
    swap = not axis.label or (as_bars and len(kept) > max(len(x), FEWEST_IN_A_CURVE))
    if not swap and len(kept) > MOST_COLOURS:
        raise ValueError(
            f"`{name}` has {len(kept):,} categories, and up to {MOST_COLOURS} can be drawn along "
            f"`{axis.label}`. Pass `data` with a single row."
        )

    figure = new_figure(np.clip(len(x) * len(kept) / 5, 7.5, 12) if as_bars else 7.5, 4.5)
    panel, heights = figure.add_subplot(), predicted.to_numpy()[:, kept]
    if continuous:
        entries = _draw_lines(panel, x, heights, names, ordered=True)
        places, shares = x, np.empty((0, len(kept)))
        if points is not None:
            places, shares = _binned(axis.shown(points[0]), points[1])
            shares = shares[:, kept]
        if x.dtype.kind == "M":
            date_ticks(panel.xaxis)
    else:
        ticks = list(map(label_text, x))
        shares = np.full(heights.shape, np.nan)
        if points is not None:
            shares = _shares(*points).reindex(predicted.index).to_numpy()[:, kept]
        if swap:
            heights, shares, ticks, names = heights.T, shares.T, names, ticks
        if as_bars:
            places, entries = _draw_bars(panel, heights, names)
        else:
            places = np.arange(len(ticks))
            entries = _draw_lines(panel, places, heights, names, ordered=False)
        name_ticks(panel.xaxis, ticks, _MOST_TICKS)
    if len(entries) == 1:
        entries = [(entries[0][0], "predictive")]
    if np.isfinite(shares).any():
        entries.append(_draw_shares(panel, places, shares, on_bars=as_bars))
    what = f"probability of {name} = {labels[1]}" if len(kept) == 1 < len(labels) else "probability"
    xlabel = (name if swap else axis.label) + ("\n(averaged over the rows)" if averaged else "")
    panel.set(xlabel=plain(xlabel), ylabel=plain(what))
    panel.set_ylim(bottom=0 if as_bars else -0.02 * panel.get_ylim()[1])
    legend(figure, entries, plain(axis.label if swap else name) if len(names) > 1 else None)
    return figure


def _shares(places: Any, counts: Sparse) -> pd.DataFrame:
    which, distinct = pd.factorize(places)
    totals = (_indicators(which, len(distinct)).T @ counts).toarray()
    return pd.DataFrame(totals / totals.sum(1, keepdims=True), distinct)


def _binned(x: Any, counts: Sparse) -> tuple[Any, Array]:
    """The shares at each `x`; among single trials at many, in runs of equally many rows."""
    places, many = pd.Series(x), len(np.unique(x)) > 2 * _BINS
    if many and counts.sum() < _BINS * len(np.unique(x)):
        places = places.groupby(np.ceil(places.rank(pct=True) * _BINS)).transform("mean")
    shares = _shares(places.to_numpy(), counts)
    return shares.index.to_numpy(), shares.to_numpy()


def _draw_bars(panel: Axes, heights: Array, names: Sequence[str]) -> tuple[Array, Entries]:
    """A cluster for each row, with a colour for each column. Returns where the bars are too."""
    width = 0.8 / len(names)
    places = np.arange(len(heights))[:, None] + width * (np.arange(len(names)) + 0.5) - 0.4
    bars = [
        panel.bar(x, y, width, color=colour, alpha=0.8)
        for x, y, colour in zip(places.T, heights.T, colours(len(names)), strict=True)
    ]
    return places, list(zip(bars, names, strict=True))


def _draw_lines(
    panel: Axes, x: Any, heights: Array, names: Sequence[str], *, ordered: bool
) -> Entries:
    style = "-" if ordered and all(is_curve(x, y) for y in heights.T) else "_"
    lines = [
        panel.plot(x, y, style, color=colour, markeredgewidth=2)[0]
        for y, colour in zip(heights.T, colours(len(names)), strict=True)
    ]
    return list(zip(lines, names, strict=True))


def _draw_shares(panel: Axes, x: Any, shares: Array, *, on_bars: bool) -> tuple[Any, str]:
    count = shares.shape[1]
    places = x.T if on_bars else [x] * count
    for at, y, colour in zip(places, shares.T, colours(count), strict=True):
        shade = ink() if on_bars or count == 1 else colour
        panel.plot(at, y, "o", color=shade, markersize=4, clip_on=False, label="observed share")
    return Line2D([], [], color=ink(), ls="", marker="o", markersize=4), "observed share"
