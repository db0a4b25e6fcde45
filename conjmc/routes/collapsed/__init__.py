"""MCMC on the unknowns that are not conjugate, with the rest integrated out."""
