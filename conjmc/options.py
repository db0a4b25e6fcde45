"""Checks the keywords of `pm.sample`, and sorts them by what can honour them."""

import functools
import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
from pymc.sampling.mcmc import sample
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.hmc.base_hmc import BaseHMC
from pymc.util import get_random_generator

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
    named = (inspect.signature(x).parameters for x in (sample, pm.NUTS.__init__, BaseHMC.__init__))
    steps = (step.name for step in STEP_METHODS)
    return frozenset(steps).union(*named) - {"self", "vars", "kwargs", "pytensor_kwargs"}


def needing_pymc(options: Mapping[str, Any]) -> list[str]:
    """The options that select the `mcmc` route. An unknown one is an error."""
    if unknown := sorted(set(options) - _keywords()):
        raise TypeError(f"sample() got an unexpected keyword argument {unknown[0]!r}")
    needing = [key for key, value in _ONLY_PYMC.items() if options.get(key, value) is not value]
    result = options.get("idata_kwargs") or {}
    if not isinstance(result, Mapping):
        raise TypeError(f"`idata_kwargs` must be a dict, not {result!r}")
    if any(value for key, value in result.items() if key not in _RESULT_OPTIONS):
        needing.append("idata_kwargs")
    return needing


def check_counts(least: int, **counts: Any) -> None:
    for option, value in counts.items():
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
            hint = ". Pass a model as `model=`" if isinstance(value, pm.Model) else ""
            shown = "a model" if hint else repr(value)
            raise ValueError(
                f"`{option}` must be an integer of at least {least}, not {shown}{hint}"
            )


def check_target_accept(options: Mapping[str, Any]) -> None:
    for settings in (options, options.get("nuts") or {}):
        rate = settings.get("target_accept")
        if rate is not None and not (isinstance(rate, numbers.Real) and 0 < float(rate) <= 1):
            raise ValueError(f"`target_accept` must be above 0 and at most 1, not {rate!r}")


def generator(random_seed: Any) -> np.random.Generator:
    """As in `pm.sample`, a Generator that is passed in is copied, and so not advanced."""
    try:
        rng: np.random.Generator = get_random_generator(random_seed)
    except (TypeError, ValueError) as error:
        raise type(error)(
            "`random_seed` must be None, a non-negative integer, a sequence of those or a "
            f"numpy.random.Generator, not {random_seed!r}"
        ) from error
    return rng
