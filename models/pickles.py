"""Opens the pickles of an earlier conjmc, which name other modules and hold other state."""

import importlib
import sys
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

# The earlier modules that pickles name, and where each name is now. What an estimator no longer
# keeps is read into a namespace, and dropped.
_MOVED: dict[str, Mapping[str, str | None]] = {
    "basis": {"NumPyBasis": "conjmc.models.builders.basis"},
    "blocks": {"Structure": "conjmc.models.builders.blocks"},
    "categorical_estimator": {"CategoricalPCA": "conjmc.models"},
    "conditioning": {"Columns": None},
    "levels": {"Column": "conjmc.models.inputs.levels"},
    "marginal": dict.fromkeys(["_draw", "_log_density"], "conjmc.models.builders.marginal"),
    "softmax_scores": {"Parameters": None},
    "trace": {"Stacking": "conjmc.models.estimators.stacking"},
}


class _EarlierModule(ModuleType):
    """An earlier module, which imports nothing until a pickle asks it for a name."""

    def __getattr__(self, name: str) -> Any:
        moved = _MOVED[self.__name__.rpartition(".")[2]]
        if name not in moved:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        home = moved[name]
        return getattr(importlib.import_module(home), name) if home else SimpleNamespace


def register_earlier_modules() -> None:
    """Let pickle find them: it imports their parent first, and then looks in `sys.modules`."""
    for name in (f"conjmc.models.{leaf}" for leaf in _MOVED):
        sys.modules[name] = _EarlierModule(name)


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
