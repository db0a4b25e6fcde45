"""`plot_mixture`: the fitted density, clusters or classes of a mixture."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from conjmc.errors import quoted
from conjmc.graph.read.pymc_model import model_in_context
from conjmc.numerics.arrays import Array
from conjmc.plots.components import Outcome
from conjmc.plots.figure import check_panels, colours, even_grid, ink, new_figure, padded, percent
from conjmc.plots.fitted import level_name
from conjmc.plots.text import clipped, label_text, legend, name_ticks, plain
from conjmc.relabelling import matched, mixture_plan
from conjmc.results.intervals import probability, tail_levels
from conjmc.results.tree import Labels, posterior_group

_CATEGORICAL = {"Bernoulli", "Categorical"}
_POINTS, _MOST_BINS, _MOST_COLUMNS, _MOST_DOTS, _MOST_LEVELS = 300, 100, 4, 5000, 150
_LEAST_WEIGHT = 0.01  # below which an ellipse is mostly its prior


def plot_mixture(
    idata: xr.DataTree,
    model: Any = None,
    *,
    var_name: str | None = None,
    columns: Sequence[Hashable] | None = None,
    ci_prob: float | None = None,
) -> Figure:
    """Draw a fitted mixture, with its components numbered as by `conjmc.relabel`.

    One column gets a histogram under the density and its components. Several Gaussian columns get
    scatter plots, coloured by membership, with an ellipse for each component of 1% or more. Binary
    and categorical columns get each class's probabilities and share.

    Parameters
    ----------
    idata : xarray.DataTree
        The draws, relabelled or not.
    model : pymc.Model, optional
        By default, the model on the context stack.
    var_name : str, optional
        An observed variable. By default the first that is not categorical, or else all of them.
    columns : sequence of labels, optional
        Of a Gaussian table: two or more. By default the first four.
    ci_prob : float, optional
        The mass of the intervals and ellipses; by default ArviZ's `stats.ci_prob`.
    """
    ci_prob, model = probability(ci_prob), model_in_context(model)
    labels = Labels.of(model)
    by_fit = [
        Outcome.all_of(x) for x in matched(mixture_plan(model), labels, posterior_group(idata))
    ]
    known = {name: x for outcomes in by_fit for name, x in outcomes.items()}
    if var_name is not None and var_name not in known:
        raise ValueError(f"`var_name` must be one of {quoted(known)}, not {var_name!r}")
    outcomes = list(by_fit[0].values()) if var_name is None else [known[var_name]]
    outcome = next((x for x in outcomes if not x.kinds <= _CATEGORICAL), None)
    if outcome and outcome.kinds <= {"Normal", "MvNormal"} and outcome.y.shape[1:2] > (1,):
        return _clusters(outcome, _column_labels(outcome, labels), columns, ci_prob)
    if columns is not None:
        raise ValueError("`columns` needs a table of two or more Gaussian columns")
    if outcome is None:
        return _classes(outcomes, labels, ci_prob)
    if outcome.y.size > len(outcome.y) or outcome.cases[0].variable.support_ndim:
        raise ValueError(f"`{outcome.name}` is a table that is neither Gaussian nor categorical")
    return _density(outcome, ci_prob)


def _density(outcome: Outcome, ci_prob: float) -> Figure:
    y, figure = outcome.y.ravel(), new_figure(7.5, 4.5)
    panel, bins = figure.add_subplot(), int(np.clip(2 * np.sqrt(len(y)), 10, _MOST_BINS))
    if is_discrete := y.dtype.kind != "f":
        grid = np.unique(np.linspace(y.min(), y.max(), _POINTS).round()).astype(int)
        width = -(-(np.ptp(y) + 1) // _MOST_BINS)
        edges = np.arange(y.min(), y.max() + width + 1, width) - 0.5
    else:  # the quantiles catch a component that is narrower than a step
        edges, even = np.histogram_bin_edges(y, bins), np.linspace(0, 1, _POINTS)
        grid = np.union1d(np.interp(even, [0, 1], padded(*edges[[0, -1]])), np.quantile(y, even))
    heights = np.histogram(y, edges, density=True)[0]
    bars = panel.stairs(heights, edges, fill=True, color=ink(), alpha=0.15, linewidth=0)
    parts, style = outcome.densities(grid), "o-" if is_discrete and len(grid) < 40 else "-"
    low, high = _interval(parts.sum(0), ci_prob)
    band = panel.fill_between(grid, low, high, color=ink(), alpha=0.22, linewidth=0)
    [total] = panel.plot(grid, parts.sum(0).mean(0), style, color=ink(), ms=3, linewidth=2.4)
    entries: list[tuple[Any, str]] = [(bars, "observed"), (total, "mean")]
    entries.append((band, f"{percent(ci_prob)} interval"))
    for part, colour, name in zip(parts, colours(len(parts)), _names(outcome), strict=True):
        entries.append((panel.plot(grid, part.mean(0), color=colour, linewidth=1.4)[0], name))
    panel.set(xlabel=plain(outcome.name), ylabel="probability" if is_discrete else "density")
    panel.set_ylim(bottom=0)
    panel.margins(x=0)
    legend(figure, entries)
    return figure


def _clusters(
    outcome: Outcome, labels: pd.Index, columns: Sequence[Hashable] | None, ci_prob: float
) -> Figure:
    if outcome.y.ndim > 2:
        raise ValueError(f"`{outcome.name}` has more axes than rows and columns")
    wanted = list(labels[:_MOST_COLUMNS] if columns is None else columns)
    if len(set(wanted)) < 2 or not all(x in labels for x in wanted):
        raise ValueError(f"`columns` must be two or more of {labels.tolist()}, not {columns!r}")
    pairs = list(itertools.combinations(labels.get_indexer(pd.Index(wanted).unique()).tolist(), 2))
    figure, panels = even_grid(len(pairs), 5 if len(pairs) == 1 else 3.4)
    palette, y = to_rgba_array(colours(len(outcome.cases))), outcome.y
    some = np.random.default_rng(0).permutation(len(y))[:_MOST_DOTS]
    blends, crowd = (outcome.membership[some] @ palette).clip(0, 1), np.sqrt(len(some))
    names = list(map(label_text, _column_names(outcome, labels)))
    style = {"s": np.clip(300 / crowd, 4, 25), "alpha": np.clip(14 / crowd, 0.3, 0.8)}
    for panel, pair in zip(panels, pairs, strict=True):
        panel.scatter(y[some, pair[0]], y[some, pair[1]], c=blends, linewidth=0, **style)
        panel.set(xlabel=names[pair[0]], ylabel=names[pair[1]])
    turns = np.linspace(0, 2 * np.pi, 100)
    circle = np.sqrt(-2 * np.log1p(-ci_prob)) * np.array([np.cos(turns), np.sin(turns)])
    for k in np.flatnonzero(outcome.weights().mean(0) >= _LEAST_WEIGHT).tolist():
        mean, spread = outcome.parameters(k, outcome.affordable_draws() // 4)
        centre, cov = (
            np.broadcast_to(np.median(mean, axis=0), len(labels)),
            _typical(spread, len(labels)),
        )
        for panel, pair in zip(panels, pairs, strict=True):
            outline = np.linalg.cholesky(cov[np.ix_(pair, pair)]) @ circle
            panel.plot(*(centre[list(pair), None] + outline), color=palette[k], linewidth=1.8)
    keys: list[Any] = [Patch(color=colour) for colour in palette]
    ellipse = Line2D([], [], color=ink()), f"holds {percent(ci_prob)} of a component"
    legend(figure, [*zip(keys, _names(outcome), strict=True), ellipse])
    return figure


def _typical(spread: Array, width: int) -> Array:
    """From draws of a covariance, or of standard deviations. Their mean need not exist."""
    if spread.ndim == 2:
        return np.diag(np.broadcast_to(np.median(spread, axis=0), width) ** 2)
    return np.linalg.inv(np.linalg.inv(spread).mean(0))


def _classes(outcomes: Sequence[Outcome], labels: Labels, ci_prob: float) -> Figure:
    weights = outcomes[0].weights()
    check_panels(count := weights.shape[1])
    is_prefixed = all(x.name.startswith("y_") for x in outcomes)  # as by `latent_classes`
    names, profiles, items = list[str](), list[Array](), list[int]()
    for outcome in outcomes:
        p = np.stack([_by_level(outcome, k) for k in range(count)], axis=1)
        columns = (
            _column_names(outcome, _column_labels(outcome, labels))
            if outcome.y.ndim > 1
            else [outcome.name[2 * is_prefixed :]]
        )
        levels = _levels(outcome, labels, p.shape[-1])
        first = int(len(levels) == 2)  # the other says the same
        for column, name in enumerate(columns):
            names += [plain(clipped(level_name(name, level))) for level in levels[first:]]
            profiles.append(p[:, :, column, first:])
            items += [len(profiles)] * len(levels[first:])
    p, places = np.concatenate(profiles, axis=-1), np.arange(len(names))
    figure = new_figure(2 + 2.2 * count, 1.8 + 0.22 * min(len(names), _MOST_LEVELS))
    panels = figure.subplots(1, count, sharey=True, squeeze=False)[0]
    for k, (panel, colour) in enumerate(zip(panels, colours(count), strict=True)):
        panel.barh(places, p[:, k].mean(0), 0.7, color=colour, alpha=0.55)
        panel.hlines(places, *_interval(p[:, k], ci_prob), color=ink(), linewidth=1.2)
        if len(names) > len(profiles):
            panel.hlines(np.flatnonzero(np.diff(items)) + 0.5, 0, 1, color=ink(), alpha=0.2, lw=0.6)
        low, high = _interval(weights[:, k], ci_prob)
        share = f"{weights[:, k].mean():.0%} ({low:.0%} to {high:.0%})"
        panel.set_title(f"class {k}\n{share}", fontsize="medium")
        panel.set(
            xlim=(0, 1), xticks=[0, 0.5, 1], xticklabels=["0", "0.5", "1"], xlabel="probability"
        )
    name_ticks(panels[0].yaxis, names, _MOST_LEVELS)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    interval = Line2D([], [], color=ink()), f"{percent(ci_prob)} interval"
    legend(figure, [(Patch(color=ink(), alpha=0.3), "mean"), interval])
    return figure


def _by_level(outcome: Outcome, component: int) -> Array:
    """(draw, column, level)."""
    [p], case = outcome.parameters(component), outcome.cases[component]
    p = np.stack([1 - p, p], axis=-1) if case.variable.kind == "Bernoulli" else p
    p = np.broadcast_to(p, (len(p), *case.owners.shape[1:], p.shape[-1]))
    return p.reshape(len(p), -1, p.shape[-1])


def _levels(outcome: Outcome, labels: Labels, count: int) -> list[Any]:
    """The labels of a Dirichlet's last axis, if the probabilities come from that alone."""
    [parent, *others] = outcome.cases[0].variable.parents or [""]
    if parent in labels.dims and not others:
        coord = labels.coords.get(labels.dims[parent][-1], ())
        if len(coord) == count and outcome.fit.mixture.labels.rest.variables[parent].support_ndim:
            return list(coord)
    return list(range(count))


def _column_labels(outcome: Outcome, labels: Labels) -> pd.Index:
    dims, width = labels.dims.get(outcome.name, ()), outcome.y[0].size
    coord = labels.coords.get(dims[1], ()) if len(dims) == 2 else ()
    return pd.Index(coord) if len(coord) == width else pd.RangeIndex(width)


def _column_names(outcome: Outcome, labels: pd.Index) -> list[str]:
    return [x if isinstance(x, str) else f"{outcome.name}[{x}]" for x in labels]


def _names(outcome: Outcome) -> list[str]:
    return [f"component {k}: {x:.0%}" for k, x in enumerate(outcome.weights().mean(0))]


def _interval(draws: Array, mass: float) -> Array:
    return np.asarray(np.quantile(draws, tail_levels(mass), axis=0))
