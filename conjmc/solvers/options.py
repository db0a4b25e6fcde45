"""Sorts the keywords of `pm.sample` by what can honour them."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import pymc as pm
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.hmc.base_hmc import BaseHMC

# These ask for something that only a run of `pm.sample` has, unless left at these values.
_ONLY_PYMC = {
    "step": None,
    "trace": None,
    "callback": None,
    "return_inferencedata": True,
    "discard_tuned_samples": True,
}
_RESULT_OPTIONS = ("log_likelihood", "coords", "dims")


@functools.cache
def _keywords() -> frozenset[str]:
    """`pm.sample` hands the keywords that it does not name to its step methods."""
    named = (
        inspect.signature(x).parameters for x in (pm.sample, pm.NUTS.__init__, BaseHMC.__init__)
    )
    steps = (step.name for step in STEP_METHODS)
    return frozenset(steps).union(*named) - {"self", "vars", "kwargs", "pytensor_kwargs"}


def needing_pymc(options: Mapping[str, Any]) -> list[str]:
    """The options that select the `mcmc` route. An unknown one is an error."""
    if unknown := sorted(set(options) - _keywords()):
        raise TypeError(f"sample() got an unexpected keyword argument {unknown[0]!r}")
    needing = [key for key, value in _ONLY_PYMC.items() if options.get(key, value) is not value]
    result = options.get("idata_kwargs") or {}
    if any(value for key, value in result.items() if key not in _RESULT_OPTIONS):
        needing.append("idata_kwargs")
    return needing
