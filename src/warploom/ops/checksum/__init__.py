"""A checksum of every byte of some tensors, for the engine."""
