"""A model's densities, draws and unconstrained coordinates."""
