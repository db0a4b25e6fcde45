"""Choices among the elements of an array."""

from conjmc.results.decisions.difference import uplift
from conjmc.results.decisions.ranking import best

__all__ = ["best", "uplift"]
