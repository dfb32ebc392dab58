"""`wl.optimize`: an existing model on warploom, in place."""
