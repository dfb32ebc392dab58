"""`wl.linear`."""
