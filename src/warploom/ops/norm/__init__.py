"""`wl.Norm`."""
