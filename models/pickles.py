"""Opens the pickles of an earlier conjmc, which name other modules and hold other state."""

import importlib
import sys
from collections.abc import Mapping
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

# The earlier modules that pickles name, and where each name is now. What an estimator no longer
# keeps is read into a namespace, and dropped.
_MOVED: dict[str, Mapping[str, str | None]] = {
    "basis": {"NumPyBasis": "conjmc.models.builders.basis"},
    "blocks": {"Structure": "conjmc.models.builders.blocks"},
    "categorical_estimator": {"CategoricalPCA": "conjmc.models"},
    "conditioning": {"Columns": None},
    "estimators": dict.fromkeys(["CCA", "PLS", "PPCA", "SupervisedPCA"], "conjmc.models"),
    "levels": {"Column": "conjmc.models.inputs.levels"},
    "marginal": dict.fromkeys(["_draw", "_log_density"], "conjmc.models.builders.marginal"),
    "softmax_scores": {"Parameters": None},
    "trace": {"Stacking": "conjmc.models.estimators.stacking"},
}


def find(module: str, name: str) -> Any:
    """Return what an earlier module had under a name. Nothing is imported until then."""
    if name not in _MOVED[module]:
        raise AttributeError(f"module 'conjmc.models.{module}' has no attribute {name!r}")
    home = _MOVED[module][name]
    return getattr(importlib.import_module(home), name) if home else SimpleNamespace


def register_earlier_modules() -> None:
    """Let pickle find those that are gone: it imports their parent, then looks in `sys.modules`."""
    for leaf in _MOVED.keys() - {"estimators"}:
        module = sys.modules[f"conjmc.models.{leaf}"] = ModuleType(f"conjmc.models.{leaf}")
        vars(module)["__getattr__"] = partial(find, leaf)


def upgrade(estimator: Any) -> None:
    """Derive what predictions need, if a Gaussian estimator was stored with only its draws.

    The draws keep their alignment, and `CCA` its directions, so that the scores stay the same.
    """
    state = vars(estimator)
    if state.pop("_kept", None) and "loadings_" in state:
        directions = [rows for rows in state.pop("_directions", ()) if rows is not None]
        state |= {"noise_": estimator.noise, "_full": None}
        estimator._take(found := estimator._factor_components())
        estimator._summarise(found.columns, directions)
