"""The log likelihood of a factor model's table, and its derivatives. Arrays only."""
