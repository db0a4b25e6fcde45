"""HTML for notebooks. It sets no colours, so it follows the theme."""

import html
import re
from collections.abc import Sequence

_ROWS_SHOWN = 12
_CELL = "text-align: left; vertical-align: top; white-space: normal; max-width: none"
# The theme's own look for code is a box, which clashes with the stripes of a table.
_CODE = "background: none; color: inherit; padding: 0; white-space: normal"


def text(words: str) -> str:
    """Escape users' words. MathJax pairs no dollar signs across tags."""
    return html.escape(words).replace("$", "<span>$</span>")


def code(words: str) -> str:
    return f"<code style='{_CODE}'>{text(words)}</code>"


def prose(words: str) -> str:
    """A message, with what it has between backticks as code."""
    parts = re.split(r"`([^`]+)`", words)
    return "".join(code(part) if i % 2 else text(part) for i, part in enumerate(parts))


def block(*parts: str) -> str:
    """Hide markup from MathJax, by the class that each of its versions obeys."""
    return f"<div class='tex2jax_ignore mathjax_ignore'>{''.join(parts)}</div>"


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table of cells that are markup already. The rest of a long one is folded away."""
    if len(rows) <= _ROWS_SHOWN + 3:
        return _table(headings, rows) if rows else ""
    first, rest = rows[:_ROWS_SHOWN], rows[_ROWS_SHOWN:]
    return _table(headings, first) + folded(f"{len(rest)} more", _table(headings, rest))


def folded(summary: str, content: str) -> str:
    style = "cursor: pointer; display: list-item"
    return f"<details><summary style='{style}'>{summary}</summary>{content}</details>"


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag} style='{_CELL}'>{x}</{tag}>" for x in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return (
        "<table style='margin-left: 0; table-layout: auto'>"
        f"<thead>{line('th', headings)}</thead><tbody>{body}</tbody></table>"
    )
