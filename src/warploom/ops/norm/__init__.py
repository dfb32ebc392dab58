"""`wl.Norm`: checks, reference, plan and dispatch."""
