"""What both reports share: their fields, their text, and HTML in the page's colours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from conjmc.checks.report_table import describe_failures, largest_z, worst_first, z_scores
from conjmc.results import markup

ROWS_SHOWN = 10
MARK = "border: 1px solid; border-radius: 3px; padding: 0 3px"


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The base of both reports, which describe the public fields."""

    _subject: ClassVar[str]
    _reference: ClassVar[str]  # what the draws were compared with
    _formats: ClassVar[Mapping[str, str]] = {}  # of the columns shown besides the checks

    verdict: str
    reason: str
    table: pd.DataFrame
    critical_z: float
    _names: Sequence[str]  # the variable of each row of `table`
    _free: Sequence[str]

    def _notes(self) -> list[str]:
        raise NotImplementedError

    @property
    def _title(self) -> str:
        return f"{self._subject}: {self.verdict}"

    def __repr__(self) -> str:
        table, order = self.table, worst_first(self.table)
        lines = [self._title, self.reason, *self._notes()]
        failures = table.iloc[order[: (~table["passed"]).sum()]]
        if failures.empty:
            lines.append(
                f"The largest z is {largest_z(table).max():.1f}, for {table.index[order[0]]}; "
                f"a check fails beyond {self.critical_z:.1f}."
            )
        elif self.verdict != "inconclusive":
            rows = failures.iloc[:ROWS_SHOWN].iterrows()
            lines += [f"  {label}: {describe_failures(row)}" for label, row in rows]
            if len(failures) > ROWS_SHOWN:
                lines.append(f"  and {len(failures) - ROWS_SHOWN:,} more in .table")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        table = self.table
        key = (
            f"Each check is a z score for the draws minus {self._reference}, "
            f"and fails beyond ±{self.critical_z:.1f}."
        )
        if len(table) > ROWS_SHOWN:
            key = f"The worst {ROWS_SHOWN} of the {len(table):,} rows in .table. {key}"
            table = table.iloc[worst_first(table)[:ROWS_SHOWN]]
        checks = list(z_scores(table).dropna(axis=1, how="all").columns)
        columns = ["", "result", *self._formats, *checks]
        if table["partner"].any():
            columns.append("partner")
        head = "".join(_cell("th", column.replace("_", " "), column) for column in columns)
        body = "".join(
            f"<tr>{''.join(self._row_cell(row, column) for column in columns)}</tr>"
            for _, row in table.iterrows()
        )
        return markup.block(
            f"<p>{self._subject}: <b>{self.verdict}</b>. {markup.prose(self.reason)}</p>"
            f'<div style="overflow-x: auto"><table style="table-layout: auto">'
            f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
            f"<p><small>{'<br>'.join(map(markup.prose, [key, *self._notes()]))}</small></p>"
        )

    def _row_cell(self, row: "pd.Series[Any]", column: str) -> str:
        if not column:
            return _cell("th", str(row.name), column)
        if column == "result":
            text = "passes" if row["passed"] else "fails"
            return _cell("td", text, column, marked=not row["passed"])
        value = row[column]
        if column != "partner":
            value = "" if np.isnan(value) else format(value, self._formats.get(column, "+z.1f"))
        return _cell("td", value, column, marked=column in row["failed"].split(", "))


def _cell(tag: str, text: str, column: str, marked: bool = False) -> str:
    side = "left" if column in ("", "result", "partner") else "right"
    content = f'<b style="{MARK}">{markup.text(text)}</b>' if marked else markup.text(text)
    return f'<{tag} style="text-align: {side}">{content}</{tag}>'
