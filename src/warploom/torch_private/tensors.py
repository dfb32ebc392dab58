"""A tensor's version counter, its base, and who shares its storage."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, is_fake

_C: Any = torch._C  # whose stubs lack these functions

version: Callable[[Tensor], int] = attrgetter("_version")  # counts the writes that autograd sees
any_requires_grad: Callable[..., bool] = _C._any_requires_grad  # of its arguments, which may be anything
without_subclass_overrides = _C.DisableTorchFunctionSubclass  # a context in which no __torch_function__ is called


def base(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def shares_storage(a: Tensor, b: Tensor) -> bool:
    """Also for fake tensors, which have no addresses to compare."""
    return _C._has_storage(a) and _C._is_alias_of(a, b)


def has_static_address(tensor: Any) -> bool:
    return hasattr(tensor, "_dynamo_static_input_type")


def mark_static_address(tensor: Tensor) -> None:
    """Or Inductor's CUDA graphs would copy it at every replay. torch._dynamo's function would import Dynamo."""
    vars(tensor).setdefault("_dynamo_static_input_type", "unguarded")
