"""`wl.voxel_map` and `wl.sparse_conv3d`: checks, references, the hash table's kernels and dispatch."""
