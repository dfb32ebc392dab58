"""The model that was calibrated, kept without its weights, to tell what it would do in another dtype.

One trace cannot tell. In fp32, `x.float()` and `x.to(y.dtype)` leave the same node, a plain tensor attribute looks like
a buffer, and a branch on the dtype leaves nothing. So a cast traces the model again, which only those who cast pay for.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from warploom.calibration.arguments import Signature, Size
from warploom.calibration.batches import Batch
from warploom.calibration.network import Network
from warploom.calibration.outline import Step, difference, outline
from warploom.calibration.trace import ROOT, check_mixed_dtypes, copied, trace

_METHODS = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float", torch.float64: "double"}


class Meaning(NamedTuple):
    """What a cast must leave as it is, or the layers' weights and ranges would be those of another computation."""

    traced: list[Step]  # with the arithmetic that is then folded into the layers
    cut: list[Step]
    constants: dict[str, Tensor]  # the tensors that are not the model's parameters or buffers
    tensors: set[str]  # the names of those constants, and of all that the network still reads
    sizes: dict[str, list[Size]]


class Original:
    def __init__(self, model: nn.Module, signature: Signature, batch: Batch, like: Tensor, meaning: Meaning) -> None:
        self._model, self._batch = _with_tensors(model, batch, _hollow)
        self.signature, self.like, self.meaning = signature, like, meaning

    def __deepcopy__(self, memo: Any) -> "Original":
        """It never changes."""
        return self

    def traced_in(self, dtype: torch.dtype) -> GraphModule:
        """The same steps in this dtype, or a ValueError. But for constants, only its tensors' dtypes are right."""
        call = f"{_METHODS[dtype]}()" if dtype in _METHODS else f"to({dtype})"
        like = self.like.to(dtype)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(like.device.type, enabled=False):
            model, batch = _with_tensors(self._model, self._batch, lambda tensor: _solid(tensor, like.device))
            if dtype in _METHODS:  # which a model may override, to keep some of its layers as they are
                getattr(model, _METHODS[dtype])()
            else:
                model.to(dtype)
            signature = dataclasses.replace(self.signature)
            try:
                module = trace(model, signature, batch, like)
                check_mixed_dtypes(module)
                network, meaning = cut_network(module, model, signature, like)
            except ValueError as error:
                raise ValueError(f"after the original model's {call}, {error}") from error
        if change := _change(self.meaning, meaning, f"in {self.like.dtype}", f"in {dtype}"):
            raise ValueError(
                f"the original model depends on its dtype, as {change}. Calibrate model.{call} to follow it"
            )
        return network.module


def _hollow(tensor: Tensor) -> Tensor:
    """A trace reads no values. Vectors and integers keep theirs, as folding may divide or index by them."""
    large = tensor.is_floating_point() and tensor.dim() > 1
    return torch.empty_like(tensor, device="meta") if large else tensor.detach().clone()


def _solid(tensor: Tensor, device: torch.device) -> Tensor:
    return torch.ones_like(tensor, device=device) if tensor.is_meta else tensor.detach().clone()


def _with_tensors(model: nn.Module, batch: Batch, make: Callable[[Tensor], Tensor]) -> tuple[nn.Module, Batch]:
    inputs = [leaf for leaf in batch.leaves.values() if isinstance(leaf, Tensor)]
    made = {id(tensor): make(tensor) for tensor in (*model.buffers(), *inputs)}
    made |= {id(tensor): nn.Parameter(make(tensor), tensor.requires_grad) for tensor in model.parameters()}
    return copied(model, made), copy.deepcopy(batch, made)


def cut_network(module: GraphModule, model: nn.Module, signature: Signature, like: Tensor) -> tuple[Network, Meaning]:
    """The network that is cut from a model's trace, and what it computes."""
    steps, buffers = outline(module, {}), dict(model.named_buffers(ROOT, remove_duplicate=False))
    constants = {name: tensor.to("cpu", copy=True) for name, tensor in module.named_buffers() if name not in buffers}
    network = Network(module, like)
    tensors = {*constants, *network.module.state_dict()}
    return network, Meaning(steps, network.steps, constants, tensors, signature.sizes)


def _change(old: Meaning, new: Meaning, before: str, after: str) -> str | None:
    if found := difference(old.traced, new.traced, before, after):
        return found
    if found := difference(old.cut, new.cut, before, after):
        return f"a cast that it makes in only one changes what joins a convolution, so that {found}"
    if names := old.tensors ^ new.tensors:
        return f"it reads {min(names)} only {before if min(names) in old.tensors else after}"
    for name, tensor in old.constants.items():
        if not same_but_for_rounding(tensor, new.constants[name]):
            return f"the constant {name} has other values {after}"
    return None if old.sizes == new.sizes else f"it takes other sizes {after}"


def same_but_for_rounding(old: Tensor, new: Tensor) -> bool:
    if old.shape != new.shape or not (old.is_floating_point() and new.is_floating_point()):
        return torch.equal(old, new)
    rounding = max(torch.finfo(old.dtype).eps, torch.finfo(new.dtype).eps)
    return torch.allclose(old.to(new.dtype).double(), new.double(), rounding, 0.0, equal_nan=True)
