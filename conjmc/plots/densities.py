"""Density curves of one scalar, and the choice of axis limits that show them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from conjmc.numerics.arrays import Array
from conjmc.plots.figure import percent, round_ticks
from conjmc.plots.marginals import HUGE, MOST_STEMS, Curve
from conjmc.results.intervals import tail_levels

_LEVELS = (0.001, 0.05, 0.25, 0.75, 0.95, 0.999)
_POINTS = 120
# A distribution that is this many times wider than the last would flatten it, so is cut off.
WIDEST = 8
# One this many times narrower is the spike of a vague prior, such as Gamma(0.001, 0.001).
_NARROWEST = 1000


@dataclass(frozen=True)
class Series:
    """The escaped label and the line style of one curve, such as the prior's."""

    label: str
    color: str
    linestyle: str = "-"


@dataclass(frozen=True)
class Extent:
    """The ends of a distribution, its bulk, and the density between its quartiles."""

    ends: tuple[float, float]
    low: float
    high: float
    height: float

    @classmethod
    def of(cls, marginal: Curve) -> "Extent":
        first, lower, q1, q3, upper, last = np.clip(marginal.quantiles(_LEVELS)[:, 0], -HUGE, HUGE)
        reach = (upper - lower) / 2 + 2 * marginal.discrete  # keeps heavy tails out of the view
        height = 0.5 / (q3 - q1) if q3 - q1 > 1e-300 else np.inf
        return cls((first, last), max(first, lower - reach), min(last, upper + reach), height)

    @property
    def width(self) -> float:
        return self.high - self.low

    @property
    def is_vague(self) -> bool:
        """Whether it is a spike with a far tail, which no view shows."""
        return _NARROWEST * self.width < self.ends[1] - self.ends[0]


def draw_densities(
    panel: Axes, curves: Sequence[tuple[Series, Curve]], ci_prob: float
) -> list[str]:
    """Draw lone elements. Returns a note on the first of them, if it is largely out of view."""
    extents, discrete = [Extent.of(marginal) for _, marginal in curves], curves[-1][1].discrete
    low, high = _view(extents, discrete)
    peaks = []
    for place, ((series, marginal), extent) in enumerate(zip(curves, extents, strict=True)):
        shift, last = (place - (len(curves) - 1) / 2) / len(curves), place == len(curves) - 1
        peak = draw_curve(panel, series, marginal, extent, (low, high), shift, filled=last)
        if peak is not None and not _is_spike(extent, extents[-1], discrete):
            peaks.append(peak)
    top = min(max(peaks), 3 * peaks[-1]) if peaks else 0
    frame(panel, (low, high), top, discrete)

    (series, marginal), extent = curves[0], extents[0]
    wide = extent.width > 2 * (high - low + discrete)
    if not (wide or _is_spike(extent, extents[-1], discrete)):
        return []
    return [f"{series.label}: {interval_text(marginal, ci_prob)}"]


def draw_curve(
    panel: Axes,
    series: Series,
    marginal: Curve,
    extent: Extent,
    view: tuple[float, float],
    shift: float,
    *,
    filled: bool,
) -> float | None:
    """Draw it, and return its height; None for a constant. `shift` keeps stems apart."""
    # A dashed curve stays visible over a solid one that is the same.
    style: dict[str, Any] = {"color": series.color, "label": series.label}
    style["zorder"] = 2 + (series.linestyle != "-")
    if not (extent.width or marginal.discrete):
        panel.axvline(extent.low, linestyle=series.linestyle, **style)
        return None
    x = grid(*view, extent, marginal.discrete)
    y = marginal.density(x)
    y[np.isinf(y)] = np.nan
    if marginal.discrete and view[1] - view[0] < MOST_STEMS:
        shifted = x + 0.5 * shift
        panel.plot(shifted[y > 0], y[y > 0], "o", markersize=4, **style)
        panel.vlines(shifted, 0, y, color=series.color)
    else:
        panel.plot(x, y, linestyle=series.linestyle, **style)
        if filled:
            panel.fill_between(x, y, color=series.color, alpha=0.2, linewidth=0)
    return peak_of(y, np.inf if marginal.discrete else extent.height)


