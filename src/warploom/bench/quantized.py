"""A quantised checkpoint as a Transformers model, read by the engine's loader, so that it needs no other tool."""

from typing import Any

import torch
from torch import nn

from warploom.bench import Refusal, refusing
from warploom.bench.models import Checkpoint
from warploom.formats.packed import PackedWeight
from warploom.models import checkpoint as engine
from warploom.models.weights import dequantized
from warploom.patching import quantized

Packed = dict[nn.Module, dict[str, PackedWeight]]  # what `quantized.install` takes, for each layer


def check_scheme(checkpoint: Checkpoint, scheme: str | None) -> None:
    if scheme and checkpoint.quant_method:
        raise Refusal(f"{checkpoint.name} is already quantised, and runs as it is: leave --quantize out")


@refusing(ValueError)
def load(checkpoint: Checkpoint, device: str) -> tuple[Any, Packed]:
    """The model with its weights dequantised, and their packed forms. With "meta", the model's stay unwritten."""
    source = engine.Checkpoint(checkpoint.name, torch.device(device), checkpoint.dtype)
    model, packed = checkpoint.unwritten(checkpoint.model_class), Packed()
    head = model.get_output_embeddings()
    head.weight = model.get_input_embeddings().weight if source.is_tied() else nn.Parameter(head.weight.detach())
    for param in source.spec.params():
        path, _, name = param.name.rpartition(".")
        # Transformers keeps packed what the engine must expand, such as DeepSeek's kv_b_proj.
        module, weight = model.get_submodule(path), source.read(param._replace(dense=False))
        if device != "meta":
            dense = dequantized(weight, checkpoint.dtype)
            getattr(module, name).data = dense.mT.contiguous() if param.transposed else dense
        if isinstance(weight, PackedWeight) and quantized.weight_shapes(module):
            packed.setdefault(module, {})[name] = weight
    return model, {module: each for module, each in packed.items() if not quantized.stock_reason(module, source.device)}
