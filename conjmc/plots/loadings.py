"""`plot_loadings`: an estimator's loadings, with their intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from conjmc.models.builders.blocks import VIEWS
from conjmc.numerics.arrays import Array
from conjmc.plots.figure import check_panels, ink, new_figure, percent
from conjmc.plots.fitted import chosen_components, is_in_logits, is_mixed, level_name
from conjmc.plots.internals import columns_by_view
from conjmc.plots.text import clipped, name_ticks, plain
from conjmc.results.intervals import probability

_MOST_COMPONENTS = 6
_MOST_LISTED, _FEWEST_ON_CURVE = 60, 20
_MOST_LEVEL_TICKS = 150
# The mean squared difference between neighbours, as a share of that between any two columns.
_SMOOTH = 0.25


@dataclass(frozen=True)
class _View:
    """A view's loadings. `bounds` is (lower bound, mean and upper bound; column; component)."""

    name: str
    columns: Any
    bounds: Array

    @property
    def labels(self) -> list[str]:
        return [plain(clipped(column)) for column in self.columns]

    @property
    def positions(self) -> Array | None:
        """The labels, if they are numbers in order, such as wavelengths."""
        numbers = pd.to_numeric(pd.Series(list(self.columns)), errors="coerce")
        ordered = numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing
        return numbers.to_numpy(float) if ordered and self.columns.dtype.kind != "M" else None

    @property
    def is_curve(self) -> bool:
        """Whether the columns sample a curve, so that a line between neighbours means something.

        Times and fractional numbers in order say so, but whole numbers may name anything. Else the
        loadings must be smooth. Those of unordered columns are too, if like ones stand together,
        but they jump between the groups, which only labels like wavelengths excuse.
        """
        if len(self.columns) < _FEWEST_ON_CURVE:
            return False
        positions, mean = self.positions, self.bounds[1]
        if self.columns.dtype.kind in "mM" and self.columns.is_monotonic_increasing:
            return True
        if positions is not None and np.any(positions % 1):
            return True
        steps = np.sum(np.diff(mean, axis=0) ** 2, axis=1)
        between_any = 2 * mean.var(axis=0).sum()
        beside = np.pad(steps, 1)
        jumps = (steps > between_any / 2) & (np.maximum(beside[:-2], beside[2:]) < steps / 10)
        is_measured = positions is not None and positions.min() > 1
        return bool(steps.mean() < _SMOOTH * between_any and (is_measured or not jumps.any()))


def plot_loadings(
    estimator: Any,
    *,
    components: int | Sequence[int] | None = None,
    standardize: bool | None = None,
    ci_prob: float | None = None,
) -> Figure:
    """Draw the loadings of the shared components, with intervals, for each view.

    Each column has a point and a bar. Only 20 or more columns that sample a curve, as those of a
    spectrum do, are a line with a band: their labels are times or fractional numbers in order, or
    their loadings change smoothly from each to the next.

    Parameters
    ----------
    estimator
        A fitted estimator from `conjmc.models`.
    components : int or sequence of int, optional
        By default the first 6.
    standardize : bool, optional
        Divide each loading by its column's standard deviation, which makes it about
        their correlation; or keep the data's units. By default, as the estimator was fitted.
        `MixedPCA`'s are standardised by default, by its `scale_`, and `CategoricalPCA`'s are
        always in logits.
    ci_prob : float, optional
        The mass of the intervals; by default ArviZ's `stats.ci_prob`.
    """
    ci_prob, mixed = probability(ci_prob), is_mixed(estimator)
    first = range(min(estimator.n_components_, _MOST_COMPONENTS))
    chosen = chosen_components(estimator, first if components is None else components)
    if in_logits := is_in_logits(estimator):
        standardize = False
    elif standardize is None:
        standardize = mixed or estimator.standardize
    views = (_mixed_views if mixed else _gaussian_views)(estimator, standardize, ci_prob)
    own_unit = "logits" if in_logits else "each column's unit" if mixed else "the data's units"
    unit = "standardised loading" if standardize else f"loading, in {own_unit}"
    check_panels(len(views) * len(chosen))
    wide = not mixed and any(len(v.columns) > _MOST_LISTED or v.is_curve for v in views)
    figure = _across(views, chosen) if wide else _down(views, chosen, bool(standardize))
    figure.align_ylabels()
    caption = f"{unit}: mean and {percent(ci_prob)} interval"
    # Under a row of wavelengths, it would be read as their label.
    (figure.suptitle if wide else figure.supxlabel)(caption, fontsize="medium", fontweight="normal")
    return figure


