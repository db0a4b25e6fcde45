"""conjmc's benchmarks. docs/benchmarks.md has the method and the figures."""
