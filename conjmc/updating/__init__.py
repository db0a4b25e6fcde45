"""Reduces batches of data to statistics that can be added, discounted and stored."""
