"""Decides what is integrated out, does it, and checks the result against PyMC."""
