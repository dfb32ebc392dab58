"""`wl.route`, `wl.grouped_linear` and `wl.moe`."""
