"""The exact density, or the draws under test, over a histogram of MCMC's draws."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from conjmc.checks.alignment import AlignedVariable
from conjmc.checks.panels import add_verdict, choose_rows, name_panel
from conjmc.checks.ranks import pooled_ranks
from conjmc.checks.report_base import Report
from conjmc.checks.report_table import failed_checks, worst_first
from conjmc.checks.two_sample import DEPENDENCE_CHECKS
from conjmc.errors import NotConjugateError
from conjmc.families.base import Frozen
from conjmc.families.fixed import reshaped
from conjmc.numerics.arrays import Array
from conjmc.plots.figure import ink, padded, panel_grid, round_ticks
from conjmc.plots.text import clipped, plain, wrapped
from conjmc.results.posterior import Posterior

BINS = 40
CURVE_POINTS = 200
SCATTERED_DRAWS = 1000
# A panel ends at this quantile, or sooner, at this many interquartile ranges from a quartile.
HIDDEN_TAIL, REACH = 0.001, 5
# Positive draws get a logarithmic axis if their upper quartile is this many times their lower.
WIDE_RATIO = 10
MCMC: dict[str, Any] = {"color": "C0", "alpha": 0.45}
EXACT: dict[str, Any] = {"color": "C1", "linewidth": 2}


def plot_densities(
    report: Report,
    variables: Sequence[AlignedVariable],
    posterior: Posterior | None,
    source: str,
    var_names: str | Iterable[str] | None,
    most: int,
) -> Figure:
    """A validation's figure. `source` names where the draws under test came from."""
    rows, note = choose_rows(report, var_names, most)
    elements = [(variable, i) for variable in variables for i in range(len(variable.labels))]
    pair = _failed_pair(report, rows)
    figure, panels = panel_grid(len(rows) + bool(pair))
    entries: dict[str, Any] = {"MCMC draws": Patch(**MCMC, linewidth=0)}
    for panel, row in zip(panels, rows, strict=False):
        variable, element = elements[row]
        exact = _marginal(posterior, variable.name, element)
        if _draw_element(panel, variable.candidate[element], variable.reference[element], exact):
            label = f"{source} draws" if exact is None else "exact posterior"
            entries[label] = Line2D([], [], **(_draws_style() if exact is None else EXACT))
        name_panel(panel, report, row)
    if pair:
        _draw_pair(panels[-1], [elements[row] for row in pair])
        entries[f"{source} draws"] = Line2D([], [], **_draws_style())
    add_verdict(figure, report, note, [(artist, label) for label, artist in entries.items()])
    return figure


def _draws_style() -> dict[str, Any]:
    return {"color": ink(), "linewidth": 1.2}


def _marginal(posterior: Posterior | None, name: str, element: int) -> Frozen | None:
    """One element's exact distribution. Deterministics and some predictions have none."""
    if posterior is None:
        return None
    try:
        marginals = posterior[name]
    except (KeyError, NotConjugateError):
        return None
    return reshaped(marginals, lambda x: x.ravel()[[element]], np.shape(marginals.cdf(0)))


