"""`plot_updates`: the posterior along a sequence of updates."""

import datetime
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from conjmc.numerics.arrays import Array
from conjmc.options import generator
from conjmc.plots.comparison import Kind, central, compare, grid_for, limit_view
from conjmc.plots.densities import Series
from conjmc.plots.figure import ink, percent, round_ticks
from conjmc.plots.marginals import Marginals
from conjmc.plots.model_fit import Solved
from conjmc.plots.selection import Names, Selection, select
from conjmc.plots.text import clipped, date_ticks, legend, name_ticks, plain
from conjmc.results.intervals import probability
from conjmc.results.posterior import Posterior

_MOST_OVERLAID = 6
_MOST_NAMED_LINES = 8
_EXTREMES = 3


def plot_updates(
    posteriors: Iterable[Posterior] | Mapping[Any, Posterior],
    *,
    var_names: Names = None,
    filter_vars: str | None = None,
    coords: Mapping[str, Any] | None = None,
    overlay: bool | None = None,
    kind: Kind = "auto",
    xlabel: str = "step",
    ci_prob: float | None = None,
    labeller: Any = None,
    random_seed: Any = 0,
) -> Figure:
    """Draw how the posterior changes from one update to the next.

    Parameters
    ----------
    posteriors : sequence or mapping of Posterior
        In order. A mapping's keys name the steps; numbers and dates also place them on the axis.
    overlay : bool, optional
        Lay the densities over each other, or else draw the median and an interval against the
        step. By default, up to 6 posteriors are overlaid.
    xlabel : str
        What the steps are, such as "visitors".
    var_names, filter_vars, coords, kind, ci_prob, labeller, random_seed
        As in `plot_prior_posterior`.
    """
    ci_prob, rng = probability(ci_prob), generator(random_seed)
    if isinstance(posteriors, Posterior):
        posteriors = [posteriors]
    chain = dict(posteriors if isinstance(posteriors, Mapping) else enumerate(posteriors))
    if not chain or not all(isinstance(post, Posterior) for post in chain.values()):
        raise ValueError("`posteriors` must be a sequence or a mapping of one Posterior or more")
    sources = {step: Solved(post, rng) for step, post in chain.items()}
    *_, last = sources.values()
    free = last.graph.variables
    selections = select(last.layout, free, var_names, filter_vars, coords, labeller)
    for step, source in sources.items():
        _check_alike(step, source.layout, selections)
    marginals = {s.name: [source.marginals(s) for source in sources.values()] for s in selections}

    if not (len(chain) <= _MOST_OVERLAID if overlay is None else overlay):
        return _trajectories(selections, kind, marginals, list(chain), plain(xlabel), ci_prob)
    names = [f"{xlabel} = {step}" if isinstance(step, numbers.Real) else step for step in chain]
    # The last takes the colour that a posterior has everywhere else.
    series = [
        Series(plain(clipped(name)), f"C{(i + 1) % len(names)}") for i, name in enumerate(names)
    ]
    stages = {name: list(zip(series, each, strict=True)) for name, each in marginals.items()}
    return compare(selections, kind, stages, {}, ci_prob)


def _check_alike(step: Any, layout: xr.Dataset, selections: Sequence[Selection]) -> None:
    for selection in selections:
        draws = layout.get(selection.name)
        if (
            draws is None
            or draws.dims[2:] != tuple(selection.indexes)
            or not all(draws.get_index(dim).equals(x) for dim, x in selection.indexes.items())
        ):
            raise ValueError(
                f"posterior {step!r} lacks `{selection.name}`, or gives it other coords than the "
                "last one does"
            )


def _trajectories(
    selections: Sequence[Selection],
    kind: Kind,
    marginals: Mapping[str, Sequence[Marginals]],
    steps: Sequence[Any],
    xlabel: str,
    ci_prob: float,
) -> Figure:
    (figure, cells), entries = grid_for(selections, kind), []
    # Steps, by lower bound, median and upper bound, by elements.
    by_name = {k: np.array([central(x, ci_prob) for x in xs]) for k, xs in marginals.items()}
    for panel, selection, place in cells:
        x = _place_steps(panel, steps, xlabel)
        if place is None:
            _draw_lines(panel, x, by_name[selection.name], selection, ci_prob)
            continue
        lower, median, upper = (bounds := by_name[selection.name][..., place]).T
        band = panel.fill_between(x, lower, upper, color="C0", alpha=0.25, linewidth=0)
        [line] = panel.plot(x, median, color="C0")
        entries = [(line, "median"), (band, f"{percent(ci_prob)} interval")]
        limit_view(panel, [*bounds, _later(bounds)])
    if entries:
        legend(figure, entries)
    return figure


def _draw_lines(panel: Axes, x: Any, bounds: Array, selection: Selection, ci_prob: float) -> None:
    """All elements at once; if they are few, with their intervals and all their names."""
    few = len(selection.places) <= _MOST_NAMED_LINES
    style: dict[str, Any] = {} if few else {"color": ink(), "alpha": 0.25, "linewidth": 1}
    lines = panel.plot(x, bounds[:, 1], **style)
    if few:
        for line, (lower, _, upper) in zip(lines, bounds.T, strict=True):
            panel.fill_between(x, lower, upper, color=line.get_color(), alpha=0.15, lw=0)
        legend(panel, list(zip(lines, selection.labels(named=False), strict=True)))
    else:
        _name_extremes(panel, lines, bounds[-1, 1], selection)
    what = f"median, {percent(ci_prob)} interval" if few else f"medians of {len(lines)} elements"
    panel.set_ylabel(what, fontsize="medium")
    shown = bounds if few else bounds[:, [1, 1, 1]]
    limit_view(panel, [*shown, _later(shown)])


def _name_extremes(panel: Axes, lines: Sequence[Any], ends: Array, selection: Selection) -> None:
    """Colour and name the lines that end highest and lowest, from the top down."""
    order, labels = np.argsort(-ends, kind="stable"), selection.labels(named=False)
    extremes = [*order[:_EXTREMES], *order[-_EXTREMES:]]
    for colour, place in enumerate(extremes):
        lines[place].set(color=f"C{colour}", alpha=1, linewidth=1.8, zorder=3)
    legend(panel, [(lines[place], labels[place]) for place in extremes], "highest and lowest")


def _later(bounds: Array) -> Array:
    """The bounds of all but the first steps, whose vagueness must not set the view."""
    return np.moveaxis(bounds[-(-len(bounds) // 5) :] if len(bounds) > 1 else bounds, 1, 0)


def _place_steps(panel: Axes, steps: Sequence[Any], xlabel: str) -> Any:
    panel.set_xlabel(xlabel, fontsize="medium")
    panel.margins(x=0)
    if all(isinstance(step, numbers.Real) for step in steps):
        whole = all(isinstance(step, numbers.Integral) for step in steps)
        panel.xaxis.set_major_locator(round_ticks("auto", whole))
        return steps
    if all(isinstance(step, datetime.date | np.datetime64) for step in steps):
        date_ticks(panel.xaxis)
        return steps
    name_ticks(panel.xaxis, list(map(plain, steps)), 12)
    return np.arange(len(steps))
