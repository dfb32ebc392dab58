"""Errors against fp32, and the padded positions that they leave out, since each kernel fills those its own way."""

import contextlib
import copy
import dataclasses
import inspect
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from warploom.attributes import temporarily
from warploom.formats.tensor import PackedTensor, packed_of
from warploom.runtime.precision import exact_dtype
from warploom.torch_private.pytree import tensors_in

_ROUNDING = 1e-3  # of what new padding does to its own positions, the most that it may do to the others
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
    return max((float(_gap(a, b).max()) for a, b in zip(found, wanted, strict=True) if a.numel()), default=0.0)


def _gap(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.detach().to(b.device, exact_dtype(b.dtype)), b.detach().to(exact_dtype(b.dtype))
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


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


def padded_positions(
    output: Any, rerun: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Tensor | None]:
    """For each floating-point tensor of `output`, which `rerun(args, kwargs)` gave, True where it is padding.

    A shape only says where that could be, since a width may equal the length. It is there if other content in the
    inputs' padding changes those positions, and no others.
    """
    names = list(inspect.signature(model.forward).parameters)
    given = dict(zip(names, args, strict=False)) | kwargs
    sides = {side: [padding for padding in _paddings(given, side) if padding.any()] for side in ("", "decoder_")}
    tensors, paddings = float_tensors(output), [padding for found in sides.values() for padding in found]
    if not paddings:
        return [None] * len(tensors)

    def refilled(name: str, value: Any) -> Any:
        content = name in names[:1] or name.endswith(("input_ids", "inputs_embeds"))
        return _refilled(value, sides["decoder_" if name.startswith("decoder_") else ""]) if content else value

    args = (*map(refilled, names, args), *args[len(names) :])
    others = float_tensors(rerun(args, {name: refilled(name, value) for name, value in kwargs.items()}))
    return [_changed(tensor, other, paddings) for tensor, other in zip(tensors, others, strict=True)]


def without_padding(output: Any, positions: list[Tensor | None]) -> Any:
    """The floating-point tensors of `output`, with zeros at those positions."""
    tensors = float_tensors(output)
    if not tensors or len(tensors) != len(positions):  # which largest_error refuses
        return output
    return [t if at is None else t.masked_fill(at, 0) for t, at in zip(tensors, positions, strict=True)]


def _paddings(given: dict[str, Any], side: str) -> Iterator[Tensor]:
    """True at padding, as [batch, positions], for each number of positions that an output may have."""
    if not side and isinstance(hidden := given.get("src_key_padding_mask"), Tensor):  # torch.nn's name and sense
        yield torch.atleast_2d(hidden if hidden.dtype is torch.bool else _hides(hidden))
    mask = given.get(f"{side}attention_mask")
    if not isinstance(mask, Tensor) or mask.dim() not in (2, 4):
        return
    if mask.dim() == 2:
        padding = mask == 0 if (mask > 0).any() else _hides(mask)  # ones and zeros, or else added to the scores
    else:
        hidden = _hides(mask).all(1)
        padding = hidden.all(2)  # a query that sees no key, or a token that no query sees
        padding |= hidden.all(1) if mask.shape[2] == mask.shape[3] else False
    yield padding
    for tokens in given.get(f"{side}input_ids"), given.get(f"{side}inputs_embeds"):
        if isinstance(tokens, Tensor) and tokens.dim() > 1:  # with a cache, the mask also covers earlier tokens
            padding = padding[:, -tokens.shape[1] :]
            yield padding
    if (kept := given.get("logits_to_keep")) is not None:
        yield padding[:, kept] if isinstance(kept, Tensor) else padding[:, -kept:]


def _hides(mask: Tensor) -> Tensor:
    return mask <= torch.finfo(mask.dtype).min if mask.is_floating_point() else mask == 0


def _refilled(tokens: Any, paddings: list[Tensor]) -> Any:
    for padding in paddings:
        if isinstance(tokens, Tensor) and (at := _spread(padding, tokens)) is not None:
            if not tokens.is_floating_point():
                return torch.where(at, tokens == 0, tokens)  # every vocabulary has 0 and 1
            noise = torch.randn(tokens.shape, generator=torch.Generator().manual_seed(0), device="cpu")
            return torch.where(at, tokens + noise.to(tokens), tokens)
    return tokens


def _spread(padding: Tensor, tensor: Tensor) -> Tensor | None:
    """Over the tensor's leading axes, if it has them."""
    fits = tensor.shape[:2] == padding.shape
    return padding.to(tensor.device)[(..., *[None] * (tensor.dim() - 2))] if fits else None


def _layouts(padding: Tensor, tensor: Tensor) -> Iterator[Tensor]:
    batch, positions = padding.shape
    if (leading := _spread(padding, tensor)) is not None:
        yield leading
    if tensor.dim() == 4 and (tensor.shape[0], tensor.shape[2]) == (batch, positions):  # attention weights
        yield padding.to(tensor.device)[:, None, :, None]
    if tensor.dim() == 2 and tensor.shape[0] == batch * positions != batch:  # a router's logits
        yield padding.to(tensor.device).reshape(-1, 1)


def _changed(tensor: Tensor, other: Tensor, paddings: list[Tensor]) -> Tensor | None:
    layouts = [at for padding in paddings for at in _layouts(padding, tensor)]
    if not layouts or not tensor.numel() or tensor.shape != other.shape:
        return None
    change = (tensor - other).abs().nan_to_num(math.inf, math.inf).masked_fill(tensor == other, 0)
    for at in layouts:
        within = [axis for axis, size in enumerate(at.shape) if size == 1]
        largest = change.amax(within, keepdim=True) if within else change
        if (changed := largest * _ROUNDING > largest.masked_fill(at, 0).max()).any():
            return changed
    return None
