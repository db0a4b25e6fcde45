"""Closed forms, for all the components that are wholly conjugate."""
