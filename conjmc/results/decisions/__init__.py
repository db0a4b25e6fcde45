"""Choices among the elements of a vector."""

from conjmc.results.decisions.difference import uplift
from conjmc.results.decisions.ranking import best

__all__ = ["best", "uplift"]
