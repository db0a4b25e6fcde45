"""Reads ArviZ's `data.index_origin`. To import ArviZ takes longer than to solve a small model."""

import functools
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType

_SETTINGS = "arviz_base.rcparams"


def index_origin() -> int:
    """The first label of an axis that has no coords."""
    # An import, unlike `sys.modules`, waits for another thread that is still loading it.
    settings = import_module(_SETTINGS) if _SETTINGS in sys.modules else _settings_alone()
    return int(settings.rcParams["data.index_origin"])


@functools.cache
def _settings_alone() -> ModuleType:
    """ArviZ's module of settings, which reads any `arvizrc`, without the package around it."""
    package = find_spec("arviz_base")
    spec = package and PathFinder.find_spec(_SETTINGS, package.submodule_search_locations)
    if spec is None or spec.loader is None:  # it is not in a folder, as in a frozen program
        return import_module(_SETTINGS)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module
