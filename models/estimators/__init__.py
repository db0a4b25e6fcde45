"""scikit-learn estimators for the latent models."""
