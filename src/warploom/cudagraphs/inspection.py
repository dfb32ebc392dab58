"""A run of a function, inspected operator by operator for what a replay could not repeat."""

import contextlib
import gc
import os
import threading
import traceback
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from warploom.ops import gradients
from warploom.runtime.compiler import PACKAGE
from warploom.runtime.counters import warn_caller
from warploom.torch_private.aten import TO_COPY
from warploom.torch_private.dispatcher import OpOverload, TorchDispatchMode, by_name, without_modes, written_parameters
from warploom.torch_private.pytree import tensors_in
from warploom.torch_private.subclasses import inner_tensors

_LIBRARIES = os.path.dirname(torch.__file__) + os.sep, f"{PACKAGE}{os.sep}"
_COPIES = TO_COPY, torch.ops.aten.copy_.default


def dense_in(values: Any) -> list[Tensor]:
    """A mode does not see what a subclass, such as a quantised weight, does with its parts, so they stand for it."""
    return [part for tensor in tensors_in(values) for part in inner_tensors(tensor) if has_memory(part)]


def has_memory(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def users_lines(stack: Sequence[traceback.FrameSummary]) -> list[str]:
    """Those that are neither PyTorch's nor ours, from the innermost out."""
    lines = [f"{frame.filename}:{frame.lineno}" for frame in stack if not frame.filename.startswith(_LIBRARIES)]
    return lines[::-1] or ["an unknown line"]


def _current_line() -> str:
    return users_lines(traceback.extract_stack())[0]


def warn(message: str) -> None:
    warn_caller(f"graphed {message}", RuntimeWarning)


class Inspection(TorchDispatchMode):
    """A synchronisation is noted but not refused, since Transformers, for one, skips its checks in a capture."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.made: weakref.WeakSet[Any] = weakref.WeakSet()  # storages
        # Our own kernels allocate unseen, so only what outlives the run is known to be from outside it.
        self.read: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.written: weakref.WeakKeyDictionary[Any, tuple[Any, str]] = weakref.WeakKeyDictionary()
        self.syncs: dict[str, str] = {}  # causes by line
        self.transfer: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        inputs, named = dense_in((args, kwargs)), by_name(func, args, kwargs)
        self.read.update({id(tensor): tensor for tensor in inputs if tensor.untyped_storage() not in self.made})
        targets = [named.get(name) for name in written_parameters(func)]
        if named.get("training"):  # batch norm's schema does not own up to these
            targets += named.get("running_mean"), named.get("running_var")
        if torch.Tag.inplace_view not in func.tags:
            self._save(targets, func.overloadpacket.__name__)
        result = func(*args, **kwargs)
        outputs, old = dense_in(result), {tensor.untyped_storage() for tensor in inputs}
        fresh = func is torch.ops.aten.lift_fresh.default
        self.made.update(s for tensor in outputs if (s := tensor.untyped_storage()) not in old or fresh)
        if cause := _why_synchronises(func, inputs, outputs):
            self.syncs[_current_line()] = cause
            if named.get("non_blocking"):  # a capture would accept it, and keep the address of freed host memory
                self.transfer = f"{cause}, at {_current_line()}"
        return result

    @contextlib.contextmanager
    def kernels(self) -> Iterator[None]:
        """See the writes of our own kernels too. Never nested: a graphed function inside another runs eagerly."""

        def listen(targets: Any) -> None:
            with without_modes():
                self._save(targets, "a kernel")

        gradients.write_listeners[threading.get_ident()] = listen
        try:
            yield
        finally:
            del gradients.write_listeners[threading.get_ident()]

    def _save(self, targets: Any, writer: str) -> None:
        for storage in (tensor.untyped_storage() for tensor in dense_in(targets)):
            if storage not in self.made and storage not in self.written:
                self.written[storage] = storage.clone(), f"{writer} at {_current_line()}"

    def undo(self) -> str | None:
        """Restore the tensors from outside that the run wrote to, and name one of the writes."""
        writes = list(self.written.items())
        self.written.clear()
        for storage, (saved, _) in writes:
            storage.copy_(saved)
        return writes[0][1][1] if writes else None

    def left_tensors(self) -> bool:
        """Whether any that the run made outlive its arguments and results, as those that a hook collects do."""
        if self.made:
            gc.collect()
        return bool(self.made)

    def explain(self, error: BaseException) -> str:
        """Why a capture of the same function raised `error`."""
        lines = users_lines(traceback.extract_tb(error.__traceback__))
        line = next((line for line in lines if line in self.syncs), lines[0])
        return f"{self.syncs.get(line) or str(error).partition(os.linesep)[0]}, at {line}"


def _why_synchronises(func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> str | None:
    if func in _COPIES and len({tensor.device.type for tensor in (*inputs, *outputs)}) > 1:
        return "it copies between the CPU and the GPU"
    if torch.Tag.data_dependent_output in func.tags:
        return "it reads a tensor's value on the host, as .item() or `if tensor` does"
    if torch.Tag.dynamic_output_shape in func.tags:
        masked = func is not torch.ops.aten.index.Tensor or any(t.dtype is torch.bool for t in inputs[1:])
        return f"the shape that {func.overloadpacket.__name__} gives depends on a tensor's values" if masked else None
    return None
