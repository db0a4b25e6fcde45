"""A posterior, written as the variables of another PyMC model."""

from conjmc.results.as_prior.variables import create

__all__ = ["create"]
