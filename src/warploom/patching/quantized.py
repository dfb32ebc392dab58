"""Quantises a model's weights where they are: each becomes a PackedTensor, and its module stays as it was."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from warploom.attributes import temporarily
from warploom.compiler.fusion.outcome import fallback_reason
from warploom.formats.api import quantize, unwrap, wrap
from warploom.formats.chunks import check_finite
from warploom.formats.packed import PackedWeight
from warploom.formats.schemes import layer_scheme
from warploom.formats.tensor import OVERRIDES, PackedTensor, ReadOnly, dense_of, packed_of
from warploom.ops.linear.api import linear
from warploom.runtime.precision import autocast
from warploom.torch_private import modules
from warploom.torch_private.pytree import tree_map_only

_QUANTIZERS = re.compile(r"gptqmodel\.|transformers\.integrations\.(compressed_tensors|finegrained_fp8|mxfp4)")


def is_experts(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.") and hasattr(module, "has_gate")


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _experts() -> Any:
    from warploom.integrations.transformers import experts  # others need not wait for Transformers to load

    return experts


def _weight_names(module: nn.Module) -> tuple[str, ...]:
    if isinstance(module, nn.Linear) or _is_conv1d(module):
        return ("weight",)
    return ("gate_up_proj", "down_proj") if is_experts(module) else ()


def weight_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """By name, as the operators take them."""
    return {name: tuple(_arranged(module, getattr(module, name)).shape) for name in _weight_names(module)}


def _is_transposed(module: nn.Module) -> bool:
    return _is_conv1d(module) or (is_experts(module) and getattr(module, "is_transposed", False))


def _arranged(module: nn.Module, weight: Tensor) -> Tensor:
    return weight.mT if _is_transposed(module) else weight


def is_imported(module: nn.Module) -> bool:
    """Whether it is a layer of a quantised checkpoint, as Transformers loads one."""
    if getattr(getattr(module, "quantization_scheme", None), "weights", None):  # compressed-tensors keeps the class
        return True
    return bool(_QUANTIZERS.match(type(module).__module__) and (modules.parameters(module) or modules.buffers(module)))


def own_forward(module: nn.Module) -> str | None:
    """Why a layer may not be the matrix product that it stands for."""
    forward = vars(module).get("forward")
    if getattr(forward, "covered", forward):  # wl.optimize's own is the only one that is known to call the class's
        return "its forward has been replaced"
    if is_imported(module) or (isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward):
        return f"it is a {type(module).__name__}, with a forward of its own"
    return None


def packed_weights(module: nn.Module) -> dict[str, PackedTensor]:
    return {name: tensor for name, tensor in modules.buffers(module).items() if isinstance(tensor, PackedTensor)}


def _scheme(tensor: PackedTensor) -> str:
    return wrap(packed_of(tensor)).scheme


def scheme_of(model: nn.Module) -> str | None:
    """That of its first quantised layer."""
    return next((_scheme(tensor) for tensor in model.buffers() if isinstance(tensor, PackedTensor)), None)


def stock_reason(module: nn.Module, device: torch.device) -> str | None:
    """Why no module of this kind and dtype can run packed weights there."""
    if isinstance(module, nn.Linear) and type(module) is not nn.Linear:
        return f"it is a {type(module).__name__}, and no plain Linear"
    if is_experts(module) and (reason := _experts().module_fallback_reason(module)):
        return reason
    like = getattr(module, _weight_names(module)[0]).new_empty(0, device=device)
    return fallback_reason("moe" if is_experts(module) else "linear", like)


def _why_not(module: nn.Module, owners: Counter[int]) -> str | None:
    for weight in map(modules.parameters(module).get, _weight_names(module)):
        if type(weight) is not nn.Parameter or weight.is_meta or not weight.numel():
            return "its weight is not a plain parameter in memory"
        if owners[id(weight)] > 1:
            return "its weight is tied to another module's"
        device = weight.device
    return stock_reason(module, device) or own_forward(module)


def _spared(model: nn.Module) -> dict[nn.Module, str]:
    """Layers that are small, and that rounding would harm the most."""
    spared: dict[nn.Module, str] = {}
    for parent in model.modules():
        for name, child in parent.named_children():
            if name in getattr(parent, "adapter_layer_names", ()):
                spared |= dict.fromkeys(child.modules(), "it belongs to an adapter")
            elif name in ("gate", "router", "shared_expert_gate") and "experts" in modules.children(parent):
                spared |= dict.fromkeys(child.modules(), "it routes tokens to experts")
    return spared


def unpacked_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {path: each for path, each in model.named_modules() if _weight_names(each) and not packed_weights(each)}


def choose(model: nn.Module, scheme: str) -> tuple[dict[str, tuple[nn.Module, str]], dict[str, str]]:
    """By name, the modules to quantise with their schemes, and why each other is left. It reads no weight."""
    owners = Counter(id(weight) for module in model.modules() for weight in modules.parameters(module).values())
    chosen, skipped, spared = {}, {}, _spared(model)
    models: list[Any] = [each for each in model.modules() if hasattr(type(each), "get_output_embeddings")]
    heads = {part for each in models if (head := each.get_output_embeddings()) is not None for part in head.modules()}
    for path, module in unpacked_layers(model).items():
        own = layer_scheme(scheme, head=module in heads, experts=is_experts(module))
        reason = spared.get(module) or _why_not(module, owners)
        if own and not reason:
            chosen[path] = module, own
        else:
            skipped[path or type(model).__name__] = reason or f"{scheme} is only for experts"
    if not chosen and not scheme_of(model):
        why = next((f"{name} is left because {reason}" for name, reason in skipped.items()), "it has no linear layer")
        raise ValueError(f"quantize can do nothing for this model: {why}")
    return chosen, skipped


def check_values(path: str, module: nn.Module) -> None:
    for name, weight in module.named_parameters(path, recurse=False):
        check_finite(name, weight.detach())


def _pack(weight: Tensor, scheme: str) -> PackedWeight:
    return unwrap(quantize(weight, scheme))


@torch.inference_mode(False)  # or load_state_dict could not write to the results
def convert(module: nn.Module, scheme: str, pack: Callable[[Tensor, str], PackedWeight] = _pack) -> None:
    install(module, {name: pack(_arranged(module, getattr(module, name)), scheme) for name in _weight_names(module)})


def install(module: nn.Module, packed: dict[str, PackedWeight]) -> None:
    """The weights become buffers: nothing can train them, and `Module.to` cannot swap a compiled subclass parameter."""
    if is_experts(module):
        _experts().select_quantized(module)
    module.register_state_dict_post_hook(_save)
    module.register_load_state_dict_pre_hook(_load)
    for name, weight in packed.items():
        dtype = getattr(module, name).dtype
        delattr(module, name)
        module.register_buffer(name, PackedTensor(weight, dtype, _is_transposed(module)))


def _save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """As the stock model would load them, and on the host, since the GPU may have no room."""
    for name, tensor in packed_weights(module).items():
        if state.get(prefix + name, tensor) is not tensor:  # torch.export asks for the tensors themselves
            state[prefix + name] = ReadOnly(dense_of(tensor).cpu())
    if prefix + "bias" in state:
        state[prefix + "bias"] = state.pop(prefix + "bias")  # behind the weight, as it was


def _like(old: PackedTensor, module: nn.Module, values: Tensor) -> PackedTensor:
    """Its own values stay as they are packed, since rounding them again could move them."""
    if not values.is_meta and not old.is_meta and torch.equal(values, dense_of(old)):
        return old
    before = packed_of(old)
    scales = before.parts[1]
    values = values.to(scales.dtype) if scales.element_size() == 2 else values  # which INT4's scales follow
    packed = _pack(_arranged(module, values), _scheme(old))
    if packed.format is not before.format or packed.parts[1].dtype != scales.dtype:
        raise ValueError(f"it holds a checkpoint's {before.format.name}, which rounding does not give")
    return PackedTensor(packed, old.dtype, old.transposed)


def _load(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Packs the loader's own copy of the state, whole, before PyTorch copies any of a weight."""
    errors = rest[-1]
    for name, old in packed_weights(module).items():
        if not isinstance(values := state.get(prefix + name), Tensor) or values.shape != old.shape:
            continue  # PyTorch says what is wrong
        try:
            state[prefix + name] = _like(old, module, dense_of(values).to(values.device if old.is_meta else old.device))
        except (TypeError, ValueError) as error:
            errors.append(f"cannot quantise {prefix}{name}: {error}")
            state[prefix + name] = old


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False) -> Any:
    """F.linear, on wl.linear."""
    if not isinstance(weight, PackedTensor) or weight.transposed != transposed:
        return NotImplemented
    if bias is not None and bias.dim() != 1:
        return NotImplemented
    x, packed, bias = autocast(input), packed_of(weight), None if bias is None else autocast(bias)
    if type(x) is Tensor and x.is_contiguous():  # an eager call, to which the two views would add half as much again
        return linear(x, packed, bias)
    rows = linear(x.reshape(-1, x.shape[-1]), packed, bias)  # the backend can fuse only a matrix
    return rows.view(*x.shape[:-1], rows.shape[-1])


def _addmm(*args: Any, **options: Any) -> Any:
    """As GPT-2's Conv1D calls it."""
    return NotImplemented if options or len(args) != 3 else _linear(args[1], args[2], args[0], transposed=True)


OVERRIDES.update({nn.functional.linear: _linear, torch.addmm: _addmm})


class _Dequantising(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*(tree_map_only(PackedTensor, dense_of, args) if func in OVERRIDES else args), **(kwargs or {}))


@contextlib.contextmanager
def as_stock(model: nn.Module) -> Iterator[None]:
    """Quantised layers run PyTorch's own kernels, on weights that are dequantised for the call."""
    with contextlib.ExitStack() as stack:
        if scheme_of(model):
            stack.enter_context(_Dequantising())
        for module in filter(packed_weights, filter(is_experts, model.modules())):
            stack.enter_context(temporarily(module.config, _experts().CHOICE, "eager"))
        yield
