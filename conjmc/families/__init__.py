"""Conjugate priors, their likelihoods, and the distributions that users get. Arrays only."""
