"""Finds the labels, and writes the density of the rows under each value of their label."""
