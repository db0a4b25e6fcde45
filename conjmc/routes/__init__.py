"""The ways to solve a component of a model."""
