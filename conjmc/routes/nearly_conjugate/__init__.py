"""Regressions and hierarchies with a link: the nearest Gaussian model, corrected exactly."""
