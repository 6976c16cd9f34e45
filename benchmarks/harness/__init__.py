"""What the benchmarks share. `workloads` and `timing` need only NumPy, so that every peer can import them."""
