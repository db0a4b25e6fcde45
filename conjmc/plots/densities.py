"""Several distributions of one scalar, in a view that suits the last of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from conjmc.arrays import Array
from conjmc.plots.figure import percent
from conjmc.plots.marginals import MOST_STEMS, Marginals

_LEVELS = (0.001, 0.05, 0.25, 0.75, 0.95, 0.999)
_POINTS = 120
# A distribution that is this many times wider than the last would flatten it, so is cut off.
WIDEST = 8
# One this many times narrower is the spike of a vague prior, such as Gamma(0.001, 0.001).
_NARROWEST = 1000


@dataclass(frozen=True)
class Series:
    """How one stage of knowledge is named and drawn. The label is escaped."""

    label: str
    color: str
    linestyle: str = "-"


@dataclass(frozen=True)
class _Extent:
    """The ends of a distribution, its bulk, and the density between its quartiles."""

    ends: tuple[float, float]
    low: float
    high: float
    height: float

    @classmethod
    def of(cls, marginal: Marginals) -> "_Extent":
        first, lower, q1, q3, upper, last = np.clip(marginal.quantiles(_LEVELS)[:, 0], -1e99, 1e99)
        reach = (upper - lower) / 2 + 2 * marginal.discrete  # keeps heavy tails out of the view
        height = 0.5 / (q3 - q1) if q3 - q1 > 1e-300 else np.inf
        return cls((first, last), max(first, lower - reach), min(last, upper + reach), height)


def draw_densities(
    panel: Axes, curves: Sequence[tuple[Series, Marginals]], ci_prob: float
) -> list[str]:
    """Draw lone elements. Returns a note on the first of them, if it is largely out of view."""
    extents, discrete = [_Extent.of(marginal) for _, marginal in curves], curves[-1][1].discrete
    low, high = _view(extents, discrete)
    peaks = []
    for place, ((series, marginal), extent) in enumerate(zip(curves, extents, strict=True)):
        # A dashed curve stays visible over a solid one that is the same.
        style: dict[str, Any] = {"color": series.color, "label": series.label}
        style["zorder"] = 2 + (series.linestyle != "-")
        x = _grid(low, high, extent, discrete)
        if extent.low == extent.high and not discrete:
            panel.axvline(extent.low, linestyle=series.linestyle, **style)
            continue
        y = marginal.density(x)
        y[np.isinf(y)] = np.nan
        if discrete and high - low < MOST_STEMS:
            shifted = x + 0.5 * (place - (len(curves) - 1) / 2) / len(curves)
            panel.plot(shifted[y > 0], y[y > 0], "o", markersize=4, **style)
            panel.vlines(shifted, 0, y, color=series.color)
        else:
            panel.plot(x, y, linestyle=series.linestyle, **style)
            if place == len(curves) - 1:
                panel.fill_between(x, y, color=series.color, alpha=0.2, linewidth=0)
        if not _is_spike(extent, extents[-1], discrete):
            peaks.append(_peak(y, np.inf if discrete else extent.height))
    if peaks and peaks[-1] > 0:
        panel.set_ylim(0, 1.08 * min(max(peaks), 3 * peaks[-1]))
    margin = 0.02 * (high - low) + 0.5 * discrete or 1
    panel.set_xlim(low - margin, high + margin)
    panel.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=discrete))
    panel.ticklabel_format(axis="x", scilimits=(-3, 5))
    panel.yaxis.set_visible(discrete)
    panel.spines[["left"]].set_visible(discrete)
    panel.spines[["top", "right"]].set_visible(False)
    panel.set_ylabel("probability", fontsize="medium")

    (series, marginal), extent = curves[0], extents[0]
    wide = extent.high - extent.low > 2 * (high - low + discrete)
    if not (wide or _is_spike(extent, extents[-1], discrete)):
        return []
    lower, upper = marginal.quantiles([(1 - ci_prob) / 2, (1 + ci_prob) / 2])[:, 0]
    ends = " to ".join(f"{float(f'{end:.3g}'):g}" for end in (lower, upper))
    return [f"{series.label}: {percent(ci_prob)} in {ends}"]


def _is_spike(extent: _Extent, last: _Extent, discrete: bool) -> bool:
    return not discrete and _NARROWEST * (extent.high - extent.low) < last.high - last.low


def _view(extents: Sequence[_Extent], discrete: bool) -> tuple[float, float]:
    last = extents[-1]
    width = last.high - last.low + discrete
    narrow = [extent for extent in extents if extent.high - extent.low <= WIDEST * width]
    shown = [extent for extent in narrow if not _is_spike(extent, last, discrete)]
    low, high = min(extent.low for extent in shown), max(extent.high for extent in shown)
    if len(shown) < len(extents):  # leave room to see the others, short of their supports' ends
        low = min(low, max(last.low - width / 3, min(extent.ends[0] for extent in extents)))
        high = max(high, min(last.high + width / 3, max(extent.ends[1] for extent in extents)))
    return (np.floor(low), np.ceil(high)) if discrete else (low, high)


def _grid(low: float, high: float, extent: _Extent, discrete: bool) -> Array:
    """Points across the view, and as many again across the distribution's own bulk."""
    start, stop = np.clip([extent.low, extent.high], low, high)
    own = np.linspace(start, stop, _POINTS)
    x = np.concatenate([np.linspace(low, high, _POINTS), own])
    return np.unique(np.round(x) if discrete else x)


def _peak(density: Array, typical: float) -> float:
    """The highest density, unless that is at the end of the curve, where it may have no bound."""
    positive = density[density > 0]
    if not positive.size:
        return 0.0
    at_an_end = positive.argmax() in (0, len(positive) - 1)
    return float(min(positive.max(), 4 * typical) if at_an_end else positive.max())
