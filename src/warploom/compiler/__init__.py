"""The `torch.compile` backend: passes that rewrite PyTorch's operators into warploom's."""
