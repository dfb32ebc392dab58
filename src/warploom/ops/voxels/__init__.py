"""`wl.voxel_map` and `wl.sparse_conv3d`."""
