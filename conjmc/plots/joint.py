"""`plot_joint`: the joint prior and posterior of two numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from conjmc.numerics.arrays import Array
from conjmc.plots.contours import draw_regions, explain_regions, title_of
from conjmc.plots.densities import interval_text
from conjmc.plots.figure import nested, new_figure, round_ticks
from conjmc.plots.joint_density import Pair, joint_surface
from conjmc.plots.model_fit import NO_PRIOR, Fit
from conjmc.plots.selection import Names, Selection
from conjmc.plots.text import shortened
from conjmc.results.intervals import probability

# A view of both that is any wider than the posterior would leave too little of it to read.
_WIDEST_SHARED = 5


def plot_joint(
    model_or_posterior: Any = None,
    var_names: Names = None,
    *,
    idata: xr.DataTree | None = None,
    coords: Mapping[str, Any] | None = None,
    ci_prob: float | None = None,
    labeller: Any = None,
    random_seed: Any = 0,
) -> Figure:
    """Draw the contours of two numbers' joint prior, beside those of their posterior.

    The densities are exact where the closed form has them, and else are estimated from draws.

    Parameters
    ----------
    var_names, coords
        As in ArviZ. Together they select two continuous elements, of which the first lies along
        the horizontal axis. The default is the free variables.
    ci_prob : float, optional
        The mass of the outer region; by default ArviZ's `stats.ci_prob`. The inner has 50%. Each
        is the smallest region with that mass.
    model_or_posterior, idata, labeller, random_seed
        As in `plot_prior_posterior`.
    """
    ci_prob, fit = probability(ci_prob), Fit(model_or_posterior, idata, random_seed)
    pair = _pair(fit, var_names, coords, labeller)
    labels = [shortened(selection.labels()[0]) for selection in pair]
    after = joint_surface(fit.posterior, pair, ci_prob)
    if after is None or not np.all(np.ptp(view := after.bounds(ci_prob), axis=0) > 0):
        raise ValueError(
            f"`{labels[0]}` and `{labels[1]}` have no joint density to draw: one is constant, "
            "or fixes the other, or is too diffuse"
        )
    prior = fit.prior([selection.name for selection in pair])
    before = joint_surface(prior, pair, ci_prob) if prior else None
    before = None if before is None or before.is_diffuse else before

    figure = new_figure(10 if before else 6, 4.8)
    *left, right = figure.subplots(1, 2 if before else 1, squeeze=False)[0]
    if before is not None:
        low, high = before.bounds(ci_prob)
        both = np.array([np.minimum(low, view[0]), np.maximum(high, view[1])])
        shared = np.all(np.ptp(both, axis=0) <= _WIDEST_SHARED * np.ptp(view, axis=0))
        draw_regions(left[0], before.nodes, before, nested(ci_prob), "C1")
        _frame(left[0], both, labels, title_of(fit.prior_label, before))
        if shared:
            view = both
        else:
            left[0].plot(*view.mean(0), "+", color="C0", markersize=12, markeredgewidth=2)
            figure.supxlabel("The scales differ; + marks the posterior.", fontsize="small")
    elif prior is None:
        figure.supxlabel(NO_PRIOR, fontsize="small")
    else:
        notes = [
            f"{label}: {interval_text(prior.marginals(selection), ci_prob)}"
            for label, selection in zip(labels, pair, strict=True)
        ]
        said = "\n".join([f"{fit.prior_label} too diffuse to draw", *notes])
        figure.supxlabel(said, fontsize="small")
    draw_regions(right, after.nodes, after, nested(ci_prob), "C0")
    _frame(right, view, labels, title_of("posterior", after))
    explain_regions(figure, nested(ci_prob))
    return figure


def _pair(fit: Fit, var_names: Names, coords: Mapping[str, Any] | None, labeller: Any) -> Pair:
    selections = fit.select(var_names, None, coords, labeller)
    if (count := sum(len(selection.places) for selection in selections)) != 2:
        sizes = ", ".join(f"{len(x.places)} of `{x.name}`" for x in selections)
        raise ValueError(
            f"a joint plot takes two elements, but has {count} ({sizes}). Pick two with "
            "`var_names` and `coords`."
        )
    for selection in selections:
        if fit.posterior.layout[selection.name].dtype.kind != "f":
            raise ValueError(f"`{selection.name}` is discrete, so it has no contours")
    order = [var_names] if isinstance(var_names, str) else list(var_names or [])

    def rank(selection: Selection) -> tuple[int, int]:
        """As named; else a mean comes before its precision."""
        name, variable = selection.name, fit.graph.variables.get(selection.name)
        return order.index(name) if name in order else 0, -len(variable.parents) if variable else 0

    first, second = (
        selection.element(place)
        for selection in sorted(selections, key=rank)
        for place in range(len(selection.places))
    )
    return first, second


def _frame(panel: Axes, bounds: Array, labels: Sequence[str], title: str) -> None:
    limits = bounds + np.outer([-0.12, 0.12], np.ptp(bounds, axis=0))
    panel.set(xlim=limits[:, 0], ylim=limits[:, 1], xlabel=labels[0], ylabel=labels[1])
    panel.set_title(title, fontsize="large")
    panel.xaxis.set_major_locator(round_ticks(5))
    panel.ticklabel_format(scilimits=(-3, 5))
