"""Choosing each row's next token from its logits, for the engine."""
