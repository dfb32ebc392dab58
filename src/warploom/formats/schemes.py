"""What `quantize=` takes, and what it does to each layer of a model. The commands' help reads it, without torch."""

SCHEMES = ["w8a16", "w8a8", "fp8", "w4a16", "mxfp4"]


def layer_scheme(scheme: str, *, head: bool, experts: bool) -> str | None:
    """None leaves the layer in 16 bits. Four bits would cost the LM head too much accuracy."""
    if scheme == "mxfp4":
        return scheme if experts else None
    return "w8a16" if head and scheme == "w4a16" else scheme