def _draw_element(panel: Axes, candidate: Array, reference: Array, exact: Frozen | None) -> bool:
    """Draw one element. Returns whether there was a distribution to draw."""
    constant = not any(x.any() for x in pooled_ranks([candidate[None], reference[None]]))
    discrete = reference.dtype.kind != "f"
    samples = [x.astype(float).ravel() for x in (candidate, reference)]
    finite = [x[np.isfinite(x)] for x in samples if np.isfinite(x).any()]
    panel.set_yticks([])
    panel.spines[["left", "top", "right"]].set_visible(False)
    if constant or not finite:
        text = f"always {samples[1][0]:.6g}" if constant else "never finite"
        panel.text(0.5, 0.5, text, ha="center", transform=panel.transAxes, fontsize="medium")
        panel.set_xticks([])
        return False

    edges, logarithmic = _bin_edges(finite, discrete)
    # Shares of all the draws, so that heights compare even where a tail is out of view.
    shares, mcmc_shares = (np.histogram(x, edges)[0] / x.size for x in samples)
    centres = (edges[1:] + edges[:-1]) / 2
    if exact is not None and discrete:
        shares = np.diff(exact.cdf(np.floor(edges)))
    style = _draws_style() if exact is None else EXACT
    if discrete and edges[1] - edges[0] == 1:
        panel.bar(centres, mcmc_shares, width=0.8, **MCMC)
        panel.plot(centres, shares, "o", markersize=4, **style)
    else:
        panel.stairs(mcmc_shares, edges, fill=True, **MCMC)
        if exact is None or discrete:
            panel.stairs(shares, edges, baseline=None, **style)
        else:
            x = (np.geomspace if logarithmic else np.linspace)(edges[0], edges[-1], CURVE_POINTS)
            width = x * np.log(edges[1] / edges[0]) if logarithmic else edges[1] - edges[0]
            panel.plot(x, exact.pdf(x) * width, **style)
    panel.set_ylim(0, 1.15 * max(shares.max(), mcmc_shares.max()))  # a density may be unbounded
    if logarithmic:
        panel.set_xscale("log")
        panel.xaxis.set_minor_locator(NullLocator())
    else:
        panel.xaxis.set_major_locator(round_ticks(5, discrete))
    return True


def _bin_edges(samples: Sequence[Array], discrete: bool) -> tuple[Array, bool]:
    """Bins over the bulk of the samples, and whether they are even in the logarithm."""
    skewed = all(x.min() > 0 for x in samples) and any(
        np.quantile(x, 0.75) > WIDE_RATIO * np.quantile(x, 0.25) for x in samples
    )
    if skewed and not discrete:
        return np.exp(np.linspace(*_window([np.log(x) for x in samples]), BINS + 1)), True
    low, high = _window(samples)
    if not discrete:
        return np.linspace(low, high, BINS + 1), False
    step = np.ceil((high - low + 1) / BINS)
    return np.arange(np.floor(low) - 0.5, high + step, step), False


def _window(samples: Sequence[Array]) -> tuple[float, float]:
    ends = []
    for x in samples:
        low, lower, upper, high = np.quantile(x, [HIDDEN_TAIL, 0.25, 0.75, 1 - HIDDEN_TAIL])
        reach = REACH * (upper - lower) or np.inf
        ends += [max(low, lower - reach), min(high, upper + reach)]
    if min(ends) == max(ends):  # nearly every draw has one value
        ends = [end for x in samples for end in (x.min(), x.max())]
    margin = (min(ends) == max(ends)) * (abs(ends[0]) or 1) / 2
    return min(ends) - margin, max(ends) + margin


def _failed_pair(report: Report, rows: Array) -> list[int]:
    """The worst two elements whose clearest failure is their dependence, if there are any."""
    table = report.table
    for position in rows[worst_first(table.iloc[rows])]:
        row = table.iloc[position]
        partners = np.flatnonzero(table.index == row["partner"])
        if not row["passed"] and failed_checks(row)[0] in DEPENDENCE_CHECKS and partners.size:
            return [position, partners[0]]
    return []


def _draw_pair(panel: Axes, pair: Sequence[tuple[AlignedVariable, int]]) -> None:
    reference = np.stack([variable.reference[i].ravel() for variable, i in pair], dtype=float)
    candidate = np.stack([variable.candidate[i].ravel() for variable, i in pair], dtype=float)
    for draws, style in (candidate, _draws_style()), (reference, MCMC):
        shown = draws[:, :: max(draws.shape[1] // SCATTERED_DRAWS, 1)]
        panel.scatter(shown[0], shown[1], s=4, color=style["color"], alpha=0.5, linewidths=0)
    x, y = (wrapped(plain(clipped(variable.labels[i]))) for variable, i in pair)
    panel.set_xlabel(x, fontsize="medium")
    panel.set_ylabel(y, fontsize="medium")
    panel.set_title("the worst pair", fontsize="medium", fontweight="bold")
    both = np.hstack([reference, candidate])
    x_limits, y_limits = (_window([values[np.isfinite(values)]]) for values in both)
    panel.set(xlim=padded(*x_limits, 0.05), ylim=padded(*y_limits, 0.05))
