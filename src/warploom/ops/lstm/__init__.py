"""`wl.LSTM`: one product for a layer's inputs, and then its recurrence."""
