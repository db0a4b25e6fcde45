"""Exact posteriors for the conjugate structure in ordinary PyMC models."""

import importlib
import logging
from types import ModuleType

from conjmc.numerics.collector import collector_paused

with collector_paused():
    from conjmc.api import explain, load, log_evidence, posterior, sample
    from conjmc.checks import CalibrationReport, ValidationReport, calibrate, validate
    from conjmc.comparison import compare
    from conjmc.errors import NotConjugateError
    from conjmc.patching import patched
    from conjmc.relabelling import relabel
    from conjmc.results.posterior import Posterior, merge
    from conjmc.workflow.log_density import compute_log_likelihood, compute_log_prior
    from conjmc.workflow.predictive import sample_posterior_predictive, sample_prior_predictive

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

# Like PyMC, speak up unless the program has set up logging itself.
if not logging.root.handlers:
    logging.getLogger(__name__).setLevel(logging.INFO)
    logging.getLogger(__name__).addHandler(logging.StreamHandler())


def __getattr__(name: str) -> ModuleType:
    if name in ("models", "plots"):  # they build on this module, so are loaded on first use
        return importlib.import_module(f"conjmc.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
