"""The GEMM that linear layers, experts and convolutions share: one kernel, composed from policies. Private."""
