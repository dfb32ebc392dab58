"""`wl.graphed`: a function replayed from a bounded set of CUDA graphs."""
