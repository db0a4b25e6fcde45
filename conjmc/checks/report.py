"""The table and the verdict of a validation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
import pandas as pd
import xarray as xr

from conjmc.checks.alignment import AlignedVariable
from conjmc.checks.convergence import measure_mixing
from conjmc.checks.report_base import Report
from conjmc.checks.report_table import PANELS, with_results, worst_tests
from conjmc.checks.two_sample import DEPENDENCE_CHECKS, MARGINAL_CHECKS, Comparison
from conjmc.results.posterior import Posterior

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Verdict = Literal["agrees", "disagrees", "inconclusive"]

CHECKS = (*MARGINAL_CHECKS, *DEPENDENCE_CHECKS)
NOT_FINITE = "not_finite"
# Looser than the usual 1.01 and 400, which the worst of many healthy elements misses by chance.
# The tests already widen their standard errors for slow mixing.
MAX_R_HAT = 1.05
MIN_ESS = 200
MAX_DIVERGENT_SHARE = 0.002


@dataclass(frozen=True, eq=False, repr=False)
class ValidationReport(Report):
    """How a set of draws compares with PyMC's MCMC on the same model.

    Attributes
    ----------
    verdict : {"agrees", "disagrees", "inconclusive"}
        Inconclusive means that chains have not converged, so the comparison cannot be trusted.
    reason : str
        Why, in a sentence.
    table : pandas.DataFrame
        A row per element. Each check has a column of z scores, for the draws minus MCMC;
        ``failed`` names the checks that the element fails.
    critical_z : float
        The size of z beyond which a check fails. It grows with the number of tests.
    idata, mcmc_idata : xarray.DataTree
        The draws that were checked, and the output of ``pm.sample``.
    seconds : float or None
        The time ``conjmc.sample`` took; None if the draws were given.
    mcmc_seconds : float
        The time ``pm.sample`` took, compilation included.
    """

    _subject, _reference = "Validation", "MCMC"
    _formats: ClassVar = {"median": ".4g", "mcmc_median": ".4g", "ess": ",.0f", "mcmc_ess": ",.0f"}

    verdict: Verdict
    idata: xr.DataTree
    mcmc_idata: xr.DataTree
    seconds: float | None
    mcmc_seconds: float
    _variables: Sequence[AlignedVariable]
    _exact: Posterior | None

    @property
    def passed(self) -> bool:
        """Whether the verdict is "agrees"."""
        return self.verdict == "agrees"

    def plot(
        self, var_names: str | Iterable[str] | None = None, *, max_elements: int = PANELS
    ) -> "Figure":
        """Draw each element's exact density over a histogram of its MCMC draws, with the verdict.

        The draws under test replace the density where there is no closed form, or where
        they were given as `idata`. If a pair fails for its dependence, a last panel shows it.

        Parameters
        ----------
        var_names : str or iterable of str, optional
            The variables, or single elements as ``.table`` labels them. By default, all.
        max_elements : int
            Of more elements than this, failures are drawn, and then the worst of each variable
            in turn, free variables first.
        """
        from conjmc.checks.density_plot import plot_densities  # matplotlib is slow to import

        source = "idata" if self.seconds is None else "conjmc"
        return plot_densities(self, self._variables, self._exact, source, var_names, max_elements)

    def _notes(self) -> list[str]:
        timing = f"MCMC took {self.mcmc_seconds:.3g} s"
        if self.seconds is not None:
            timing += f", conjmc {self.seconds:.3g} s"
        return [f"{timing}."]


def tabulate(variables: Sequence[AlignedVariable], comparison: Comparison) -> pd.DataFrame:
    """Lay out a row per element: its medians, its worst z in each check, and its mixing."""
    tests = worst_tests([(v.name, v.labels) for v in variables], comparison, CHECKS)
    table = pd.concat([_summarise(variable) for variable in variables]).set_axis(tests.index)
    not_finite = table.pop(NOT_FINITE).to_numpy()
    table = pd.concat([tests, table], axis=1)
    return with_results(table, comparison.critical_z, **{NOT_FINITE: not_finite})


def judge(
    table: pd.DataFrame, mcmc_idata: xr.DataTree, free_variables: Sequence[AlignedVariable]
) -> tuple[Verdict, str]:
    """Reach a verdict, and give its reason."""
    # No failing of MCMC would excuse these.
    if broken := table["failed"].str.contains(NOT_FINITE).sum():
        return "disagrees", f"{_share(broken, table, 'has', 'have')} NaN or infinite draws."
    problems = [
        *_mixing_problems(table["mcmc_ess"], table["mcmc_r_hat"]),
        *_divergences(mcmc_idata),
        *_stuck_variables(table, free_variables),
    ]
    if problems:
        return "inconclusive", (
            f"MCMC has not converged: {'; '.join(problems)}. "
            "Try more `draws` or `tune`, or a higher `target_accept`."
        )
    if failures := (~table["passed"]).sum():
        return "disagrees", f"{_share(failures, table, 'differs', 'differ')} from MCMC."
    # Draws that mix badly have standard errors wide enough to agree with anything.
    if problems := _mixing_problems(table["ess"], table["r_hat"]):
        return "inconclusive", (
            f"The draws under test are too few or have not converged: {'; '.join(problems)}."
        )
    matching = _share(len(table), table, "matches", "match")
    return "agrees", f"{matching} MCMC within Monte Carlo error."


def _share(count: int, table: pd.DataFrame, singular: str, plural: str) -> str:
    """Some of the table's elements, with the verb that agrees with them."""
    subject = "The only element" if len(table) == 1 else f"{count:,} of {len(table):,} elements"
    return f"{subject} {singular if count == 1 else plural}"


def _summarise(variable: AlignedVariable) -> pd.DataFrame:
    columns = {}
    finite = []
    for prefix, draws in ("", variable.candidate), ("mcmc_", variable.reference):
        columns[f"{prefix}median"] = np.quantile(
            draws.astype(float, copy=False), 0.5, axis=(1, 2), method="lower"
        )
        r_hat, ess = measure_mixing(draws)
        columns |= {f"{prefix}ess": ess, f"{prefix}r_hat": r_hat}
        finite.append(np.isfinite(draws).all(axis=(1, 2)))
    # A Deterministic may be undefined for some draws; then MCMC's has such values too.
    return pd.DataFrame({**columns, NOT_FINITE: ~finite[0] & finite[1]})


def _mixing_problems(ess: "pd.Series[float]", r_hat: "pd.Series[float]") -> list[str]:
    problems = []
    if r_hat.max() > MAX_R_HAT:
        problems.append(f"R-hat of {r_hat.idxmax()} is {r_hat.max():.3f}, above {MAX_R_HAT}")
    if ess.min() < MIN_ESS:
        problems.append(f"ESS of {ess.idxmin()} is {int(ess.min())}, below {MIN_ESS}")
    return problems


def _divergences(mcmc_idata: xr.DataTree) -> list[str]:
    stats = mcmc_idata.children.get("sample_stats")
    if stats is None or "diverging" not in stats:
        return []
    diverging = stats.dataset["diverging"].values
    if diverging.mean() <= MAX_DIVERGENT_SHARE:
        return []
    return [f"{diverging.sum()} of {diverging.size} transitions diverged"]


def _stuck_variables(table: pd.DataFrame, free_variables: Sequence[AlignedVariable]) -> list[str]:
    """Catch what R-hat cannot: every chain started at one point and never left it."""
    rows = {variable.name: table.loc[variable.labels] for variable in free_variables}
    return [
        f"{name} never moved"
        for name, elements in rows.items()
        if elements["mcmc_ess"].isna().all() and not elements["passed"].all()
    ]
