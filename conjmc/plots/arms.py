"""`plot_arms`: the elements of one variable, such as an experiment's arms, on one axis."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from conjmc.errors import quoted
from conjmc.plots.comparison import central
from conjmc.plots.densities import Extent, Series, common_view, draw_curve, frame, interval_text
from conjmc.plots.figure import MOST_COLOURS, colours, even_grid, nested, percent
from conjmc.plots.marginals import HUGE, Drawn, Marginals
from conjmc.plots.model_fit import Fit, Sampled, Source
from conjmc.plots.selection import Selection, select
from conjmc.plots.text import legend, plain, shortened, wrapped
from conjmc.results.intervals import probability
from conjmc.results.tree import posterior_group

_MOST_OVERLAID, _MOST_FILLED, _MOST_ARMS = 8, 4, 100
_MOST_NOTES, _NOTE_WIDTH = 3, 45


def plot_arms(
    model_or_posterior: Any,
    name: str,
    *,
    idata: xr.DataTree | None = None,
    dim: str | None = None,
    coords: Mapping[str, Any] | None = None,
    kind: Literal["auto", "densities", "intervals"] = "auto",
    ci_prob: float | None = None,
    labeller: Any = None,
    random_seed: Any = 0,
) -> Figure:
    """Draw the posteriors of a variable's elements on one axis.

    Parameters
    ----------
    model_or_posterior : pymc.Model, Posterior or DataTree
        The result of a sampler serves as it is.
    name : str
        A free variable or a Deterministic.
    dim : str, optional
        The dim of the arms; by default the first. Each label of the other dims gets a panel.
    kind : {"auto", "densities", "intervals"}
        Densities laid over each other, for up to 20 arms, or a row with an interval for each of
        up to 100. "auto" takes intervals for over 8.
    idata, coords, ci_prob, labeller, random_seed
        As in `plot_prior_posterior`.
    """
    ci_prob, source = probability(ci_prob), _source(model_or_posterior, idata, random_seed)
    if not isinstance(name, str) or name not in source.layout:
        known = quoted(map(str, source.layout), 20)
        raise KeyError(f"`{name}` is not a variable of the posterior, which has {known}")
    [selection] = select(source.layout, (), name, None, coords, labeller)
    along = _dim_of_arms(selection, dim)
    others = [key for key in selection.indexes if key != along]
    # Segments by arms, of places in the selection.
    arm = pd.factorize(selection.positions()[along])[0]
    table = np.argsort(arm, kind="stable").reshape(arm.max() + 1, -1).T
    count = table.shape[1]
    overlaid = _is_overlaid(kind, count, name, along)
    arms, titles = (selection.labels(named=False, dims=dims) for dims in ([along], others))
    series = [
        Series(shortened(arms[place]), colour)
        for place, colour in zip(table[0], colours(count), strict=True)
    ]
    marginals = source.marginals(selection)

    figure, panels = even_grid(len(table), 3 if overlaid else 1 + 0.24 * count)
    for panel, places in zip(panels, table, strict=True):
        elements = [marginals.element(place) for place in places]
        cut = (_overlay if overlaid else _stack)(panel, series, elements, ci_prob)
        notes = [
            wrapped(f"{series[i].label}: {interval_text(elements[i], ci_prob)}", _NOTE_WIDTH)
            for i in cut
        ]
        if len(notes) > _MOST_NOTES:
            notes = [f"{len(notes)} wide ones are cut off"]
        title = selection.title + (", from draws" if isinstance(marginals, Drawn) else "")
        panel.set_xlabel("\n".join([title, *notes]), fontsize="medium")
        if others:
            panel.set_title(wrapped(titles[places[0]]), fontsize="large")
    if overlaid:
        legend(figure, [(Line2D([], [], color=s.color), s.label) for s in series], plain(along))
    else:
        [dots], bars = panels[0].lines, panels[0].collections
        names = [f"{percent(mass)} interval" for mass in nested(ci_prob)]
        legend(figure, [(dots, "median"), *zip(bars, names, strict=True)])
        for panel in panels:
            spec = panel.get_subplotspec()
            panel.tick_params(labelleft=spec is not None and spec.is_first_col())
    return figure


def _source(given: Any, idata: xr.DataTree | None, random_seed: Any) -> Source:
    if isinstance(given, xr.DataTree) and idata is None:
        return Sampled(posterior_group(given))
    return Fit(given, idata, random_seed).posterior


def _dim_of_arms(selection: Selection, dim: str | None) -> Hashable:
    positions = selection.positions()
    if not positions:
        raise ValueError(f"`{selection.name}` is a scalar; `plot_prior_posterior` draws those")
    if dim is None:
        return max(positions, key=lambda key: bool(np.ptp(positions[key])))
    if dim not in positions:
        known = quoted(map(str, positions))
        raise ValueError(f"`dim` is {dim!r}, but the dims of `{selection.name}` are {known}")
    return dim


def _is_overlaid(kind: str, count: int, name: str, dim: Hashable) -> bool:
    if kind not in ("auto", "densities", "intervals"):
        raise ValueError(f"`kind` must be 'auto', 'densities' or 'intervals', not {kind!r}")
    if count > (most := MOST_COLOURS if kind == "densities" else _MOST_ARMS):
        raise ValueError(
            f"`{name}` has {count:,} labels along `{dim}`, and `kind={kind!r}` draws up to {most}. "
            "Pick some with `coords`, or see all with `plot_prior_posterior`."
        )
    return kind == "densities" or (kind == "auto" and count <= _MOST_OVERLAID)


def _overlay(
    panel: Axes, series: Sequence[Series], elements: Sequence[Marginals], _: float
) -> list[int]:
    """Draw the densities over each other. Returns the arms that the view cuts off."""
    extents, count = [Extent.of(element) for element in elements], len(elements)
    view, cut = common_view(extents, elements[0].discrete)
    peaks = [0.0]
    for place, arm in enumerate(zip(series, elements, extents, strict=True)):
        shift = (place - (count - 1) / 2) / count
        peak = draw_curve(panel, *arm, view, shift, filled=count <= _MOST_FILLED)
        if peak is not None and place not in cut:
            peaks.append(peak)
    frame(panel, view, max(peaks), elements[0].discrete)
    return cut


def _stack(
    panel: Axes, series: Sequence[Series], elements: Sequence[Marginals], ci_prob: float
) -> list[int]:
    """A row for each arm, from the top down. Returns the arms that the view cuts off."""
    rows, discrete = np.arange(len(elements)), elements[0].discrete
    bounds = [np.hstack([central(x, mass) for x in elements]) for mass in nested(ci_prob)]
    lower, median, upper = np.clip(bounds[0], -HUGE, HUGE)
    extents = [
        dataclasses.replace(Extent.of(x), low=low, high=high)
        for x, low, high in zip(elements, lower, upper, strict=True)
    ]
    (low, high), cut = common_view(extents, discrete)
    frame(panel, (low, high), 0, discrete)
    for depth, interval in enumerate(bounds, 1):
        # The renderer drops a line that reaches very far out of the view.
        ends = np.clip(interval[[0, 2]], 2 * low - high - 1, 2 * high - low + 1)
        panel.hlines(rows, ends[0], ends[1], "C0", linewidth=3 * depth - 1.5)
    panel.plot(median, rows, "o", color="C0", markerfacecolor=panel.get_facecolor(), markersize=5)
    panel.yaxis.set_visible(True)
    panel.set_yticks(rows, [arm.label for arm in series], fontsize="medium")
    panel.set(ylim=(len(rows) - 0.4, -0.6), ylabel="")
    return cut
