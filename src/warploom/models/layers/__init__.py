"""Mixers and feed-forward blocks: each is a record of its weights, and binds them to operators."""
