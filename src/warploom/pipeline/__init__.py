"""Barrier pipelines that are derived from a declaration and checked without a GPU, and kernels written against them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from warploom.pipeline.api import Pipeline, Plan
from warploom.pipeline.checker.decide import Verdict, check
from warploom.pipeline.declare import Buffer, Peers, Role, Steps, Tiles
from warploom.pipeline.protocol import Protocol

if TYPE_CHECKING:
    from warploom.pipeline.kernel import Kernel, TensorMap
    from warploom.pipeline.watch import StuckError, debug, trace

__all__ = ["Buffer", "Peers", "Pipeline", "Plan", "Protocol", "Role", "Steps", "Tiles", "Verdict", "check"]

# These need torch, which declaring and checking do not.
__all__ += ["Kernel", "StuckError", "TensorMap", "debug", "trace"]
_HOMES = {"Kernel": "kernel", "TensorMap": "kernel", "StuckError": "watch", "debug": "watch", "trace": "watch"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'warploom.pipeline' has no attribute {name!r}")
    return getattr(import_module(f"warploom.pipeline.{_HOMES[name]}"), name)
