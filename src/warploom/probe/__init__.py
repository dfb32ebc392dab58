"""Measures what is commonly claimed of Hopper, for `warploom probe`. Private. Importing the package needs no torch."""

# Each is a module in claims/, which defines PROBE.
NAMES = (
    *("barriers", "warp_sync", "launches", "graphs", "banks"),
    *("coherence", "wmma_tiles", "peak", "stages", "fusion"),
)
