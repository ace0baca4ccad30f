"""Times gpusvm beside its peers. See docs/benchmarks.md."""
