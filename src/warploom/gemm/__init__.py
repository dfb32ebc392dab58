"""The matrix-product kernels that every linear operator shares. Private."""
