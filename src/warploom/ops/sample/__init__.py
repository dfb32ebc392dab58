"""Choosing each row's next token from its logits, and its logprobs, for the engine."""
