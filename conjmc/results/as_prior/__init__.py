"""A posterior, written as the variables of another PyMC model."""
