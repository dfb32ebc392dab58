"""Measurement and reports, for the commands. Private. Importing the package itself needs no torch."""

import contextlib
import pkgutil
import sys

# Listed without being imported, so that --help needs no torch.
SUITES = tuple(module.name for module in pkgutil.iter_modules([f"{__path__[0]}/suites"]))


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
