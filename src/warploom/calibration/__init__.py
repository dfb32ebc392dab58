"""`wl.calibrate`: a snapshot of a network with 8-bit convolutions."""
