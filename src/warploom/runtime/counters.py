"""What the library has done in this process: `wl.stats`, and the rule for fallbacks."""

import sys
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

from warploom.runtime.settings import settings


class FallbackWarning(UserWarning):
    """An operator ran its PyTorch reference on a GPU."""


class FallbackError(RuntimeError):
    """An operator would have run its PyTorch reference on a GPU, and WARPLOOM_STRICT forbids that."""


@dataclass(frozen=True)
class Stats:
    launches: int
    compiles: int
    fallbacks: int
    collectives: int = 0


counters = SimpleNamespace(launches=0, compiles=0, fallbacks=0, collectives=0)
_warned: set[str] = set()


def stats() -> Stats:
    """Kernel launches, NVRTC compiles, GPU fallbacks and collectives run on kernels. Graph replays add nothing."""
    return Stats(**vars(counters))


def fall_back(operator: str, reason: str) -> None:
    message = f"warploom's {operator} has no kernel for this call: {reason}"
    if settings.strict:
        raise FallbackError(f"{message} (WARPLOOM_STRICT is set)")
    counters.fallbacks += 1
    if message not in _warned:
        _warned.add(message)
        warn_caller(f"{message}; running the PyTorch reference", FallbackWarning)


def warn_caller(message: str, category: type[Warning]) -> None:
    """From the nearest line that is not the library's."""
    depth, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("warploom."):
        depth, frame = depth + 1, frame.f_back
    warnings.warn(message, category, stacklevel=depth)
