"""Making tensor subclasses that answer to __torch_dispatch__, and looking inside them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

Function = TypeVar("Function", bound=Callable[..., Any])
make_wrapper: Any = Tensor._make_wrapper_subclass  # (cls, shape, ...): with a shape and dtype, and no memory
make_alias: Any = Tensor._make_subclass  # (cls, tensor): over that tensor's memory
no_torch_function: Any = torch._C._disabled_torch_function_impl


def never_compiled(function: Function) -> Function:
    """Dynamo compiles what an eager frame of a compiled model calls, and a subclass's hooks then recurse for ever.

    Unlike torch.compiler.disable, this imports no Dynamo and adds nothing to a call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def forbid_data_access(wrapper: Tensor, message: str) -> None:
    """PyTorch would hand out a wrapper's null pointer, even to its own kernels after `plain.data = wrapper`."""
    if hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):  # which only CUDA builds have
        torch._C._set_storage_data_ptr_access_error_msg(wrapper.untyped_storage()._cdata, message)


def inner_tensors(tensor: Any) -> list[Tensor]:
    """Those that hold a wrapper's values. Any other tensor holds its own."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


class PlainAsParameter:
    """nn.Parameter(tensor) keeps a subclass and sets this flag on it. This makes it a plain parameter over `dense`."""

    def _become_parameter(self: Any, _: bool) -> None:
        torch.utils.swap_tensors(self, torch.nn.Parameter(self.dense, self.requires_grad))

    _is_param = property(lambda _: False, _become_parameter)
