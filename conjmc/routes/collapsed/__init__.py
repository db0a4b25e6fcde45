"""Collapsed."""
