"""Figures and grids of panels, under ArviZ's settings and the active style."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from arviz_base import rcParams
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator

_PANEL_WIDTH, _PANEL_HEIGHT, _WIDE_HEIGHT = 3.2, 2.4, 3.6
_MOST_COLUMNS = 4
# Any more cannot be told apart in a legend.
MOST_COLOURS = 20


class NotebookFigure(Figure):
    """Appears once in Jupyter, whether or not it is the cell's result."""

    def _repr_mimebundle_(self, **_: Any) -> None:
        # Jupyter is about to show it. Left open, it would be shown again when the cell ends.
        if "inline" in plt.get_backend():
            plt.close(self)


def new_figure(width: float, height: float) -> Figure:
    """An empty pyplot figure; the size is in inches."""
    layout = ConstrainedLayoutEngine(h_pad=0.07, w_pad=0.07)
    return plt.figure(figsize=(width, height), layout=layout, FigureClass=NotebookFigure)


def panel_grid(count: int, wide: int = 0) -> tuple[Figure, list[Axes]]:
    """`count` small panels in rows, then `wide` panels that each take a whole row."""
    check_panels(count + wide)
    rows = -(-count // _MOST_COLUMNS)
    columns = -(-count // rows) if rows else 1
    heights = [_PANEL_HEIGHT * (1.3 if count == 1 else 1)] * rows + [_WIDE_HEIGHT] * wide
    figure = new_figure(max(_PANEL_WIDTH * columns, 11 if wide else 6), sum(heights) + 0.5)
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    cells = [grid[divmod(i, columns)] for i in range(count)]
    cells += [grid[rows + i, :] for i in range(wide)]
    panels = [figure.add_subplot(cell) for cell in cells]
    for panel in panels:
        panel.tick_params(labelsize="medium")
    return figure, panels


def even_grid(count: int, height: float) -> tuple[Figure, list[Axes]]:
    """Panels of `height` inches, in rows of up to three."""
    check_panels(count)
    rows = -(-count // 3)
    columns = -(-count // rows)
    figure = new_figure(max(4 * columns, 7.5), rows * height + 1)
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def fits(count: int) -> bool:
    """Whether ArviZ's `plot.max_subplots` allows this many panels."""
    return rcParams["plot.max_subplots"] is None or count <= rcParams["plot.max_subplots"]


def check_panels(count: int) -> None:
    if not fits(count):
        raise ValueError(
            f"the figure would have {count} panels, but ArviZ's rcParams['plot.max_subplots'] is "
            f"{rcParams['plot.max_subplots']}: select fewer, or raise it"
        )


def side_note(panel: Axes, text: str) -> None:
    panel.set_title(text, loc="right", fontsize="small", fontweight="normal")


def round_ticks(most: Any, integer: bool = False) -> MaxNLocator:
    return MaxNLocator(most, steps=[1, 2, 5, 10], integer=integer)


def padded(low: float, high: float, share: float = 0.1) -> tuple[float, float]:
    return low - share * (high - low), high + share * (high - low)


def colours(count: int) -> list[str]:
    """The style's colours, unless it has too few for them all to differ."""
    if count <= len(plt.rcParams["axes.prop_cycle"]):
        return [f"C{place}" for place in range(count)]
    return [to_hex(colour) for colour in plt.colormaps["turbo"](np.linspace(0.03, 0.97, count))]


def nested(ci_prob: float) -> list[float]:
    """The masses of an outer interval or region, and of the half inside it."""
    return [ci_prob, 0.5] if ci_prob > 0.5 else [ci_prob]


def percent(share: float) -> str:
    return f"{100 * share:g}%"


def ink() -> Any:
    """The style's colour for text, which shows on its background."""
    return plt.rcParams["text.color"]