def _mixed_views(estimator: Any, standardize: bool, ci_prob: float) -> list[_View]:
    """The loadings of each view, with a row for each label."""
    (lower, upper), index = estimator.interval("loadings_", ci_prob), estimator.loadings_.index
    bounds = np.array([lower, estimator.loadings_, upper])
    if standardize:
        bounds /= estimator.scale_.to_numpy()[:, None]
    views = []
    for view, columns in estimator.views_.items():
        rows = index.get_level_values(0).isin(columns)
        title = plain(clipped(view)) if len(estimator.views_) > 1 else ""
        views.append(_View(title, [level_name(*pair) for pair in index[rows]], bounds[:, rows]))
    return views


def _gaussian_views(estimator: Any, standardize: bool, ci_prob: float) -> list[_View]:
    """The loadings of each view, without its constant columns."""
    columns, views = columns_by_view(estimator), []
    for view, prefix, (labels, sds) in zip(VIEWS, ("", "y_"), columns, strict=False):
        name = f"{prefix}components_"
        lower, upper = estimator.interval(name, ci_prob)
        bounds = np.array([lower, getattr(estimator, name), upper]).mT[:, sds > 0]
        if standardize:
            bounds /= sds[sds > 0, None]
        title = f"view {view}" if len(columns) > 1 else ""
        views.append(_View(title, labels[sds > 0], bounds))
    return views


def _down(views: Sequence[_View], chosen: Sequence[int], one_unit: bool) -> Figure:
    """Columns listed down the page, with the components side by side."""
    heights = [0.2 * min(len(view.columns), _MOST_LEVEL_TICKS) + 0.3 for view in views]
    margin = 0.08 * max(len(label) for view in views for label in view.labels)
    figure = new_figure(max(margin + 0.6 + 2.1 * len(chosen), 5), sum(heights) + 1.2)
    grid = figure.subplots(
        len(views), len(chosen), sharex="row", sharey="row", squeeze=False, height_ratios=heights
    )
    for i, (view, panels) in enumerate(zip(views, grid, strict=True)):
        y = np.arange(len(view.columns))
        for k, panel in zip(chosen, panels, strict=True):
            lower, mean, upper = view.bounds[..., k]
            panel.axvline(0, color=ink(), linewidth=0.6, alpha=0.5)
            panel.hlines(y, lower, upper, color=f"C{i}")
            panel.plot(mean, y, "o", color=f"C{i}", markersize=4)
            panel.grid(True, axis="y", alpha=0.25)
            panel.tick_params(axis="x", labelsize="medium")
            panel.locator_params(axis="x", nbins=3)
            panel.set_title("" if i else f"component {k}", fontsize="large")
        name_ticks(panels[0].yaxis, view.labels, _MOST_LEVEL_TICKS)
        panels[0].set_ylim(len(y) - 0.3, -0.7)
        panels[0].set_ylabel(view.name, fontsize="medium")
    _align_zeros(grid, one_unit)
    return figure


def _align_zeros(grid: Any, one_unit: bool) -> None:
    """Put zero at the same place in every view. Views in their own units keep their own scales."""
    limits = np.array([panels[0].get_xlim() for panels in grid])
    reaches = np.abs(limits).max(axis=1, keepdims=True)
    if one_unit:
        reaches[:] = reaches.max()
    shape = np.array([(limits / reaches).min(), (limits / reaches).max()])
    for panels, reach in zip(grid, reaches, strict=True):
        panels[0].set_xlim(reach * shape)


def _across(views: Sequence[_View], chosen: Sequence[int]) -> Figure:
    """Columns across the page, with a row for each component."""
    widths = [np.clip(len(view.columns), 12, _MOST_LISTED) for view in views]
    figure = new_figure(10, 1.5 * len(chosen) + 1.2)
    grid = figure.subplots(
        len(chosen), len(views), sharex="col", squeeze=False, width_ratios=widths
    )
    for i, (view, panels) in enumerate(zip(views, grid.T, strict=True)):
        band, count = view.is_curve, len(view.columns)
        positions = view.positions if band else None
        x = np.arange(count) if positions is None else positions
        size = float(np.clip(np.sqrt(_MOST_LISTED / count), 0.4, 1))
        for k, panel in zip(chosen, panels, strict=True):
            lower, mean, upper = view.bounds[..., k]
            panel.axhline(0, color=ink(), linewidth=0.6, alpha=0.5)
            if band:
                panel.fill_between(x, lower, upper, color=f"C{i}", alpha=0.3, linewidth=0)
                panel.margins(x=0)
            else:
                panel.vlines(x, lower, upper, color=f"C{i}", linewidth=1.5 * size, alpha=size)
                panel.set_xlim(-0.7 / size**2, count - 1 + 0.7 / size**2)
            panel.plot(x, mean, "-" if band else "o", color=f"C{i}", markersize=4 * size, lw=1)
            panel.tick_params(labelsize="medium")
            panel.set_ylabel("" if i else f"component {k}", fontsize="medium")
        panels[0].set_title(view.name, fontsize="large")
        if positions is None:
            name_ticks(panels[-1].xaxis, view.labels, int(50 * widths[i] / sum(widths)))
    return figure
