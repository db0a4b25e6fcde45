"""`plot_scores`: a scatter plot of the rows' component scores."""

from collections.abc import Hashable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from conjmc.data.containers import unwrap
from conjmc.errors import quoted
from conjmc.models.inputs.labels import in_row_order
from conjmc.numerics.arrays import Array
from conjmc.plots.annotate import label_points
from conjmc.plots.figure import ink, new_figure, percent
from conjmc.plots.fitted import chosen_components, is_mixed, level_name, normal_reach
from conjmc.plots.text import clipped, legend, name_ticks, plain
from conjmc.results.intervals import probability

_FEWEST_CROSSES, _MOST_CROSSES = 5, 30
_CROSS_INK = 3  # the length of all the intervals along an axis, in spans of the scores
_MOST_GROUPS = 12
_MOST_LEVEL_LABELS = 150
_MARKERS = "os^v"


def plot_scores(
    estimator: Any,
    X: Any,
    *,
    components: int | Sequence[int] | None = None,
    color_by: Any = None,
    levels: bool | Sequence[Hashable] = True,
    ci_prob: float | None = None,
) -> Figure:
    """Draw the scores that `transform` gives the rows of `X`, with their uncertainty.

    Parameters
    ----------
    estimator
        A fitted estimator from `conjmc.models`.
    X : DataFrame or array_like, shape (N, D)
    components : int or pair of int, optional
        By default the first two. A single component is drawn against the rows' ranks.
    color_by : array_like of shape (N,), or the name of a column of `X`, optional
        Labels get a legend, and numbers with over 12 values a colour bar.
    levels : bool or sequence of column names
        Which levels of a `MixedPCA` or `CategoricalPCA` to mark, at their `level_coordinates_`.
    ci_prob : float, optional
        The mass of the intervals, which are a Normal's with each score's mean and standard
        deviation; by default ArviZ's `stats.ci_prob`. Up to 30 evenly spaced rows get them, or
        fewer if they would hide the map.
    """
    ci_prob, mixed = probability(ci_prob), is_mixed(estimator)
    first = range(min(estimator.n_components_, 2))
    chosen = chosen_components(estimator, first if components is None else components)
    if len(chosen) > 2:
        raise ValueError(f"`components` must be one component or two, not {components!r}")
    marks = _level_marks(estimator, levels, chosen) if mixed else pd.DataFrame()
    mean, std = (np.asarray(x)[:, chosen] for x in estimator.transform(X, return_std=True))
    labels = _row_labels(color_by, X, len(mean))
    names, reach = [f"component {k}" for k in chosen], normal_reach(ci_prob) * std
    if len(chosen) == 1:
        mean = np.column_stack([mean, mean[:, 0].argsort(kind="stable").argsort()])
        names, reach = [*names, "rank of the row"], np.column_stack([reach, 0 * reach])

    marked = [c for c in estimator.categories_ if c in marks.index.unique(0)] if len(marks) else []
    heights = [3.5, 0.45 * len(marked) + 0.3] if marked and len(chosen) == 1 else [6.5]
    figure = new_figure(7.5 + (labels is not None) + bool(marked), sum(heights) + bool(marked))
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    panels[-1].set_xlabel(names[0])
    panels[0].set_ylabel(names[1])
    colors = _draw_rows(figure, panels[0], mean, labels)

    some = np.unique(np.linspace(0, len(mean) - 1, _count_crosses(mean, reach)).round().astype(int))
    if len(chosen) == 1:
        some = mean[:, 1].argsort()[some]
    (x, y), (dx, dy) = mean[some].T, reach[some].T
    style = {"colors": colors[some], "alpha": 0.45, "linewidth": 0.8, "zorder": 1}
    panels[0].hlines(y, x - dx, x + dx, **style)
    panels[0].vlines(x, y - dy, y + dy, **style)
    share = f", for {len(some)} of {len(mean):,} rows" if len(some) < len(mean) else ""
    cross = Line2D([], [], color=ink(), alpha=0.5, marker="_+"[len(chosen) - 1], ms=12, ls="")
    entries = [(cross, f"{percent(ci_prob)} intervals{share}")]
    diamond = Line2D([], [], color=ink(), marker="D", ms=4, ls="")
    key = legend(figure, [*entries, (diamond, "level")] if marked else entries)
    if marked and (named := _mark_levels(panels[-1], marks, marked)) < len(marks):
        key.get_texts()[-1].set_text(f"level ({named} of {len(marks)} named)")
    return figure


def _count_crosses(mean: Array, reach: Array) -> int:
    if len(mean) <= _MOST_CROSSES:
        return len(mean)
    with np.errstate(divide="ignore", invalid="ignore"):  # an axis may have no intervals
        affordable = _CROSS_INK * np.ptp(mean, axis=0) / (2 * reach.mean(axis=0))
    return int(np.clip(np.fmin.reduce(affordable, initial=_MOST_CROSSES), _FEWEST_CROSSES, None))


