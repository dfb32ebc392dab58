"""Transformers' `experts_implementation="warploom"`, for its 16-bit experts and for those of FP8 checkpoints."""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import modeling_utils
from transformers.activations import ACT2CLS
from transformers.integrations import moe as stock

from warploom.compiler.fusion.outcome import fallback_reason
from warploom.compiler.masks import count_fallback
from warploom.formats.blockwise import FP8_BLOCKWISE
from warploom.formats.packed import PackedWeight, Weight
from warploom.formats.tensor import PackedTensor, packed_of
from warploom.ops.gradients import wanting_gradients
from warploom.ops.moe.api import moe
from warploom.runtime.precision import autocast
from warploom.torch_private.modules import hooks

_OUR_NAMES = {"silu": "silu", "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_ACTIVATIONS = {nn.SiLU: "silu", nn.ReLU: "relu"} | {ACT2CLS[theirs]: ours for theirs, ours in _OUR_NAMES.items()}
# Each of a module's flags, with its value in the layers that the kernels take, and what any other means.
_FLAGS = (
    ("has_gate", True, "have no gate"),
    ("has_bias", False, "have biases"),
    ("is_concatenated", True, "interleave the gate with the other half"),
    ("is_transposed", False, "are stored transposed"),
    ("has_post_expert_norm", False, "each end in a norm"),
)
# The names under which wl.optimize selects these experts, by the implementation that they then stand in for.
IN_PLACE_OF = {name: f"warploom+{name}" for name in ("auto", "eager", "grouped_mm", "batched_mm")}
_QUANTIZED = "warploom+quantized"
CHOICE = "_experts_implementation_internal"  # the config's field that holds one of these names
_GPT_OSS = "transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts"
_FP8_GATE_OPTIONS = "swiglu_alpha", "limit", "gate_softcap"


def _activation(module: Any) -> str | None:
    function = getattr(module, "act_fn", None)
    if function is nn.functional.silu:
        return "silu"
    name = _ACTIVATIONS.get(type(function))
    return None if function is None or not name or hooks(function) else name


def _is_gpt_oss(module: Any) -> bool:
    """Its experts are unusual in every way, and wl.moe has an option for each."""
    return (type(module).__module__, type(module).__name__) == _GPT_OSS


def _has_known_activation(module: Any) -> bool:
    return _is_gpt_oss(module) or bool(_activation(module))


def _options(module: Any) -> dict[str, Any]:
    """For wl.moe."""
    if not _is_gpt_oss(module):
        return {"activation": _activation(module)}
    biases = {"gate_up_bias": autocast(module.gate_up_proj_bias), "down_bias": autocast(module.down_proj_bias)}
    return {"alpha": module.alpha, "limit": module.limit, "up_offset": 1.0, "interleaved": True, **biases}


def _wants_gradients(module: Any, x: Tensor, weights: Tensor) -> bool:
    return bool(wanting_gradients((x, weights, *module.parameters())))


def _fallback_reason(module: Any, plain_gate: bool, x: Tensor, weights: Tensor) -> str | None:
    for flag, usual, meaning in () if _is_gpt_oss(module) else _FLAGS:
        if getattr(module, flag, usual) != usual:
            return f"the model's experts {meaning}"
    if not (plain_gate or _is_gpt_oss(module)) or "_apply_gate" in vars(module) or not _has_known_activation(module):
        return "the model's experts have a gate or activation of their own"
    if module.training and _wants_gradients(module, x, weights):
        return "the model is training, and the kernels have no gradient"
    return None


def module_fallback_reason(module: Any) -> str | None:
    """Why wl.moe cannot serve a module of experts, whatever the call."""
    plain_gate = getattr(type(module), "_apply_gate", None) is stock._default_apply_gate
    with torch.no_grad():
        reason = _fallback_reason(module, plain_gate, module.down_proj, module.down_proj)
    return reason or fallback_reason("moe", module.down_proj)


def _transposed(weight: Any) -> Weight:
    return packed_of(weight) if isinstance(weight, PackedTensor) and weight.transposed else weight.mT


def _on_kernels(module: Any, x: Tensor, gate_up: Weight, down: Weight, ids: Tensor, weights: Tensor) -> Tensor:
    weights = weights if weights.dtype is x.dtype else weights.float()
    if _is_gpt_oss(module):
        gate_up, down = _transposed(gate_up), _transposed(down)
    return moe(x, gate_up, down, ids, weights, **_options(module))


def _dense_fallback_reason(module: Any, x: Tensor, weights: Tensor) -> str | None:
    reason = _fallback_reason(module, type(module)._apply_gate is stock._default_apply_gate, x, weights)
    if not reason and not x.dtype == module.gate_up_proj.dtype == module.down_proj.dtype:
        return f"the tokens are {x.dtype}, and the model's experts are not"
    return reason


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    x, ids, weights = hidden_states, top_k_index, top_k_weights
    if reason := _dense_fallback_reason(module, x, weights):
        return stock.grouped_mm_experts_forward(module, count_fallback(x, reason, "moe"), ids, weights)
    return _on_kernels(module, x, module.gate_up_proj, module.down_proj, ids, weights)


def _experts_if_able(
    former: str, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """An optimised model keeps its gradients in any mode, and what the kernels cannot take is no fallback."""
    x, ids, weights = hidden_states, top_k_index, top_k_weights
    unable = _dense_fallback_reason(module, x, weights) or fallback_reason("moe", x)
    if not (unable or _wants_gradients(module, x, weights)):
        return _on_kernels(module, x, module.gate_up_proj, module.down_proj, ids, weights)
    if former == "eager":
        return inspect.unwrap(type(module).forward)(module, x, ids, weights)
    return stock.ALL_EXPERTS_FUNCTIONS[former](module, x, ids, weights)


def _quantized_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    x, ids, weights = autocast(hidden_states), top_k_index, top_k_weights
    if not _has_known_activation(module):  # it has since been replaced, or given a hook
        x = count_fallback(x, "the model's experts have an activation of their own", "moe")
        return inspect.unwrap(type(module).forward)(module, x, ids, weights)
    return _on_kernels(module, x, module.gate_up_proj, module.down_proj, ids, weights).to(hidden_states.dtype)


def select_quantized(module: Any) -> None:
    """In a config of its own, since any other implementation would dequantise all the experts at every call."""
    module.config = copy.copy(module.config)
    vars(module.config)[CHOICE] = _QUANTIZED


def _fp8_fallback_reason(module: Any) -> str | None:
    if module.down_proj.dtype is not torch.float8_e4m3fn or not module.down_proj_scale_inv.is_floating_point():
        return f"the model's experts are {module.down_proj.dtype}, with scales of {module.down_proj_scale_inv.dtype}"
    rows, columns = FP8_BLOCKWISE.granularity
    if tuple(module.block_size or ()) != (rows, columns) or module.down_proj.shape[2] % rows:
        return f"the model's FP8 experts are not scaled in whole blocks of {rows} x {columns}"
    return None if module.activation_scheme == "dynamic" else "the model has fixed scales for its activations"


def _fp8_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    x, ids, weights = hidden_states, top_k_index, top_k_weights
    plain_gate = all(getattr(module, option, None) is None for option in _FP8_GATE_OPTIONS)
    if reason := _fallback_reason(module, plain_gate, x, weights) or _fp8_fallback_reason(module):
        # The class's own loop, which alone takes every scheme.
        return inspect.unwrap(type(module).forward)(module, count_fallback(x, reason, "moe"), ids, weights)
    pairs = (module.gate_up_proj, module.gate_up_proj_scale_inv), (module.down_proj, module.down_proj_scale_inv)
    gate_up, down = (PackedWeight(FP8_BLOCKWISE, (data, scales.float()), data.shape) for data, scales in pairs)
    return _on_kernels(module, x, gate_up, down, ids, weights)


def register(name: str) -> None:
    stock.ExpertsInterface.register(name, _experts)
    stock.ExpertsInterface.register(_QUANTIZED, _quantized_experts)
    for former, ours in IN_PLACE_OF.items():
        stock.ExpertsInterface.register(ours, functools.partial(_experts_if_able, former))
    # Transformers 5.0 has no such registry, and its FP8 module cannot be imported without Triton.
    if registry := getattr(modeling_utils, "ALL_FP8_EXPERTS_FUNCTIONS", None):
        registry.register(name, _fp8_experts)
