"""Measurement and reports, for the commands. Private. Importing the package itself needs no torch."""

import contextlib
import sys
from collections.abc import Iterator

# The module in suites/ that defines each, under its name in capitals. They are named, so that --help needs no torch.
SUITES = {
    **dict.fromkeys(("gemm", "gemm_decode", "host"), "gemm"),
    **dict.fromkeys(("fused", "norm"), "fused"),
    **dict.fromkeys(("w4a16", "w4a16_many", "mxfp4", "w8a16", "w8a16_many", "w8a8", "fp8"), "weights"),
    **dict.fromkeys(("two_four", "block_sparse"), "weights"),
    **dict.fromkeys(("prefill", "paged_decode", "paged_skew", "latent_decode"), "attention"),
    **{name: name for name in ("moe", "conv", "sparse_conv3d", "lstm")},
}


class Refusal(Exception):
    """A request that cannot be met, with a one-line reason that is fit to show to the user."""


def progress(message: str) -> None:
    with contextlib.suppress(OSError):  # a full or closed log must not cost the work
        print(message, file=sys.stderr, flush=True)


def one_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:  # without Python's "[Errno 2]"
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


@contextlib.contextmanager
def refusing(*kinds: type[Exception], prefix: str = "") -> Iterator[None]:
    """Errors of these kinds are the request's fault in this block or function, so they become a Refusal."""
    try:
        yield
    except kinds as error:
        raise Refusal(prefix + one_line(error)) from error
