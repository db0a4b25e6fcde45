"""Reads a component as a field of unknowns, a few hyperparameters, and terms row by row."""
