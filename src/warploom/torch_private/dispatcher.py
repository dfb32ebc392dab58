"""Operators' schemas, and the dispatch modes that see each call of one."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes as without_modes


def aten_name(target: Any) -> str | None:
    """The name of an ATen operator, without its overload."""
    return target._opname if isinstance(target, OpOverload) and target.namespace == "aten" else None


def parameters(operator: OpOverload) -> list[torch.Argument]:
    return operator._schema.arguments


def written_parameters(operator: OpOverload) -> list[str]:
    return [each.name for each in parameters(operator) if each.alias_info and each.alias_info.is_write]


def by_name(operator: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments, under their parameters' names."""
    return dict(zip((each.name for each in parameters(operator)), args, strict=False)) | dict(kwargs)


def set_direct_call(operator: OpOverload, run: Callable[..., Any]) -> None:
    """What the operator computes, for callers that need no dispatcher, such as Inductor's generated code."""
    vars(operator)["_direct"] = run


def direct_call(operator: Any) -> Callable[..., Any] | None:
    return getattr(operator, "_direct", None)


def announce_to_inductor(name: str) -> None:
    """torch 2.11's prints all that leads to an unknown operator, in time exponential in the depth. Imports nothing."""
    if lowering := sys.modules.get("torch._inductor.lowering"):
        lowering.FALLBACK_ALLOW_LIST.add(name)
