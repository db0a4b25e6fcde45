"""Integrates the conjugate variables out of a model, and checks the result against PyMC."""