def _mark_levels(panel: Axes, marks: pd.DataFrame, columns: list[Any]) -> int:
    """Among the rows, or for one component on a line for each column. Counts those it names."""
    points, names = marks.to_numpy(), [level_name(*pair) for pair in marks.index]
    if marks.shape[1] == 1:
        points = np.column_stack([points, [columns.index(column) for column, _ in marks.index]])
        names = [level for _, level in marks.index]
        name_ticks(panel.yaxis, list(map(plain, columns)), len(columns))
        panel.set_ylim(len(columns) - 0.3, -0.8)
        panel.grid(True, axis="y", alpha=0.25)
    panel.scatter(
        points[:, 0], points[:, 1], s=18, color=ink(), marker="D", zorder=4, label="level"
    )
    return label_points(panel, points, [plain(clipped(x)) for x in names[:_MOST_LEVEL_LABELS]])


def _level_marks(estimator: Any, levels: Any, chosen: list[int]) -> pd.DataFrame:
    """The levels' coordinates, farthest from the centre first."""
    table: pd.DataFrame = estimator.level_coordinates_.iloc[:, chosen]
    if isinstance(levels, bool):
        columns = list(estimator.categories_) if levels else []
    else:
        columns = [levels] if isinstance(levels, str) else list(levels)
    if unknown := [column for column in columns if column not in estimator.categories_]:
        raise ValueError(f"`levels` has {quoted(map(str, unknown))}, which `fit` had no levels of")
    table = table[table.index.get_level_values(0).isin(columns)]
    return table.iloc[np.argsort(-np.linalg.norm(table, axis=1), kind="stable")].copy()


def _row_labels(color_by: Any, X: Any, count: int) -> "pd.Series[Any] | None":
    if color_by is None:
        return None
    if np.isscalar(color_by):
        if color_by not in getattr(X := unwrap(X, "X"), "columns", ()):
            raise ValueError(f"`color_by` is {color_by!r}, which is not a column of `X`")
        return pd.Series(X[color_by])
    if np.ndim(color_by := unwrap(color_by, "color_by")) != 1:
        raise ValueError(f"`color_by` must have one label a row, not shape {np.shape(color_by)}")
    labels = pd.Series(color_by, name=getattr(color_by, "name", None))
    order = in_row_order("color_by", color_by, np.arange(len(labels), dtype=float), "X", X, count)
    return labels.iloc[order.astype(int)]


def _draw_rows(figure: Figure, panel: Axes, points: Array, labels: Any) -> Array:
    """Scatter the rows, and return their colours."""
    crowd = np.sqrt(len(points))
    style: dict[str, Any] = {"s": np.clip(300 / crowd, 4, 25), "linewidth": 0}
    style["alpha"] = np.clip(20 / crowd, 0.3, 0.85)
    if labels is None:
        panel.scatter(*points.T, color="C0", **style)
        return np.tile(to_rgba("C0"), (len(points), 1))
    title = None if labels.name is None else plain(clipped(labels.name))
    colors = np.tile(to_rgba(ink(), 0.4), (len(points), 1))
    rest, entries = np.array(labels.isna()), []
    if labels.dtype.kind in "fiu" and labels.nunique() > _MOST_GROUPS:
        values = labels[~rest].to_numpy(float)
        dots = panel.scatter(points[~rest, 0], points[~rest, 1], c=values, **style)
        figure.colorbar(dots, ax=panel, label=title or "", location="bottom", shrink=0.5, aspect=30)
        colors[~rest], title = dots.to_rgba(values), None
    else:
        codes, groups = pd.factorize(labels, sort=True)
        commonest = np.argsort(-np.bincount(codes[~rest]), kind="stable")[:_MOST_GROUPS]
        for i, code in enumerate(np.sort(commonest)):
            marker = _MARKERS[i // len(plt.rcParams["axes.prop_cycle"]) % len(_MARKERS)]
            dots = panel.scatter(*points[codes == code].T, color=f"C{i}", marker=marker, **style)
            colors[codes == code] = to_rgba(f"C{i}")
            entries.append((dots, plain(clipped(groups[code]))))
        rest = ~np.isin(codes, commonest)
    if rest.any():
        style["alpha"] = 0.3
        dots = panel.scatter(*points[rest].T, color=ink(), **style)
        entries.append((dots, "(missing)" if labels[rest].isna().all() else "(other)"))
    if entries:
        for handle in legend(panel, entries, title).legend_handles:
            handle.set(sizes=[30])  # type: ignore[union-attr]
    return colors
