"""Making tensor subclasses that answer to __torch_dispatch__, and looking inside them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

Function = TypeVar("Function", bound=Callable[..., Any])
make_alias: Any = Tensor._make_subclass  # (cls, tensor): over that tensor's memory
no_torch_function: Any = torch._C._disabled_torch_function_impl

# `plain.data = wrapper` would take the wrapper's null pointer, and crash later. It first asks this operator, which only
# a dispatch key above autograd's can answer. So our wrappers carry a key that nothing else uses, and it says no.
_KEY = "TESTING_ONLY_GenericWrapper"
_keys, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_keys.fallback(torch.library.fallthrough_kernel, _KEY)
_aten.impl("_has_compatible_shallow_copy_type", lambda *_: False, _KEY)
# (cls, shape, ...): with a shape and dtype, and no memory
make_wrapper: Any = partial(
    Tensor._make_wrapper_subclass, _extra_dispatch_keys=torch.DispatchKeySet(torch._C._dispatch_key_parse(_KEY))
)


def never_compiled(function: Function) -> Function:
    """Dynamo compiles what an eager frame of a compiled model calls, and a subclass's hooks then recurse for ever.

    Unlike torch.compiler.disable, this imports no Dynamo and adds nothing to a call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def forbid_data_access(wrapper: Tensor, message: str) -> None:
    """PyTorch would hand out a wrapper's null pointer."""
    if hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):  # which only CUDA builds have
        torch._C._set_storage_data_ptr_access_error_msg(wrapper.untyped_storage()._cdata, message)
    else:
        torch._C._set_throw_on_mutable_data_ptr(wrapper)


def inner_tensors(tensor: Any) -> list[Tensor]:
    """Those that hold a wrapper's values. Any other tensor holds its own."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor]
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def compile_unwrapped(
    compiler: Callable[[GraphModule, Sequence[Any]], Any], module: GraphModule, inputs: Sequence[Any], cls: Any
) -> Any:
    """Compile a graph of Dynamo's so that it takes the inner tensors of each `cls`, the first in the wrapper's place.

    Left to torch 2.11's AOTAutograd, unwrapping costs 9 us for each at every call. Dynamo still guards the wrappers.
    """
    graph, nodes = module.graph, module.graph.find_nodes(op="placeholder")
    places = [(index, "") for index in range(len(inputs))]  # for each new input, the old one and its attribute
    for index, node in enumerate(nodes[:]):
        fake = node.meta.get("example_value")
        if not isinstance(fake, cls) or not all(type(size) is int for size in fake.shape):
            continue
        (first, *others), context = fake.__tensor_flatten__()
        places[index] = index, first
        inner: dict[str, Node] = {first: node}
        for name in others:
            places.append((index, name))
            with graph.inserting_after(nodes[-1]):
                inner[name] = graph.placeholder(f"{node.name}_{name}")
            nodes.append(inner[name])
        with graph.inserting_after(nodes[-1]):
            whole = graph.call_function(cls.__tensor_unflatten__, (inner, context, tuple(fake.shape), fake.stride()))
        node.replace_all_uses_with(whole, lambda user, whole=whole: user is not whole, propagate_meta=True)
        for name, part in inner.items():
            part.meta = node.meta | {"example_value": getattr(fake, name)}  # so it is static if the wrapper was
            vars(part)["_dynamo_source"] = None
    if not any(name for _, name in places):
        return compiler(module, inputs)

    def unwrap(args: Sequence[Any]) -> list[Any]:
        return [getattr(args[index], name) if name else args[index] for index, name in places]

    module.recompile()
    compiled = compiler(module, unwrap(inputs))
    return lambda *args: compiled(*unwrap(args))


class PlainAsParameter:
    """nn.Parameter(tensor) keeps a subclass and sets this flag on it. This makes it a plain parameter over `dense`."""

    def _become_parameter(self: Any, _: bool) -> None:
        torch.utils.swap_tensors(self, torch.nn.Parameter(self.dense, self.requires_grad))

    _is_param = property(lambda _: False, _become_parameter)
