"""What all samplers share: the chain driver, kernels, the search for modes, diagnostics."""
