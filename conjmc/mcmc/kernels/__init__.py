"""Markov kernels that know no model."""
