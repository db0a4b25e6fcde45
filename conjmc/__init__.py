"""Exact posteriors for the conjugate structure in ordinary PyMC models."""

import importlib
import logging
from types import ModuleType
from typing import TYPE_CHECKING, Any

from conjmc.numerics.collector import collector_paused

with collector_paused():
    from conjmc.api import sample
    from conjmc.errors import NotConjugateError
    from conjmc.patching import patched
    from conjmc.workflow.log_density import compute_log_likelihood, compute_log_prior
    from conjmc.workflow.predictive import sample_posterior_predictive, sample_prior_predictive

if TYPE_CHECKING:
    from conjmc.checks import CalibrationReport, ValidationReport, calibrate, validate
    from conjmc.comparison import compare
    from conjmc.queries import explain, load, log_evidence, posterior
    from conjmc.relabelling import relabel
    from conjmc.results.posterior import Posterior, merge

__all__ = [
    "CalibrationReport",
    "NotConjugateError",
    "Posterior",
    "ValidationReport",
    "calibrate",
    "compare",
    "compute_log_likelihood",
    "compute_log_prior",
    "explain",
    "load",
    "log_evidence",
    "merge",
    "patched",
    "posterior",
    "relabel",
    "sample",
    "sample_posterior_predictive",
    "sample_prior_predictive",
    "validate",
]

# What stands in for nothing of PyMC's is loaded on first use, from these modules.
_DEFERRED = {
    "checks": ("CalibrationReport", "ValidationReport", "calibrate", "validate"),
    "comparison": ("compare",),
    "queries": ("explain", "load", "log_evidence", "posterior"),
    "relabelling": ("relabel",),
    "results.posterior": ("Posterior", "merge"),
}

# Like PyMC, speak up unless the program has set up logging itself.
if not logging.root.handlers:
    logging.getLogger(__name__).setLevel(logging.INFO)
    logging.getLogger(__name__).addHandler(logging.StreamHandler())


def __getattr__(name: str) -> Any:
    if name in ("checks", "models", "plots"):
        return _imported(name)
    for module, names in _DEFERRED.items():
        if name in names:
            return globals().setdefault(name, getattr(_imported(module), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


@collector_paused()
def _imported(module: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{module}")
