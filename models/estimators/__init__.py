"""scikit-learn estimators for the latent models."""

import importlib


def __getattr__(name: str) -> object:
    if name in ("CCA", "PLS", "PPCA", "SupervisedPCA"):  # earlier pickles look for them here
        return getattr(importlib.import_module("conjmc.models"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
