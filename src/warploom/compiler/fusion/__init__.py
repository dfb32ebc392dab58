"""The graph rewrites behind the torch.compile backend. Private."""
