"""The GEMM's policies. Each C++ one has a header of its name, and the Python ones tell the planner about them."""
