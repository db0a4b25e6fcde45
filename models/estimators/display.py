"""What a fitted estimator found, for a notebook."""

from collections import Counter
from typing import Any

from conjmc.results import markup

_ROWS_AS_TEXT = 15


def as_text(estimator: Any) -> str:
    headings, rows = _components(estimator)
    table = [headings, *rows[:_ROWS_AS_TEXT]]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    rest = [f"and {len(rows) - _ROWS_AS_TEXT} more"] if len(rows) > _ROWS_AS_TEXT else []
    return "\n  ".join([_overview(estimator), *lines, *rest])


def as_html(estimator: Any) -> str:
    return f"<p>{_overview(estimator)}</p>{markup.table(*_components(estimator))}"


def _overview(estimator: Any) -> str:
    columns = _some(estimator.n_features_in_, "column")
    if kinds := Counter(getattr(estimator, "kinds_", {}).values()):
        if set(kinds) == {"categorical"}:
            columns += f" with {len(estimator.loadings_)} levels"
        else:
            columns += f" ({', '.join(f'{count} {kind}' for kind, count in kinds.items())})"
    if hasattr(estimator, "y_components_"):
        columns += f" and {_some(estimator.y_components_.shape[1], 'target')}"
    if hasattr(estimator, "classes_"):
        columns += f" and {len(estimator.classes_)} classes"
    if getattr(estimator, "noise_", "") == "full":
        return f"Fitted to {columns}, with a full noise covariance."
    sizes = estimator.idata_["posterior"].sizes
    return f"Fitted to {columns}, by {_some(sizes['chain'], 'chain')} of {sizes['draw']} draws."


def _components(estimator: Any) -> tuple[list[str], list[list[str]]]:
    if hasattr(estimator, "explained_variance_"):  # in logits
        pairs = zip(estimator.loadings_.columns, estimator.explained_variance_, strict=True)
        return ["", "variance of the logits"], [[name, f"{value:.3g}"] for name, value in pairs]
    shares = estimator.explained_variance_by_view_
    headings = ["", *(f"variance of {'X' if view == 'x' else view}" for view in shares)]
    rows = [[name, *(f"{x:.1%}" if x else "" for x in row)] for name, row in shares.iterrows()]
    if hasattr(estimator, "canonical_correlations_"):
        headings.append("canonical correlation")
        values = iter(f"{value:.3f}" for value in estimator.canonical_correlations_)
        rows = [[*row, next(values, "")] for row in rows]
    return headings, rows


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
