"""Gibbs sampling for factor models, of normal or categorical data."""
