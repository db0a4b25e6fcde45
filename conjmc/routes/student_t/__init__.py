"""Gibbs sampling for hierarchies with Student-t noise, as a scale mixture of normals."""
