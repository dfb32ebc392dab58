"""`wl.graphed`: a function replayed from a bounded set of CUDA graphs."""

from warploom.cudagraphs.api import graphed

__all__ = ["graphed"]
