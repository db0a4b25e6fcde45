"""The one way in for data: builders, estimators, `update` and `predictive` all read it here."""
