"""Conjugate priors and the likelihoods that update them. Arrays in, arrays out."""
