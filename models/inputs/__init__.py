"""Turns the users' data into checked arrays, for builders and estimators alike."""
