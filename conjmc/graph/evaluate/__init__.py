"""Runs PyTensor graphs in NumPy, with nothing compiled."""
