"""Mixtures and latent classes: hidden labels, each of which picks a component for some rows."""
