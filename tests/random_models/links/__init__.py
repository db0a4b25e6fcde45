"""Regressions and hierarchies with a link, and small curves, with an oracle of their own."""
