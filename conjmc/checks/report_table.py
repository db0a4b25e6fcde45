"""The table that both reports have: a row for each element, and a column of z for each check."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from conjmc.checks.pair_selection import Indices
from conjmc.checks.two_sample import DEPENDENCE_CHECKS, Comparison

PANELS = 12


def worst_tests(
    variables: Sequence[tuple[str, Sequence[str]]], comparison: Comparison, checks: Sequence[str]
) -> pd.DataFrame:
    """Find each element's largest z in each check, and the partner in its worst pair.

    `variables` holds each one's name, and the labels of its elements.
    """
    labels = [label for _, elements in variables for label in elements]
    names = [name for name, elements in variables for _ in elements]
    z = {check: np.full(len(labels), np.nan) for check in checks}
    partners = np.full(len(labels), "", dtype=object)
    for outcome in sorted(comparison.outcomes, key=lambda outcome: abs(outcome.z)):
        if outcome.partner is None:
            z[outcome.check][outcome.elements] = outcome.z
            continue
        for one, other in (outcome.elements, outcome.partner), (outcome.partner, outcome.elements):
            # One element at odds with a variable's average does not implicate all of its elements.
            if len(one) == 1 or len(other) > 1:
                z[outcome.check][one] = outcome.z
                partners[one] = labels[other[0]] if len(other) == 1 else f"all of {names[other[0]]}"
    return pd.DataFrame({**z, "partner": partners}, index=labels)


def z_scores(table: pd.DataFrame) -> pd.DataFrame:
    """The columns of the checks, which `worst_tests` puts first."""
    return table.iloc[:, : list(table.columns).index("partner")]


def with_results(table: pd.DataFrame, critical_z: float, **other_failures: Any) -> pd.DataFrame:
    """Add the names of the checks that each element fails, and whether there are none."""
    failed = (z_scores(table).abs() > critical_z).assign(**other_failures)
    return table.assign(
        failed=[", ".join(failed.columns[row]) for row in failed.to_numpy()],
        passed=~failed.any(axis=1),
    )


def largest_z(table: pd.DataFrame) -> "pd.Series[float]":
    """Each element's largest z in size."""
    return z_scores(table).abs().max(axis=1)


def worst_first(table: pd.DataFrame) -> Indices:
    """The positions of the rows: failures first, then by the size of z."""
    return np.lexsort((-largest_z(table).to_numpy(), table["passed"].to_numpy()))


def failed_checks(row: "pd.Series[Any]") -> list[str]:
    """The checks that an element fails, the clearest first. One that has no z is the clearest."""
    failed = row["failed"].split(", ") if row["failed"] else []
    return sorted(failed, key=lambda check: -abs(row.get(check, np.inf)))


def describe_failures(row: "pd.Series[Any]") -> str:
    """Name an element's failed checks, with their z, and its partner in the worst pair."""
    failed = failed_checks(row)
    paired = next((check for check in failed if check in DEPENDENCE_CHECKS), None)
    return ", ".join(
        check
        + (f" (z = {row[check]:+.1f})" if check in row else "")
        + (f" with {row['partner']}" if check == paired else "")
        for check in failed
    )
