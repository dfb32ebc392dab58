"""Attention over dense tensors and paged caches, and what goes with it: RoPE and the cache append."""
