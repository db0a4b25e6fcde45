"""scikit-learn estimators for the latent models."""

from conjmc.models import pickles


def __getattr__(name: str) -> object:
    return pickles.find("estimators", name)
