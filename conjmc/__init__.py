"""Exact posteriors for the conjugate structure in ordinary PyMC models."""

import importlib
import logging
from types import ModuleType

from conjmc.api import explain, log_evidence, posterior, sample
from conjmc.checks import ValidationReport, validate
from conjmc.errors import NotConjugateError
from conjmc.results.posterior import Posterior

__all__ = [
    "NotConjugateError",
    "Posterior",
    "ValidationReport",
    "explain",
    "log_evidence",
    "posterior",
    "sample",
    "validate",
]

# Like PyMC, speak up unless the program has set up logging itself.
if not logging.root.handlers:
    logging.getLogger(__name__).setLevel(logging.INFO)
    logging.getLogger(__name__).addHandler(logging.StreamHandler())


def __getattr__(name: str) -> ModuleType:
    if name == "models":  # it builds on this module, so is loaded on first use
        return importlib.import_module("conjmc.models")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
