"""Reads a PyMC model's variables, and proves the forms of their parameters."""
