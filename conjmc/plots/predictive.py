"""`plot_predictive`: a new observation's distribution, in a form that suits its model."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from conjmc.data.codes import Reading
from conjmc.families.base import Frozen
from conjmc.graph.rows.inputs import is_given_by_label
from conjmc.numerics.arrays import Array
from conjmc.plots.bands import centre_of, plot_bands
from conjmc.plots.categories import as_counts, plot_categories, probabilities
from conjmc.plots.covariates import Covariate, ModelRows
from conjmc.plots.internals import new_inputs
from conjmc.plots.outcomes import MOST_GROUPS, alike_within, plot_outcomes
from conjmc.plots.placement import Placement, check_length
from conjmc.results.intervals import probability
from conjmc.results.posterior import Posterior

_GRID = 150


@np.errstate(all="ignore")  # a group with no data may have no moments
def plot_predictive(
    posterior: Posterior,
    name: str,
    data: Any = None,
    *,
    x: Any = None,
    observed: Any = True,
    ci_prob: float | None = None,
    numbers: Reading | None = None,
) -> Figure:
    """Draw the distribution of a new observation of `name`, with the observed data.

    A category's predictive is a bar for each label, or a curve along a covariate. A quantity's is
    a density or mass function if there is no covariate, or none but the groups; else it is bands
    along a curve, or bars.

    Parameters
    ----------
    posterior : Posterior
    name : str
        A variable with one number a row, or a Multinomial.
    data : mapping or table, optional
        New `pm.Data` inputs, as in `Posterior.predictive`. Without it, a model with one real input
        is drawn on a grid across that input's range, one with an index at each of its labels, and
        any other at its own rows.
    x : str or array_like, optional
        The horizontal axis: the name of a `pm.Data` vector or of a column of a `pm.Data` table,
        or a position for each predicted row. By default the only input, else the rows' coords,
        else the prediction itself.
    observed : bool, array_like or pair of array_like
        Whether to draw the model's data; or the `(x, y)` of other data, or `y` alone if there is
        no covariate. Groups and categories go by their labels. Where `data` holds
        inputs constant, only the rows with those values are drawn. A posterior that was updated,
        merged or loaded holds no rows.
    ci_prob : float, optional
        The mass of the outer interval; by default ArviZ's `stats.ci_prob`. The inner has 50%.
    numbers : {"labels", "positions"}, optional
        As in `Posterior.predictive`, for both `data` and `observed`.
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(f"expected `conjmc.posterior(model)`, not {type(posterior).__name__}")
    ci_prob, rows = probability(ci_prob), ModelRows(posterior, name)
    new = {} if data is None else new_inputs(posterior, name, data, numbers)
    placement, frozen = Placement(rows, x, new), None
    if not new and placement.label is not None and len(placement.choices) == 1:
        frozen, new = _on_a_grid(posterior, name, placement.choices[placement.label], rows)
        placement.new = new
    frozen = frozen or posterior.predictive(name, new, numbers="positions")

    variable, labels = rows.variable, rows.categories()
    word, table = "", None
    if labels is None:
        word, centre = centre_of(frozen)
    else:
        table = probabilities(frozen, len(labels), of_counts=variable.support_ndim > 0)
        centre = table[..., -1]
    if centre.ndim > 1:
        raise ValueError(f"`{name}` must have one number a row for its predictions to be drawn")

    axis, n = placement.of_groups(centre.size), rows.trials(new)
    alike = axis is not None and alike_within(frozen, centre.size, axis.predicted, n, table)
    # Where something else varies too, only an index that is `pm.Data` stays on the axis.
    if not (alike or placement.label in rows.graph.named_data or isinstance(x, str)):
        axis, placement.label = None, None if placement.label in rows.levels else placement.label
    axis = axis or placement.along()
    if axis is None and table is not None:
        axis = placement.by_probability(table)
    axis = axis or placement.by_prediction(name, centre, word)
    check_length(name, axis, centre.size)
    points = placement.points(observed, axis, numbers)

    if table is not None:
        if points is not None:
            reading = numbers or ("labels" if is_given_by_label(rows.graph, variable) else None)
            reading = "positions" if isinstance(observed, bool | np.bool_) else reading
            points = points[0], as_counts(name, points[1], labels, reading)
        return plot_categories(table, labels, name, axis, points)
    if points is not None:
        points = points[0], pd.Series(points[1]).to_numpy(float, na_value=np.nan)
    if alike and len(np.unique(axis.predicted)) <= MOST_GROUPS:
        return plot_outcomes(frozen, name, axis, n, points, ci_prob, discrete=variable.discrete)
    return plot_bands(frozen, name, axis, points, ci_prob)


def _on_a_grid(
    posterior: Posterior, name: str, covariate: Covariate, rows: ModelRows
) -> tuple[Frozen | None, dict[str, Array]]:
    """The predictive across the range of the only input, if it is a function of that alone."""
    values = rows.inputs[covariate.source]
    # With another length than the data's, a plain array that varies by row cannot slip through.
    if covariate.levels is not None and covariate.source in rows.graph.named_data:
        count = len(covariate.levels)
        grid: Array = np.arange(count + (len(values) == count)) % count
    elif values.dtype.kind == "f" and len(np.unique(values)) > 1:
        grid = np.linspace(values.min(), values.max(), _GRID + (len(values) == _GRID))
    else:
        return None, {}
    try:
        new = {covariate.source: grid.reshape(-1, *values.shape[1:])}
        frozen = posterior.predictive(name, new, numbers="positions")
    except (ValueError, IndexError):
        return None, {}
    return (frozen, new) if np.shape(frozen.mean())[:1] == grid.shape else (None, {})
