"""PyMC."""
