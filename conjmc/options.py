"""Checks the keywords of `pm.sample`, and sorts them by what can honour them."""

import contextlib
import functools
import importlib.util
import inspect
import multiprocessing
import numbers
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
from pymc.progress_bar import ProgressBarOptions
from pymc.pytensorf import resolve_backend_compile_kwargs
from pymc.sampling.mcmc import sample
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.hmc.base_hmc import BaseHMC
from pymc.util import get_random_generator
from pytensor.compile.mode import get_mode

from conjmc.errors import quoted
from conjmc.graph.compat import nutpie_settings

# These ask for something that only a run of `pm.sample` has, unless left at these values.
_ONLY_PYMC = {
    "step": None,
    "trace": None,
    "callback": None,
    "return_inferencedata": True,
    "discard_tuned_samples": True,
}
_RESULT_OPTIONS = ("log_likelihood", "log_prior", "include_transformed", "coords", "dims")
_DICTS = {"idata_kwargs", "nuts", "nuts_sampler_kwargs", "compile_kwargs"}
_COUNTS = ("cores", "blas_cores", "max_treedepth")
_COMPILING = ("backend", "compile_kwargs")
_CHOICES = {
    "nuts_sampler": ("pymc", "nutpie", "numpyro", "blackjax"),
    "init": (
        *("auto", "adapt_diag", "jitter+adapt_diag", "jitter+adapt_diag_grad", "advi+adapt_diag"),
        *("advi", "advi_map", "map", "jitter+map", "adapt_full", "jitter+adapt_full"),
    ),
    "progressbar": typing.get_args(ProgressBarOptions),
    "mp_ctx": tuple(multiprocessing.get_all_start_methods()),
}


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


def check_settings(options: Mapping[str, Any]) -> None:
    """Reject what `pm.sample` would, though it may not run."""
    given = {key: value for key, value in options.items() if value is not None}
    for key in given.keys() & _DICTS:
        if not isinstance(given[key], Mapping):
            raise TypeError(f"`{key}` must be a dict, not {given[key]!r}")
    for key, choices in _CHOICES.items():
        value = given.get(key)
        if key in ("progressbar", "mp_ctx") and not isinstance(value, str):
            continue
        if value is not None and (str(value).lower() if key == "init" else value) not in choices:
            raise ValueError(f"`{key}` must be one of {', '.join(choices)}, not {value!r}")
    if key := next((key for key in _COMPILING if key in given), ""):
        try:
            compiling = resolve_backend_compile_kwargs(*map(given.get, _COMPILING))
            if "mode" in compiling:
                get_mode(compiling["mode"])
        except Exception as error:  # PyTensor raises no narrower one
            raise ValueError(f"`{key}` cannot be {given[key]!r}: {error}") from None
    check_counts(0, **{key: given[key] for key in given.keys() & {"jitter_max_retries"}})
    known = inspect.signature(pm.to_inference_data).parameters
    if unknown := given.get("idata_kwargs", {}).keys() - known.keys():
        raise ValueError(f"`idata_kwargs` has {quoted(unknown)}, which PyMC does not take")
    nuts = {**given.get("nuts_sampler_kwargs", {}), **given.get("nuts", {})}
    for key in nuts.keys() - _keywords():
        if not _is_external(given.get("nuts_sampler"), key, nuts[key]):
            raise ValueError(f"`nuts` has `{key}`, which the sampler does not take")
    for settings in (given, nuts):
        counts = {key: settings[key] for key in _COUNTS if settings.get(key) is not None}
        if counts.get("blas_cores") == "auto":
            del counts["blas_cores"]
        check_counts(1, **counts)
        rate = settings.get("target_accept")
        if rate is not None and not (isinstance(rate, numbers.Real) and 0 < float(rate) <= 1):
            raise ValueError(f"`target_accept` must be above 0 and at most 1, not {rate!r}")


def _is_external(sampler: str | None, key: str, value: Any) -> bool:
    """Whether a sampler other than PyMC's own may take the setting. Those in JAX are not asked."""
    if sampler not in (None, "nutpie") or not importlib.util.find_spec("nutpie"):
        return sampler not in (None, "pymc")
    import nutpie

    if key in {"gradient_backend", *inspect.signature(nutpie.sample).parameters}:
        return True
    kinds = nutpie_settings()
    for kind in (kinds.Diag, kinds.LowRank, kinds.Flow):
        with contextlib.suppress(AttributeError, ValueError):
            kind(0).update({key: value})
            return True
    return False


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
