"""Compiling, caching and launching kernels. Private."""
