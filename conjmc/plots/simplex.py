"""`plot_simplex`: three shares that sum to 1, on a triangle."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Polygon

from conjmc.numerics.arrays import Array
from conjmc.plots.contours import draw_regions, explain_regions, title_of
from conjmc.plots.figure import ink, nested, new_figure, round_ticks
from conjmc.plots.joint_density import joint_surface
from conjmc.plots.model_fit import NO_PRIOR, Fit
from conjmc.plots.selection import Selection
from conjmc.plots.surfaces import Surface
from conjmc.plots.text import shortened, wrapped
from conjmc.results.intervals import probability

# Left, right and top. Shares lie at their average of these.
_CORNERS = np.array([[0, 0], [1, 0], [0.5, np.sqrt(0.75)]])
_SMALLEST_SIDE = 0.3  # a posterior that fits in a smaller triangle is also shown enlarged
_THINNEST, _DOTS = 0.001, 400
_CORNER_WIDTH = 20


@dataclasses.dataclass(frozen=True)
class _View:
    """A prior or posterior, in the triangle where each share is at least `least`."""

    stage: str
    colour: str
    surface: Surface | None
    draws: Array
    least: Array = dataclasses.field(default_factory=lambda: np.zeros(3))


def plot_simplex(
    model_or_posterior: Any = None,
    name: str | None = None,
    *,
    idata: xr.DataTree | None = None,
    coords: Mapping[str, Any] | None = None,
    ci_prob: float | None = None,
    labeller: Any = None,
    random_seed: Any = 0,
) -> Figure:
    """Draw the prior and the posterior of three shares, on triangles with a corner for each.

    A Dirichlet's density is exact. Any other is estimated from draws.

    Parameters
    ----------
    name : str, optional
        A free variable or a Deterministic; by default the only free variable.
    coords : mapping, optional
        Picks one vector of several, as in ArviZ.
    model_or_posterior, idata, ci_prob, labeller, random_seed
        As in `plot_joint`.
    """
    ci_prob, fit = probability(ci_prob), Fit(model_or_posterior, idata, random_seed)
    shares = _shares(fit, fit.select(name, None, coords, labeller))
    pair = shares.element(0), shares.element(1)
    sources = (fit.prior_label, "C1", fit.prior([shares.name])), ("posterior", "C0", fit.posterior)
    views = [
        _View(stage, colour, joint_surface(source, pair, ci_prob), source.drawn(shares).draws)
        for stage, colour, source in sources
        if source is not None
    ]
    named = [shares.labels(dims=_constant_dims(shares))[0]]
    named += [NO_PRIOR] * (len(views) == 1)
    least = _least_shares(views[-1], ci_prob)
    if enlarged := 1 - least.sum() < _SMALLEST_SIDE:
        views.append(dataclasses.replace(views[-1], stage="posterior, enlarged", least=least))
    corners = shares.labels(named=False, dims=shares.indexes.keys() - _constant_dims(shares))

    figure = new_figure(4.4 * len(views), 4.8)
    panels = figure.subplots(1, len(views), squeeze=False)[0]
    for panel, view in zip(panels, views, strict=True):
        _draw(panel, view, [wrapped(shortened(label), _CORNER_WIDTH) for label in corners], ci_prob)
    if enlarged:
        panels[-2].add_patch(Polygon(_vertices(least), fill=False, color="C0", linewidth=2))
    figure.supxlabel("; ".join(named), fontsize="medium")
    if any(panel.collections for panel in panels):
        explain_regions(figure, nested(ci_prob))
    return figure


def _shares(fit: Fit, selections: Sequence[Selection]) -> Selection:
    [shares, *others] = selections
    if others or len(shares.places) != 3:
        sizes = ", ".join(f"{len(x.places)} of `{x.name}`" for x in selections)
        raise ValueError(
            f"a simplex takes the three elements of one vector, but has {sizes}. Pick them with "
            "`name` and `coords`; `plot_arms` draws any number."
        )
    draws = fit.posterior.drawn(shares)
    if draws.discrete or draws.draws.min() < 0 or not np.allclose(draws.draws.sum(1), 1):
        raise ValueError(f"these three elements of `{shares.name}` are not shares that sum to 1")
    return shares


def _constant_dims(shares: Selection) -> set[Hashable]:
    return {dim for dim, along in shares.positions().items() if not np.ptp(along)}


def _completed(two: Array) -> Array:
    return np.array([*two, 1 - two.sum(0)])


def _least_shares(view: _View, mass: float) -> Array:
    """A triangle around the region with `mass`, short of its thin spurs along the edges."""
    least = np.quantile(view.draws, (1 - mass) / 100, axis=0)
    if view.surface is not None:
        least = np.maximum(least, _completed(view.surface.inside(mass)).min(1))
    return np.asarray(np.maximum(least - 0.1 * (1 - least.sum()) - 1e-9, 0))


def _draw(panel: Axes, view: _View, labels: Sequence[str], ci_prob: float) -> None:
    outline, surface = _draw_triangle(panel, view.least, labels), view.surface
    # Weights far below 1 pile the mass on the edges, where no contour could be seen.
    if surface is None or np.median(view.draws.min(1)) < _THINNEST * (1 - view.least.sum()):
        dots = view.draws[:: -(-len(view.draws) // _DOTS)]
        shown = dots[np.all(dots >= view.least, axis=1)] @ _CORNERS
        panel.plot(*shown.T, "o", color=view.colour, alpha=0.3, markeredgewidth=0, zorder=4)
        panel.set_title(f"{view.stage}: {len(dots)} draws", fontsize="large")
        return
    nodes = np.tensordot(_CORNERS.T, _completed(surface.nodes), 1)
    for artist in draw_regions(panel, nodes, surface, nested(ci_prob), view.colour):
        artist.set_clip_path(outline)
    panel.set_title(title_of(view.stage, surface), fontsize="large")


def _vertices(least: Array) -> Array:
    return np.asarray((least + (1 - least.sum()) * np.eye(3)) @ _CORNERS)


def _draw_triangle(panel: Axes, least: Array, labels: Sequence[str]) -> Polygon:
    """The part of the simplex where each share is at least `least`, with its grid and corners."""
    side, vertices = 1 - least.sum(), _vertices(least)
    outline = Polygon(vertices, fill=False, color=ink(), linewidth=1, zorder=3)
    panel.add_patch(outline)
    for corner in range(3):
        ticks = np.asarray(round_ticks(5).tick_values(least[corner], least[corner] + side))
        # A share's scale runs up the side that leads to its corner.
        start, other = vertices[corner - 1], vertices[corner - 2]
        outward = ((start + vertices[corner]) / 2 - other) / side
        for tick in ticks[np.abs(ticks - least[corner] - side / 2) < 0.45 * side]:
            along = (tick - least[corner]) / side
            ends = (1 - along) * np.array([start, other]) + along * vertices[corner]
            panel.plot(*ends.T, color=ink(), alpha=0.15, linewidth=0.7, zorder=0)
            align = ["right", "center", "left"][corner]
            text = f"{tick:.10g}"
            _write(panel, text, ends[0], 8 * outward, ha=align, va="center", fontsize="small")
        shift, va = ([0, 5], "bottom") if corner == 2 else ([0, -17], "top")
        style = {"ha": "center", "va": va, "fontsize": "medium"}
        _write(panel, labels[corner], vertices[corner], np.array(shift), **style)
    low = vertices.min(0)
    panel.set_xlim(low[0] - 0.1 * side, low[0] + 1.1 * side)
    panel.set_ylim(low[1] - 0.1 * side, low[1] + (0.97 + 0.07 * (1 + labels[2].count("\n"))) * side)
    panel.set_aspect("equal")
    panel.set_axis_off()
    return outline


def _write(panel: Axes, text: str, point: Array, shift: Array, **style: Any) -> None:
    panel.annotate(text, tuple(point), tuple(shift), textcoords="offset points", **style)
