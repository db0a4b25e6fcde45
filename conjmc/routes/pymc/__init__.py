"""`pm.sample`, for what no other route takes."""
