"""`wl.linear`: checks, reference, plan and dispatch."""
