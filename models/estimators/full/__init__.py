"""The model with a full noise covariance in each view, on standardised columns.

``x ~ N(mu, inv(precision_x))`` and ``y ~ N(intercept + x @ w, inv(precision_y))``, under Wishart
priors and a ridge prior on ``w``. With ``w`` of rank K, this is the factor model that has K shared
components and any noise within a view (Bach and Jordan, 2005), in parameters that are identified.
"""
