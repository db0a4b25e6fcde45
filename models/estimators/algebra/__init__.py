"""What draws of a Gaussian latent model imply. Arrays only."""
