"""Exact posteriors for the conjugate structure in ordinary PyMC models."""

import logging

from conjmc import models
from conjmc.api import explain, log_evidence, posterior, sample
from conjmc.checks import validate
from conjmc.errors import NotConjugateError
from conjmc.results.posterior import Posterior

__all__ = [
    "NotConjugateError",
    "Posterior",
    "explain",
    "log_evidence",
    "models",
    "posterior",
    "sample",
    "validate",
]

# Like PyMC, speak up unless the program has set up logging itself.
if not logging.root.handlers:
    logging.getLogger(__name__).setLevel(logging.INFO)
    logging.getLogger(__name__).addHandler(logging.StreamHandler())
