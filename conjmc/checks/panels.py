"""What the figures of both reports share: the choice of elements, titles and the verdict."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from conjmc.checks.pair_selection import Indices
from conjmc.checks.report_base import Report
from conjmc.checks.report_table import failed_checks, worst_first
from conjmc.checks.two_sample import DEPENDENCE_CHECKS
from conjmc.errors import quoted
from conjmc.options import check_counts
from conjmc.plots.text import clipped, plain, wrapped

CHARACTERS_PER_INCH = 9
LINE_HEIGHT = 0.25


def choose_rows(
    report: Report, var_names: str | Iterable[str] | None, most: int
) -> tuple[Indices, str]:
    """The positions of the rows to draw, and what to say if some are left out."""
    check_counts(1, max_elements=most)
    table, rows = report.table, np.arange(len(report.table))
    if var_names is not None:
        wanted = [var_names] if isinstance(var_names, str) else list(var_names)
        if not wanted or not set(wanted) <= {*report._names, *table.index}:
            raise ValueError(
                f"`var_names` must be among {quoted(set(report._names))} or their elements, "
                f"not {wanted}."
            )
        rows = rows[np.isin(report._names, wanted) | table.index.isin(wanted)]
    if len(rows) <= most:
        return rows, ""
    worst = rows[worst_first(table.iloc[rows])]
    failed = ~table["passed"].to_numpy()[worst]
    names = pd.Series(np.asarray(report._names)[worst])
    turn = names.groupby(names).cumcount().to_numpy()
    # The sort is stable, so the worst come first among equals.
    chosen = worst[np.lexsort((~names.isin(report._free), turn, ~failed))[:most]]
    which = "failures first" if failed.any() else "the worst of each variable"
    return chosen, f"Showing {most} of {len(rows):,}, {which}."


def name_panel(panel: Axes, report: Report, position: int) -> None:
    """Give it the element's label, and its clearest failure if it has any."""
    row = report.table.iloc[position]
    lines = [clipped(row.name)]
    if not row["passed"]:
        check = failed_checks(row)[0]
        partner = f" with {clipped(row['partner'])}" if check in DEPENDENCE_CHECKS else ""
        lines.append(f"fails {check.replace('_', ' ')}{partner}")
    panel.set_title(
        "\n".join(wrapped(plain(line)) for line in lines),
        fontsize="medium",
        fontweight="normal" if row["passed"] else "bold",
    )


def add_verdict(
    figure: Figure, report: Report, note: str, entries: Sequence[tuple[Any, str]]
) -> None:
    """Put the verdict above the panels, and a legend of (artist, label) pairs below them."""
    width, height = figure.get_size_inches()
    lines = textwrap.wrap(f"{report.reason} {note}", int(CHARACTERS_PER_INCH * width))
    figure.set_figheight(height + LINE_HEIGHT * (len(lines) + 1))
    figure.suptitle(plain("\n".join([report._title, *lines])), fontsize="large")
    figure.legend(
        *zip(*entries, strict=True),
        loc="outside lower center",
        ncols=len(entries),
        fontsize="medium",
        frameon=False,
    )
