"""Builders for successes and categories, under Beta and Dirichlet priors."""

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.tensor import TensorVariable

from conjmc.data.containers import axis_labels
from conjmc.data.floats import as_floats
from conjmc.models.builders import format_1
from conjmc.models.builders.layout import dirichlet, new_model, observe, y_container
from conjmc.models.inputs.arrays import (
    Values,
    as_column,
    as_positive,
    complete_rows,
    observed_column,
    require,
    require_counts,
)
from conjmc.models.inputs.categories import encode
from conjmc.models.inputs.labels import labelled_table, paired_rows


def beta_bernoulli(y: Values, *, a: float = 1.0, b: float = 1.0) -> pm.Model:
    """Build ``p ~ Beta(a, b)``, ``y ~ Bernoulli(p)``.

    Parameters
    ----------
    y : array_like, shape (N,)
        Zeros and ones, or booleans. Missing entries are left out.
    a, b : float
        Prior successes and failures; uniform by default.

    Returns
    -------
    pymc.Model
        Its posterior is ``Beta(a + successes, b + failures)``.
    """
    outcomes = observed_column(y)
    require("y", outcomes, np.isin(outcomes, (0, 1)), "0 or 1")
    with new_model(len(outcomes)) as model:
        observe(pm.Bernoulli, y_container(outcomes), p=_beta_prior(a, b))
    return model


def beta_binomial(y: Values, n: Values, *, a: float = 1.0, b: float = 1.0) -> pm.Model:
    """Build ``p ~ Beta(a, b)``, ``y ~ Binomial(n, p)``.

    Parameters
    ----------
    y : array_like, shape () or (N,)
        Successes. Missing entries are left out.
    n : array_like, shape () or (N,)
        Trials, held in the ``pm.Data`` named ``n``.
    a, b : float
        Prior successes and failures; uniform by default.

    Returns
    -------
    pymc.Model
        Its posterior is ``Beta(a + sum(y), b + sum(n - y))``.
    """
    trials, successes = paired_rows("n", n, y)
    trials = require_counts("n", as_column("n", trials) if trials.ndim else trials)
    require_counts("y", successes)
    require("y", successes, successes <= trials, "at most `n`")
    with new_model(len(successes)) as model:
        y_data = y_container(successes)
        n_data = pm.Data("n", trials, dims=("obs",)[: trials.ndim])
        shape = tuple((n_data if trials.ndim else y_data).shape)
        observe(pm.Binomial, y_data, n=n_data.astype("int64"), p=_beta_prior(a, b), shape=shape)
    return model


def dirichlet_categorical(y: Values, *, alpha: Values = 1.0) -> pm.Model:
    """Build ``p ~ Dirichlet(alpha)``, ``y ~ Categorical(p)``.

    Parameters
    ----------
    y : array_like, shape (N,)
        Labels of any type, or a pandas Categorical. Missing entries are left out.
        ``y_data`` holds each value's position along the ``category`` dim.
    alpha : float, array_like of shape (K,), Series or dict
        Prior counts; uniform by default. Its labels set the categories, which may then include
        some that `y` lacks. An unlabelled vector makes numbers the codes 0 to K - 1.

    Returns
    -------
    pymc.Model
        Its posterior is ``Dirichlet(alpha + counts)``.
    """
    codes, categories = encode(y, alpha)
    with new_model(len(codes), category=categories) as model:
        y_data = y_container(codes)
        y_data.tag.of_labels = True  # so that a batch's `y` is read as this one was
        observe(pm.Categorical, y_data, p=_dirichlet_prior(alpha, categories))
    return format_1.remember(
        model, format_1.dirichlet_categorical, dirichlet_categorical, alpha=alpha
    )


def dirichlet_multinomial(y: Values, *, alpha: Values = 1.0) -> pm.Model:
    """Build ``p ~ Dirichlet(alpha)``, ``y ~ Multinomial(n, p)``, with ``n`` each row's total.

    Parameters
    ----------
    y : array_like, shape (K,) or (N, K)
        Counts per category. Wholly missing rows are left out; partly missing ones are an error.
    alpha : float, array_like of shape (K,), Series or dict
        Prior counts; uniform by default.

    Returns
    -------
    pymc.Model
        Its posterior is ``Dirichlet(alpha + y.sum(axis=0))``.
    """
    cells = as_floats("y", y)
    if cells.ndim == 1 and cells.size:
        y = pd.DataFrame([cells], columns=axis_labels(y, 0))
    table, categories = labelled_table(y, alpha=alpha)
    counts = require_counts("y", complete_rows(table, "their totals are unknown"))
    with new_model(len(counts), category=categories) as model:
        y_data = y_container(counts, "category")
        totals = y_data.astype("int64").sum(axis=-1)
        observe(pm.Multinomial, y_data, n=totals, p=_dirichlet_prior(alpha, categories))
    return model


def _beta_prior(a: float, b: float) -> TensorVariable:
    return pm.Beta("p", alpha=as_positive("a", a), beta=as_positive("b", b))


def _dirichlet_prior(alpha: Values, categories: pd.Index) -> TensorVariable:
    if len(categories) < 2:
        raise ValueError(
            f"`y` needs at least two categories, but has {list(categories)}: "
            "pass an `alpha` with one entry per category, as a dict to name them, or as a vector "
            "for the codes 0 to K - 1."
        )
    return dirichlet("p", alpha, categories, "category")
