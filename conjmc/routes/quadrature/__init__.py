"""Numerical integration over a few unknowns, with the rest integrated out."""
