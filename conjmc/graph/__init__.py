"""Reads, rewrites and runs a model's PyTensor graph."""
