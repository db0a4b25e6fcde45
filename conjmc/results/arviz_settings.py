"""ArviZ's settings, read without importing ArviZ, which takes longer than solving a small model."""

import functools
import importlib.machinery
import importlib.util
import sys
from typing import Any

_MODULE = "arviz_base.rcparams"


def setting(key: str) -> Any:
    """An entry of `az.rcParams`."""
    loaded = getattr(sys.modules.get(_MODULE), "rcParams", None)
    return (_at_import() if loaded is None else loaded)[key]


@functools.cache
def _at_import() -> Any:
    """The defaults and the user's `arvizrc`, from a private copy of the module that reads them."""
    package = importlib.util.find_spec("arviz_base")
    folders = package.submodule_search_locations if package else None
    spec = importlib.machinery.PathFinder.find_spec(_MODULE, folders) if folders else None
    if spec is None or spec.loader is None:  # as in a frozen program
        return importlib.import_module(_MODULE).rcParams
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.rcParams
