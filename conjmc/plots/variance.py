"""`plot_explained_variance`: the share of variance that each component explains."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from conjmc.plots.figure import ink, new_figure, percent
from conjmc.plots.fitted import is_in_logits
from conjmc.plots.text import clipped, legend, plain
from conjmc.results.intervals import probability

_MOST_LABELLED_BARS = 16
_MOST_TICKS = 20


def plot_explained_variance(estimator: Any, *, ci_prob: float | None = None) -> Figure:
    """Draw the share of each view's variance that each component explains, shared or private.

    For `CategoricalPCA`, the bars are the variance that each component gives to the logits.

    Parameters
    ----------
    estimator
        A fitted estimator from `conjmc.models`.
    ci_prob : float, optional
        The mass of the intervals, which a single view has; by default ArviZ's `stats.ci_prob`.
    """
    ci_prob, in_logits = probability(ci_prob), is_in_logits(estimator)
    if in_logits:
        table = pd.DataFrame({"x": estimator.explained_variance_}, estimator.loadings_.columns)
    else:
        table = estimator.explained_variance_by_view_
    figure = new_figure(float(np.clip(2 + 0.55 * table.size, 6, 12)), 4.2)
    panel, places = figure.add_subplot(), np.arange(len(table))
    entries: list[tuple[Any, str]] = []
    width, tops = 0.8 / table.shape[1], table.to_numpy().T.copy()

    for i, (view, shares) in enumerate(table.items()):
        x = places + width * (i - (table.shape[1] - 1) / 2)
        bars = panel.bar(x, shares, width, color=f"C{i}")
        if not in_logits:
            name = f"view {plain(clipped(view))}: " if table.shape[1] > 1 else ""
            entries.append((bars, f"{name}{shares.sum():.0%} in total"))
        if not in_logits and table.shape[1] == 1:
            lower, tops[i] = estimator.interval("explained_variance_ratio_", ci_prob)
            entries.append((panel.vlines(x, lower, tops[i], ink()), f"{percent(ci_prob)} interval"))
        if table.size <= _MOST_LABELLED_BARS:
            for place, share, top in zip(x, shares, tops[i], strict=True):
                text = f"{share:.3g}" if in_logits else f"{share:.0%}" if share else ""
                spot: dict[str, Any] = {"xytext": (0, 2), "textcoords": "offset points"}
                panel.annotate(text, (place, top), ha="center", fontsize="small", **spot)

    _name_components(panel, table.index.tolist())
    panel.margins(y=0.1)
    panel.set_ylabel("variance of the logits" if in_logits else "share of variance")
    if not in_logits:
        panel.yaxis.set_major_formatter(lambda share, _: percent(share))
        legend(figure, entries)
    return figure


def _name_components(panel: Axes, names: Sequence[str]) -> None:
    """Number the bars, every few if they are many, and name each block once, under its numbers."""
    stride, start = -(-len(names) // _MOST_TICKS), 0
    ticks, blocks = dict[int, str](), dict[float, str]()
    for block, members in itertools.groupby(names, lambda name: name.rpartition("_")[0]):
        numbers = [name.rpartition("_")[2] for name in members]
        # The last number keeps its distance from the next block's first.
        shown = range(0, max(len(numbers) - stride + 1, 1), stride)
        ticks |= {start + k: numbers[k] for k in shown}
        label = "shared" if block == "component" else block.replace("_", "\n")
        blocks[start + (len(numbers) - 1) / 2] = label
        if start:
            panel.axvline(start - 0.5, color=ink(), linewidth=0.6, alpha=0.5)
        start += len(numbers)
    panel.set_xticks(list(ticks), list(ticks.values()), fontsize="small")
    panel.set_xlim(-0.7, start - 0.3)
    if len(blocks) == 1:
        panel.set_xlabel("component")
    else:
        below = panel.secondary_xaxis("bottom")
        below.set_xticks(list(blocks), list(blocks.values()), fontsize="small")
        below.tick_params(length=0, pad=20)
