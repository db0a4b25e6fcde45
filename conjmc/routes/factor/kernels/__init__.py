"""Latent Gaussian models: a table that is scores times loadings, plus noise. Arrays only."""
