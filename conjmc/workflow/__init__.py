"""What comes before and after a fit: predictive draws and log densities, with nothing compiled."""
