"""Operators' schemas, dispatch modes, and the transforms that act on a call before any kernel does."""

from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_modes

__all__ = ["HigherOrderOperator", "OpOverload", "TorchDispatchMode", "enable_python_dispatcher", "without_modes"]


def parameters(operator: OpOverload) -> list[torch.Argument]:
    return operator._schema.arguments


def by_name(operator: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments, under their parameters' names."""
    return dict(zip((each.name for each in parameters(operator)), args, strict=False)) | dict(kwargs)
