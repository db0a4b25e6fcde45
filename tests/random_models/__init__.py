"""Random PyMC models, an oracle that shares no code with conjmc, and their comparison."""