def frame(
    panel: Axes, view: tuple[float, float], top: float, discrete: bool, *, log: bool = False
) -> None:
    """Limits and ticks for curves up to the height `top`. A density's own scale is left out.

    If `log`, the view is in powers of ten.
    """
    if top > 0:
        panel.set_ylim(0, 1.08 * top)
    low, high = view
    margin = 0.02 * (high - low) + 0.5 * discrete or 1
    if log:
        panel.set(xscale="log", xlim=10 ** np.clip([low - margin, high + margin], -200, 200))
    else:
        panel.set_xlim(low - margin, high + margin)
        ticks = max(4, int(1.3 * panel.bbox.width / panel.figure.dpi))
        panel.xaxis.set_major_locator(round_ticks(ticks, discrete))
        panel.ticklabel_format(axis="x", scilimits=(-3, 5))
    panel.yaxis.set_visible(discrete)
    panel.spines[["left"]].set_visible(discrete)
    panel.spines[["top", "right"]].set_visible(False)
    panel.set_ylabel("probability", fontsize="medium")


def interval_text(marginal: Curve, ci_prob: float) -> str:
    """The interval in words, for a distribution that the view cuts off."""
    with np.errstate(all="ignore"):
        lower, upper = marginal.quantiles(tail_levels(ci_prob))[:, 0]
    if not max(-lower, upper) < HUGE:
        return f"{percent(ci_prob)} interval ends beyond {HUGE:g}"
    ends = " to ".join(f"{float(f'{end:.3g}'):g}" for end in (lower, upper))
    return f"{percent(ci_prob)} in {ends}"


def common_view(extents: Sequence[Extent], discrete: bool) -> tuple[tuple[float, float], list[int]]:
    """Limits that suit several distributions, such as arms, and which of them are cut off.

    It grows from the narrowest. One that would flatten the rest is left to run through it.
    """
    order = sorted(range(len(extents)), key=lambda i: (extents[i].is_vague, extents[i].width))
    first = next((extents[i] for i in order if extents[i].width), extents[order[0]])
    low, high, cut = first.low, first.high, []
    for place in order:
        extent = extents[place]
        through = extent.low < high and extent.high > low
        wide = through and extent.width > WIDEST * (high - low + discrete)
        if wide or (extent.is_vague and not (first.is_vague or discrete)):
            cut.append(place)
        else:
            low, high = min(low, extent.low), max(high, extent.high)
    return ((np.floor(low), np.ceil(high)) if discrete else (low, high)), sorted(cut)


def _is_spike(extent: Extent, last: Extent, discrete: bool) -> bool:
    return not discrete and _NARROWEST * extent.width < last.width


def _view(extents: Sequence[Extent], discrete: bool) -> tuple[float, float]:
    last = extents[-1]
    width = last.width + discrete
    narrow = [extent for extent in extents if extent.width <= WIDEST * width]
    shown = [extent for extent in narrow if not _is_spike(extent, last, discrete)]
    low, high = min(extent.low for extent in shown), max(extent.high for extent in shown)
    if len(shown) < len(extents):  # leave room to see the others, short of their supports' ends
        low = min(low, max(last.low - width / 3, min(extent.ends[0] for extent in extents)))
        high = max(high, min(last.high + width / 3, max(extent.ends[1] for extent in extents)))
    return (np.floor(low), np.ceil(high)) if discrete else (low, high)


def grid(low: float, high: float, extent: Extent, discrete: bool) -> Array:
    """Points across the view, and as many again across the distribution's own bulk."""
    start, stop = np.clip([extent.low, extent.high], low, high)
    x = np.concatenate([np.linspace(low, high, _POINTS), np.linspace(start, stop, _POINTS)])
    return np.unique(np.round(x) if discrete else x)


def peak_of(density: Array, typical: float) -> float:
    """The highest density, unless that is at the end of the curve, where it may have no bound."""
    positive = density[density > 0]
    if not positive.size:
        return 0.0
    at_an_end = positive.argmax() in (0, len(positive) - 1)
    return float(min(positive.max(), 4 * typical) if at_an_end else positive.max())
