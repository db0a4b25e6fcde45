"""Chooses the numbers of components and the kind of noise."""
