"""A posterior as text and as HTML."""

from typing import Any

import numpy as np
import scipy

from conjmc.plan import Plan
from conjmc.results import markup
from conjmc.results.hyperparameters import parameters

_BLOCKS_AS_TEXT = 30
_LONGEST_NAMES = 60
_NUMERICAL = "by quadrature"


def as_text(plan: Plan) -> str:
    lines = [
        f"  {name} ~ {text}" if text != _NUMERICAL else f"  {name}: {text}"
        for name, text in _describe(plan)
    ]
    if len(lines) > _BLOCKS_AS_TEXT:
        shown = _BLOCKS_AS_TEXT - 10
        lines[shown:] = [f"  and {len(lines) - shown} more"]
    return "\n".join([f"Posterior, {plan.route} route", *lines, *_hint(plan)])


def as_html(plan: Plan) -> str:
    rows = [[markup.code(name), markup.text(text)] for name, text in _describe(plan)]
    return markup.block(
        f"<p>Posterior, <b>{plan.route}</b> route</p>",
        markup.table(["variable", "distribution"], rows),
        *(f"<p>{markup.prose(hint)}</p>" for hint in _hint(plan)),
    )


def _describe(plan: Plan) -> list[tuple[str, str]]:
    lines = [(_abridged(name), _call(**block)) for name, block in parameters(plan).items()]
    # They are in no block, but a reader would miss them.
    for variable in plan.forward:
        given = f" given {_abridged(', '.join(sorted(variable.parents)))}" * bool(variable.parents)
        lines.append((variable.name, f"{variable.label}{given}, as in the prior"))
    return lines


def _hint(plan: Plan) -> list[str]:
    return ["For means and intervals, call `.summary()`."] if plan.quadratures else []


def _abridged(names: str) -> str:
    """The first few names of a joint block."""
    parts = names.split(", ")
    if len(names) <= _LONGEST_NAMES or len(parts) < 6:
        return names
    return f"{', '.join(parts[:4])} and {len(parts) - 4} more"


def _call(family: str, given: str = "", **hyperparameters: Any) -> str:
    given = _abridged(given)
    if not hyperparameters:
        return f"{family} given {given}" if given else _NUMERICAL
    texts = {key: _short(value) for key, value in hyperparameters.items()}
    if given and "given_by_element" not in texts:
        key, operator = ("tau", "*") if "tau" in texts else ("cov", "/")
        texts[key] += f" {operator} ({given})" if " " in given else f" {operator} {given}"
    return f"{family}({', '.join(f'{key}={text}' for key, text in texts.items())})"


def _short(value: Any) -> str:
    if scipy.sparse.issparse(value) or (np.ndim(value) > 1 and value.size > 9):
        return f"<{' x '.join(map(str, value.shape))}>"
    formatter: Any = {"float_kind": "{:.6g}".format}
    text = np.array2string(
        np.asarray(value), separator=", ", threshold=9, edgeitems=2, formatter=formatter
    )
    return " ".join(text.split())
