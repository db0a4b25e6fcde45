"""How an expression depends on the variables that are integrated out. Arrays only."""
