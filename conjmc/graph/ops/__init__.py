"""Distributions that conjmc defines or wraps for its own use."""
