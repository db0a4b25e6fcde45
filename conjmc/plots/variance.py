"""How much each component explains."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from conjmc.plots.figure import ink, new_figure, percent, probability
from conjmc.plots.fitted import is_categorical
from conjmc.plots.text import legend, name_ticks

_MOST_LABELLED_BARS = 16


def plot_explained_variance(estimator: Any, *, ci_prob: float | None = None) -> Figure:
    """Draw the share of each view's variance that each component explains, shared or private.

    For `CategoricalPCA`, the bars are the variance that each component gives to the logits.

    Parameters
    ----------
    estimator
        A fitted estimator from `conjmc.models`.
    ci_prob : float, optional
        The mass of `PPCA`'s intervals; by default ArviZ's `stats.ci_prob`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    ci_prob, categorical = probability(ci_prob), is_categorical(estimator)
    if categorical:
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
        if not categorical:
            name = f"view {view}: " if table.shape[1] > 1 else ""
            entries.append((bars, f"{name}{shares.sum():.0%} in total"))
        if not categorical and table.shape[1] == 1:
            lower, tops[i] = estimator.interval("explained_variance_ratio_", ci_prob)
            entries.append((panel.vlines(x, lower, tops[i], ink()), f"{percent(ci_prob)} interval"))
        if table.size <= _MOST_LABELLED_BARS:
            for place, share, top in zip(x, shares, tops[i], strict=True):
                text = f"{share:.3g}" if categorical else f"{share:.0%}" if share else ""
                spot: dict[str, Any] = {"xytext": (0, 2), "textcoords": "offset points"}
                panel.annotate(text, (place, top), ha="center", fontsize="small", **spot)

    names = [
        str(name).removeprefix("component_").replace("_", " ", 1).replace("_", "\n")
        for name in table.index
    ]
    name_ticks(panel.xaxis, names, 60)
    panel.margins(y=0.1)
    panel.set_xlabel("component")
    panel.set_ylabel("variance of the logits" if categorical else "share of variance")
    if not categorical:
        panel.yaxis.set_major_formatter(lambda share, _: percent(share))
        legend(figure, entries)
    return figure
