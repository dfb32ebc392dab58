"""Errors against fp32, for `wl.compare` and the commands."""

import contextlib
import copy
import dataclasses
import math
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from warploom.attributes import temporarily
from warploom.formats.tensor import PackedTensor, packed_of
from warploom.torch_private.pytree import tensors_in

_precision_lock = threading.RLock()  # the settings are global, so each run must put them back before the next begins


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The largest absolute errors against fp32, over the output's floating-point tensors, except at padding."""

    error: float
    stock_error: float
    quantize: str | None = None  # with a scheme, the other two runs had the dequantised weights

    def as_dict(self) -> dict[str, float | None]:
        """The errors as plain data. One that is not finite is None, which JSON can hold."""
        errors = {"error": self.error, "stock_error": self.stock_error}
        return {name: value if math.isfinite(value) else None for name, value in errors.items()}

    def __str__(self) -> str:
        line = f"Largest error against fp32: warploom {self.error:.3g}, stock PyTorch {self.stock_error:.3g}"
        if self.quantize:
            line += (
                f". All three ran the {self.quantize} weights; `warploom try --quantize` shows what rounding them cost."
            )
        return line


def float_tensors(output: Any) -> list[Tensor]:
    """The floating-point tensors in nested sequences, mappings and dataclasses. KV caches are passed over."""
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() else []
    if isinstance(output, Mapping):
        output = list(output.values())
    elif dataclasses.is_dataclass(output):
        output = [getattr(output, field.name) for field in dataclasses.fields(output)]
    return [tensor for item in output for tensor in float_tensors(item)] if isinstance(output, list | tuple) else []


def largest_error(output: Any, reference: Any) -> float:
    """Between two outputs of any form. Equal infinities agree, and a NaN on one side alone is an infinite error."""
    found, wanted = float_tensors(output), float_tensors(reference)
    if not wanted:
        raise ValueError(f"the model's output, a {type(reference).__name__}, has no floating-point tensor to compare")
    shapes = [[list(tensor.shape) for tensor in side] for side in (found, wanted)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the output has tensors of shapes {shapes[0]}, but the reference has {shapes[1]}")
    worst = 0.0
    for a, b in zip(found, wanted, strict=True):
        if a.numel():
            dtype = torch.promote_types(b.dtype, torch.float32)
            a, b = a.detach().to(b.device, dtype), b.detach().to(dtype)
            gap = (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)
            worst = max(worst, float(gap.max()))
    return worst


def run_apart(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *, exact: bool = False) -> Any:
    """Call the model in eval mode, on copies of its inputs and buffers. exact: in fp32, on copied weights too."""

    def copied(tensor: Tensor) -> Tensor:
        narrow = exact and tensor.is_floating_point() and tensor.element_size() < 4
        dtype = torch.float32 if narrow else tensor.dtype
        if isinstance(tensor, PackedTensor):  # which no call can write
            return PackedTensor(packed_of(tensor), dtype, tensor.transposed)
        return tensor.detach().to(dtype, copy=True)

    copies = {id(leaf): copied(leaf) for leaf in tensors_in((args, kwargs))}
    args, kwargs = copy.deepcopy((args, kwargs), copies)
    state = {name: copied(tensor) for name, tensor in model.named_buffers()}
    if exact:
        state |= {name: copied(tensor) for name, tensor in model.named_parameters()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for module in model.modules():
            stack.enter_context(temporarily(module, "training", False))
        if exact:
            stack.enter_context(_full_precision())
        return torch.func.functional_call(model, state, args, kwargs)


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """Whatever autocast and PyTorch's precision settings say, fp32 is neither TF32 nor bf16."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    with _precision_lock, contextlib.ExitStack() as stack:
        for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            stack.enter_context(torch.autocast(device, enabled=False))
        for library in backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv, onednn.rnn:
            if library.fp32_precision not in ("ieee", "none"):
                stack.enter_context(temporarily(library, "fp32_precision", "ieee"))
        yield
