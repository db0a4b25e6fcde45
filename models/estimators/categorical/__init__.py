"""Categorical PCA as an estimator."""
