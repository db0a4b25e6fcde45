"""The table and the verdict of a calibration."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import pandas as pd

from conjmc.checks.report_base import Report
from conjmc.checks.report_table import PANELS, with_results, worst_tests
from conjmc.checks.uniformity import CHECKS, RankTests

if TYPE_CHECKING:
    from matplotlib.figure import Figure

type Verdict = Literal["calibrated", "miscalibrated", "inconclusive"]


@dataclass(frozen=True, eq=False, repr=False)
class CalibrationReport(Report):
    """How true values rank among a sampler's draws, over simulations from the prior.

    Attributes
    ----------
    verdict : {"calibrated", "miscalibrated", "inconclusive"}
        Inconclusive means that simulations failed, or that the draws are too autocorrelated.
    reason : str
        Why, in a sentence.
    table : pandas.DataFrame
        A row per element and log density. Each check has a column of z scores, for the draws
        minus the truth; ``failed`` names the checks that the row fails.
    critical_z : float
        The size of z beyond which a check fails. It grows with the number of tests.
    ranks : pandas.DataFrame
        The true values' ranks as fractions, which should be uniform on (0, 1). It has a row for
        each simulation that worked, and a column for each row of `table`.
    draws : int
        How many draws each rank is among, after thinning.
    failures : mapping of int to str
        The error of each simulation that failed, by its number.
    """

    _subject, _reference = "Calibration", "the truth"

    verdict: Verdict
    ranks: pd.DataFrame
    draws: int
    failures: Mapping[int, str]

    @property
    def passed(self) -> bool:
        """Whether the verdict is "calibrated"."""
        return self.verdict == "calibrated"

    def plot(
        self, var_names: str | Iterable[str] | None = None, *, max_elements: int = PANELS
    ) -> "Figure":
        """Draw rank plots, with the verdict: each ECDF of the ranks, less the uniform one.

        `var_names` and `max_elements` choose among the rows as in `ValidationReport.plot`.
        """
        from conjmc.checks.rank_plot import plot_ranks  # matplotlib is slow to import

        return plot_ranks(self, self.ranks.to_numpy().T, var_names, max_elements)

    def _notes(self) -> list[str]:
        simulations = len(self.ranks)
        notes = [
            f"{simulations:,} simulations, ranked among {self.draws} draws each, can show a shift "
            f"of about {self.critical_z / simulations**0.5:.2g} posterior sds."
        ]
        if self.failures:
            number, error = next(iter(self.failures.items()))
            notes.append(f"Simulation {number}, the first in .failures, raised {error}")
        return notes


def make_report(
    variables: Sequence[tuple[str, Sequence[str]]],
    tests: RankTests,
    simulations: int,
    failures: Mapping[int, str],
    free: Sequence[str] = (),
) -> CalibrationReport:
    """Tabulate and judge the tests. `variables` holds each one's name and its elements' labels."""
    critical_z = tests.comparison.critical_z
    table = worst_tests(variables, tests.comparison, CHECKS).assign(autocorrelated=tests.sticky)
    table = with_results(table, critical_z)
    worked = pd.Index([n for n in range(simulations) if n not in failures], name="simulation")
    verdict, reason = _judge(table, simulations, len(failures))
    return CalibrationReport(
        verdict=verdict,
        reason=reason,
        table=table,
        critical_z=critical_z,
        ranks=pd.DataFrame(tests.ranks.T, index=worked, columns=table.index),
        draws=tests.draws,
        failures=failures,
        _names=[name for name, labels in variables for _ in labels],
        _free=free,
    )


def _judge(table: pd.DataFrame, simulations: int, failed: int) -> tuple[Verdict, str]:
    problems = [f"{failed:,} of {simulations:,} simulations failed."] if failed else []
    if len(sticky := table.index[table["autocorrelated"]]):
        others = f" and {len(sticky) - 1:,} more" if len(sticky) > 1 else ""
        problems.append(
            f"The draws of {sticky[0]}{others} are too autocorrelated to rank. Try more `draws`."
        )
    if (~table["passed"] & ~table["autocorrelated"]).any():
        wrong = f"The ranks of {(~table['passed']).sum():,} of {len(table):,} quantities are off."
        return "miscalibrated", " ".join([wrong, *problems])
    if problems:
        return "inconclusive", " ".join(problems)
    return "calibrated", f"The ranks of all {len(table):,} quantities are consistent with chance."
