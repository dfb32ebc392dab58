"""The model checker. `machine` holds the rules, `proof` covers all interleavings at once, `search` one by one."""
