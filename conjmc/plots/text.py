"""Users' names as matplotlib text."""

import re
import textwrap
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from conjmc.data.labels import text_of

_LONGEST_NAME = 40
_TITLE_WIDTH = 26
_LETTERS_AN_INCH, _LINE_HEIGHT = 11, 0.25


def plain(text: object) -> str:
    """Text that matplotlib shows as it stands; it would typeset what lies between two `$`."""
    return str(text).replace("$", r"\$")


def label_text(label: Any) -> str:
    """A coord's label, escaped and clipped."""
    return plain(clipped(text_of(label)))


def clipped(name: object) -> str:
    """A long name without its middle, since names tend to differ at their ends."""
    text, half = str(name), _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[:half]}…{text[1 - half :]}"


def element_label(
    labeller: Any, name: str | None, sel: Mapping[Hashable, Any], isel: Mapping[Hashable, int]
) -> str:
    """An ArviZ labeller's label. Mathematics that it adds is typeset; the model's names are not."""
    label = str(labeller.make_label_flat(name, sel, isel))
    names = sorted((str(x) for x in (name, *sel, *sel.values()) if "$" in str(x)), key=len)[::-1]
    return re.sub("|".join(map(re.escape, names)), lambda x: plain(x[0]), label) if names else label


def wrapped(label: str, width: int = _TITLE_WIDTH) -> str:
    """An escaped label, in lines that by default fit over a small panel."""
    return _rewritten(label, lambda text: textwrap.fill(text, width))


def shortened(label: str) -> str:
    """An escaped label, clipped."""
    return _rewritten(label, clipped)


def _rewritten(label: str, rewrite: Callable[[str], str]) -> str:
    """Cut or break an escaped label, but neither an escape nor a labeller's mathematics."""
    has_mathematics = "$" in label.replace(r"\$", "")
    return label if has_mathematics else plain(rewrite(label.replace(r"\$", "$")))


def name_ticks(axis: Axis, labels: Sequence[str], most: int) -> None:
    """Put escaped labels at 0, 1, 2, ...; of more than `most`, an evenly spaced few."""
    places = range(0, len(labels), -(-len(labels) // most))
    shown = [shortened(labels[place]) for place in places]
    axis.set_ticks(places, shown, fontsize="small")
    inches = axis.axes.bbox.width / axis.axes.figure.dpi
    longest = max(len(line) for label in shown for line in label.split("\n"))
    if axis is axis.axes.xaxis and (longest + 1) * len(shown) > _LETTERS_AN_INCH * inches:
        axis.set_tick_params(labelrotation=90)


def date_ticks(axis: Axis) -> None:
    """Few and short enough not to run into each other."""
    dates = AutoDateLocator(minticks=2, maxticks=6)  # type: ignore[no-untyped-call]
    axis.set_major_locator(dates)
    axis.set_major_formatter(ConciseDateFormatter(dates))  # type: ignore[no-untyped-call]


def legend(
    owner: Figure | Axes, entries: Sequence[tuple[Any, str]], title: str | None = None
) -> Legend:
    """A legend of (artist, escaped label) pairs: above a figure's panels, or beside one panel."""
    handles, labels = zip(*entries, strict=True)
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    if isinstance(owner, Figure):
        across = owner.get_figwidth() * _LETTERS_AN_INCH // (np.mean([len(x) for x in labels]) + 6)
        place = {"loc": "outside upper center", "ncols": int(np.clip(across, 1, len(labels)))}
        rows = -(-len(labels) // place["ncols"])
        owner.set_figheight(owner.get_figheight() + _LINE_HEIGHT * (rows - 1))
    return owner.legend(handles, labels, title=title, fontsize="medium", frameon=False, **place)
