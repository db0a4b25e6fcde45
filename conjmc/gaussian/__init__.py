"""Jointly Gaussian variables, solved as one block that keeps its sparsity. Arrays only."""
