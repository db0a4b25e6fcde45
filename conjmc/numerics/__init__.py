"""Arrays, dense and sparse linear algebra, connected components, threads and the collector."""
