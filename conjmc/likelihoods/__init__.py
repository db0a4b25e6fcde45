"""Log densities and their derivatives in a linear predictor. Arrays only."""
