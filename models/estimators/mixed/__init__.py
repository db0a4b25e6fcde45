"""PCA of a mixed table, and of a categorical one, as estimators."""
