"""`wl.calibrate`: trace, measure and quantise."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from warploom.calibration.arguments import Signature
from warploom.calibration.batches import Batch, read_batches, split_batches
from warploom.calibration.choice import quantize
from warploom.calibration.measure import measure, output_error
from warploom.calibration.model import Calibrated, Report
from warploom.calibration.original import Original, cut_network
from warploom.calibration.trace import trace
from warploom.torch_private.modules import hooks, uncompiled


def calibrate(model: nn.Module, batches: Iterable[Any]) -> Calibrated:
    """A snapshot of the model with INT8 convolutions, ready for torch.compile. Its `report` lists them.

    Activations stay 8-bit from one convolution to the next. The layers that the batches show to be most sensitive stay
    16-bit. The model is left as it is.

    model: in eval mode, in any float dtype and on any one device. torch.export must be able to trace it.
    batches: real inputs, of which the first 512 images are read. Each is a tensor, a tuple of arguments, a dict of
        keyword arguments, or (images, labels). Labels that `forward` does not require are dropped.
    """
    wrapper, model = model, uncompiled(model)
    if wrapper is not model and hooks(wrapper):
        raise ValueError("model has hooks on torch.compile's wrapper, which is not traced: move them to the model")
    with torch.inference_mode(False):
        like, signature = _check(model), Signature.of(model)
        read = read_batches(model, signature, batches)
        with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
            return _calibrate(model, signature, read, like)


def _check(model: Any) -> Tensor:
    """An empty tensor with the dtype and device of the model's first convolution."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, Calibrated):
        raise ValueError("model is already calibrated; pass the original")
    for name, module in model.named_modules():
        if module.training:
            raise ValueError(f"{name or 'model'} is in training mode; call model.eval() first")
    tensors = [*model.parameters(), *model.buffers()]
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
        raise ValueError("model has weights without values, which are lazy or on the meta device")
    if len(devices := sorted({str(tensor.device) for tensor in tensors})) > 1:
        raise ValueError(f"model must be on one device, but is on {' and '.join(devices)}")
    for tensor in tensors:
        if tensor.dim() == 4 and tensor.is_floating_point():
            return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    raise ValueError(f"{type(model).__name__} has no 2-D convolution; wl.optimize quantises linear layers")


def _calibrate(model: nn.Module, signature: Signature, batches: list[Batch], like: Tensor) -> Calibrated:
    network, meaning = cut_network(trace(model, signature, batches[0], like), model, signature, like)
    pieces = split_batches(batches, signature)
    if not network.uses:
        why = "".join(f"; {name}: {reason}" for name, reason in itertools.islice(network.convolutions.items(), 3))
        raise ValueError(f"{type(model).__name__} runs no 2-D convolution that warploom can take{why}")
    first, second = pieces[: len(pieces) // 2] or pieces, pieces[len(pieces) // 2 :]
    records, outputs = measure(network, first, second, like.device)
    reasons = quantize(network, records, like)
    report = Report(
        type(model).__name__,
        sum(piece.images for piece in pieces),
        output_error(network.module, second, outputs, like.device),
        {name: each if isinstance(each, str) else reasons.get(name) for name, each in network.convolutions.items()},
    )
    return Calibrated(network.module, report, Original(model, signature, batches[0], like, meaning))
