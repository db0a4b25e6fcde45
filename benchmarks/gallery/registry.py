"""Finds and builds the models. A module is imported only when it is needed, and so is Bambi."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm

# It adds variables to the model in context, or returns a Bambi model.
type Writer = Callable[[np.random.Generator], Any]


def writers() -> dict[str, Writer]:
    names = ("pymc_examples", "bambi_examples", "textbooks")
    return {
        name: function
        for module in (importlib.import_module(f"{__package__}.{x}") for x in names)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__module__ == module.__name__ and not name.startswith("_")
    }


def build(write: Writer) -> tuple[pm.Model, list[str] | None]:
    """The model, and its `var_names`."""
    with pm.Model() as model:
        formula = write(np.random.default_rng(0))
    if formula is None:
        return model, None
    formula.build()
    model = formula.backend.model
    return model, [x.name for x in model.free_RVs]  # Bambi's `fit` stores no row's mean
