"""Follows the rows and dims of the data through a graph."""
