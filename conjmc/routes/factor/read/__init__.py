"""Recognises a latent Gaussian model in the graph."""
