"""Arrays, dense and sparse linear algebra, and threads."""
