"""Layers that Transformers loaded from a quantised checkpoint become stock ones, which hold the same values packed."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from warploom.formats.api import QuantizedWeight, unwrap
from warploom.formats.packed import PackedWeight
from warploom.models.importers import Importer, find_importer
from warploom.patching import quantized
from warploom.torch_private import modules

Packers = dict[str, Callable[[], PackedWeight]]  # by the weight's name in its module

_ROW_SCALED = "CompressedTensorsFP8Linear"  # whatever the checkpoint has, it holds a scale for each row
# Those that keep the checkpoint's layout. Marlin's and the other fast kernels' layers repack it as they load.
_AS_STORED = {
    *("Linear", "FP8Linear", "FP8Experts"),
    *("TorchLinear", "TritonV2Linear", "AwqTorchLinear", "AwqGEMMLinear", "AwqGEMMTritonLinear"),
}
_EXTRAS = "adapter", "online_full_had", "online_partial_had"  # GPTQModel's own LoRA, and its rotations of the input
_REMEDIES = {
    "gptq": 'load it with GPTQConfig(bits=4, backend="torch"), or give its name to wl.Engine',
    "awq": 'load it with AwqConfig(backend="torch_awq"), or give its name to wl.Engine',
    "mxfp4": 'load it with Mxfp4Config(dequantize=True) and pass quantize="mxfp4", or give its name to wl.Engine',
}


def _importer(model: Any) -> Importer:
    config = copy.copy(model.config)
    config.quantization_config = settings = model.hf_quantizer.quantization_config.to_dict()
    if settings["quant_method"] == "gptq":  # GPTQModel's layers hold the true zero points, whatever the file had
        settings.update(checkpoint_format="gptq_v2", format="gptq_v2")
    importer = find_importer(config)
    assert importer
    return importer


def _is_altered(module: nn.Module) -> bool:
    """By anyone but its quantiser."""
    forward = vars(module).get("forward")
    home = getattr(forward, "__globals__", {}).get("__name__", "")  # its __module__ is that of what it wraps
    replaced = forward and not home.startswith("compressed_tensors.quantization.")
    return bool(replaced or any(getattr(module, name, None) for name in _EXTRAS))


def _read(module: nn.Module, key: str) -> Any:
    """What its forward reads. The state dict may differ: GPTQModel's can give the zero points as the file had them."""
    return getattr(module, key.rpartition(".")[2]).detach()


def _packers(path: str, module: Any, stock: nn.Module | None, importer: Importer) -> Packers:
    """It checks all but the values, and raises ValueError with why the module must stay. It holds on to no tensor."""
    kind, shapes = type(module).__name__, quantized.weight_shapes(stock) if stock else {}
    if not stock:
        raise ValueError(f"{path} is a {kind}, which the 16-bit model does not have; give its name to wl.Engine")
    if kind not in (*_AS_STORED, _ROW_SCALED) or not shapes:
        raise ValueError(f"{path} is a {kind}; {_REMEDIES.get(importer.method, 'warploom cannot read its values')}")
    own = *module.named_parameters(path, recurse=False), *module.named_buffers(path, recurse=False)
    tensors, read = {key: tensor.detach() for key, tensor in own}, partial(_read, module)
    wanted = {} if kind == _ROW_SCALED else shapes
    found = {name: each for name, shape in wanted.items() if (each := importer.find(f"{path}.{name}", tensors, shape))}
    if len(found) < len(wanted):
        raise ValueError(f"{path} is in 16 bits, to which compressed-tensors expands it on the model's first call")
    if _is_altered(module) or any(type(tensor) is not torch.Tensor or tensor.is_meta for tensor in tensors.values()):
        raise ValueError(f"{path} is offloaded or sharded, or its forward has been altered")
    if reason := quantized.stock_reason(stock, next(iter(tensors.values())).device):
        raise ValueError(f"at {path}, {reason}")
    if kind == _ROW_SCALED:
        return {"weight": lambda: unwrap(QuantizedWeight(module.weight, module.weight_scale[0], "fp8"))}
    for each in found.values():
        each.check(read)
    return {name: partial(each.pack, read) for name, each in found.items()}


def _become(module: nn.Module, stock: nn.Module) -> None:
    """In place, so that its hooks and any adapter around it keep working. Only its bias stays."""
    bias, tables = getattr(module, "bias", None), vars(nn.Module()).keys()
    for name in vars(module).keys() - tables:
        del vars(module)[name]
    vars(module).update({name: item for name, item in vars(stock).items() if name not in tables})
    module.__class__ = type(stock)
    modules.buffers(module).clear()
    (own := modules.parameters(module)).clear()
    own.update(modules.parameters(stock))
    if "bias" in own:
        own["bias"] = bias if bias is None else nn.Parameter(bias.detach().to(own["weight"].dtype), False)


@torch.inference_mode(False)
def take(model: Any) -> str | None:
    """All of a Transformers model's quantised layers, or else none and why: a mixture could be saved in no format."""
    with torch.device("meta"):
        stock = dict(type(model)._from_config(copy.deepcopy(model.config), dtype=model.dtype).named_modules())
    paths = ((path.replace(".base_layer", ""), each) for path, each in model.named_modules())  # PEFT wraps them
    layers = [(path, module) for path, module in paths if quantized.is_imported(module)]
    try:
        importer = _importer(model)
        found = [(path, module, _packers(path, module, stock.get(path), importer)) for path, module in layers]
    except ValueError as error:
        return f"{type(model).__name__} keeps its quantised layers as Transformers loaded them: {error}."
    for path, module, packers in found:
        packed = {name: pack() for name, pack in packers.items()}
        _become(module, stock[path])
        quantized.install(module, packed)
    if compressor := getattr(model.hf_quantizer, "compressor", None):
        compressor.remove_decompression_hook(model)
    model.hf_quantizer.remove_quantization_config(model)  # its state dict is now a 16-bit model's
    vars(model.config.get_text_config()).pop("quantization_config", None)
    return None
