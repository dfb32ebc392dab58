"""Every private name of PyTorch's that warploom uses, and every patch of PyTorch: one module for each subsystem.

A new release can break only this package. What a warm call needs is bound here and not wrapped, so it costs no more.
"""
