"""Gaussian linear models with large crossed factors, which are drawn in turn."""
