"""`wl.LSTM`: one GEMM for a layer's inputs, and then its recurrence."""
