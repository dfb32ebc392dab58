"""The model checker. `proof` covers all interleavings at once, and `machine` runs them one by one."""
