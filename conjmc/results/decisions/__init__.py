"""Choices among the elements of an array."""
