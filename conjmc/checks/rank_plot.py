"""Rank plots as ArviZ draws them: the ECDF of the ranks, less the uniform one."""

from collections.abc import Iterable

import numpy as np
from matplotlib.figure import Figure

from conjmc.checks.panels import add_verdict, choose_rows, name_panel
from conjmc.checks.report_base import Report
from conjmc.checks.uniformity import CUTS, passing_shares
from conjmc.numerics.arrays import Array
from conjmc.plots.figure import ink, panel_grid


def plot_ranks(
    report: Report, ranks: Array, var_names: str | Iterable[str] | None, most: int
) -> Figure:
    """`ranks` are (quantity, simulation). The band is that of the report's own tests."""
    rows, note = choose_rows(report, var_names, most)
    simulations = ranks.shape[1]
    low, high = band = [
        np.pad(share - CUTS, 1) for share in passing_shares(simulations, report.critical_z)
    ]
    figure, panels = panel_grid(len(rows))
    for panel, row in zip(panels, rows, strict=True):
        chance = panel.fill_between(
            np.r_[0, CUTS, 1], low, high, color=ink(), alpha=0.15, linewidth=0
        )
        panel.axhline(0, color=ink(), alpha=0.4, linewidth=0.8)
        # The ECDF just before and just after each rank.
        x = np.r_[0, np.sort(ranks[row]).repeat(2), 1]
        excess = np.arange(simulations + 1).repeat(2) / simulations - x
        [line] = panel.plot(x, excess, color="C0", linewidth=1.5)
        reach = 1.1 * max(np.abs(excess).max(), np.abs(band).max())
        panel.set(xlim=(0, 1), ylim=(-reach, reach), xticks=[0, 0.5, 1])
        panel.set_xlabel("rank of the true value", fontsize="medium")
        if (cell := panel.get_subplotspec()) and cell.is_first_col():
            panel.set_ylabel("Δ ECDF", fontsize="medium")
        name_panel(panel, report, row)
    entries = [(line, f"{simulations:,} simulations"), (chance, "limits of chance")]
    add_verdict(figure, report, note, entries)
    return figure
