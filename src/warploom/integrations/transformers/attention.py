"""The attention and mask functions that Transformers calls."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel, masking_utils

from warploom.compiler import masks
from warploom.compiler.fusion.attention import attend_top_left, attention_fallback_reason
from warploom.ops.attention.dense import attention
from warploom.ops.gradients import wanting_gradients
from warploom.runtime.precision import autocast

Options = dict[str, Any]
_KNOWN = {
    *("scaling", "softcap", "s_aux", "is_causal", "sliding_window", "dropout", "position_bias", "output_attentions"),
    # Models pass their own arguments down to every layer. These mean nothing there, or are in the mask already.
    *("cache_position", "deterministic", "encoder_hidden_states", "interpolate_pos_encoding", "labels"),
    *("logits_to_keep", "num_items_in_batch", "output_hidden_states", "output_router_logits", "position_ids"),
    *("return_dict", "seq_idx", "shift_labels", "token_type_ids", "use_cache"),
}


@torch.compiler.assume_constant_result
def _written_for_sdpa(config_home: str) -> bool:
    """Whether a family of models understands boolean masks, and None for a causal one. All understand eager's."""
    return _supports_sdpa(config_home.replace(".configuration_", ".modeling_"))


@functools.cache
def _supports_sdpa(home: str) -> bool:
    names = vars(sys.modules[home]) if home in sys.modules else {}
    own = [item for item in names.values() if isinstance(item, type) and item.__module__ == home]
    models = [item for item in own if issubclass(item, PreTrainedModel)]
    return "ALL_ATTENTION_FUNCTIONS" in names and all(model._supports_sdpa for model in models)


def make_mask(stock: str | None, /, **options: Any) -> Tensor | None:
    """The mask that the stock implementation would get."""
    like_sdpa = stock == "sdpa" or (stock is None and _written_for_sdpa(type(options.get("config")).__module__))
    causal, both_ways = options.get("allow_is_causal_skip", True), options.get("allow_is_bidirectional_skip", False)
    unpadded, keys, window = options.get("attention_mask") is None, options["kv_length"], options.get("local_size")
    # Some releases build a mask that hides nothing whenever they are compiled or captured.
    idle = both_ways or (causal and like_sdpa and options.get("q_length") == keys)
    if unpadded and idle and (window is None or keys < window):
        return None
    mask = (masking_utils.sdpa_mask if like_sdpa else masking_utils.eager_mask)(**options)
    if mask is not None:
        if options.get("q_length") != keys:  # or else `generate` would do it, and its copy would lack the annotation
            mask = mask.contiguous()
        # Skipping is allowed only where nothing has been laid over the plain pattern.
        plain = causal or both_ways or options.get("mask_function") is masking_utils.causal_mask_function
        masks.annotate(mask, whole=unpadded and plain)
    return mask


def _unknown(options: Options) -> list[str]:
    return [name for name, value in options.items() if value is not None and name not in _KNOWN]


def _fallback_reason(options: Options) -> str | None:
    if options.get("position_bias") is not None:
        return "the model adds a position bias to the scores"
    if options.get("dropout"):
        return "the model is training, with dropout"
    return "output_attentions asks for the weights" if options.get("output_attentions") else None


def _fitted(mask: Any, q: Tensor, k: Tensor) -> Tensor:
    """With four dimensions, and a value for each query and key."""
    if not isinstance(mask, Tensor) or not (mask.dtype is torch.bool or mask.is_floating_point()):
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"attention_mask must be a boolean or floating-point tensor, not {found}")
    given, full = mask.shape, (*q.shape[:3], k.shape[2])
    if mask.dim() < 4 or given[-1] > full[3]:
        mask = mask[(None,) * (4 - mask.dim())][..., : full[3]]
    if mask.dim() != 4 or any(size != 1 and size != wanted for size, wanted in zip(mask.shape, full, strict=True)):
        raise ValueError(f"attention_mask has shape {list(given)}, which does not broadcast to {list(full)}")
    return mask if mask.shape[2:] == full[2:] else mask.expand(-1, -1, *full[2:])


def _pattern(module: nn.Module, like_sdpa: bool, q: Tensor, k: Tensor, options: Options) -> tuple[bool, Any]:
    """What no mask means: whether attention is causal, and its window if that hides anything."""
    causal, window = options.get("is_causal"), options.get("sliding_window")
    causal = like_sdpa and bool(getattr(module, "is_causal", True) if causal is None else causal)
    return causal, window if causal and window is not None and k.shape[2] > window else None


def _on_kernel(
    module: nn.Module, like_sdpa: bool, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Options, counted: bool
) -> tuple[Tensor, None]:
    scale, softcap, sinks = options.get("scaling"), options.get("softcap"), options.get("s_aux")
    sinks = sinks if sinks is None or sinks.dtype is q.dtype else sinks.float()
    if mask is not None and q.numel() and k.numel():
        return masks.attend_masked(q, k, v, _fitted(mask, q, k), scale, softcap, sinks, counted).transpose(1, 2), None
    causal, window = _pattern(module, like_sdpa, q, k, options)
    scoring = {"scale": scale, "window": window, "softcap": softcap, "sinks": sinks}
    if causal and q.shape[2] > 1:  # a prefill stands at the start of a static cache
        return attend_top_left(q, k, v, **scoring).transpose(1, 2), None
    return attention(q, k, v, causal=window is not None, **scoring).transpose(1, 2), None


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if unknown := _unknown(options):
        raise ValueError(
            f'attn_implementation="warploom" does not know the option {", ".join(unknown)}, which '
            f'{type(module).__name__} was given; leave it out, or use attn_implementation="eager"'
        )
    q, k, v, mask = autocast(query), autocast(key), autocast(value), attention_mask
    like_sdpa = not hasattr(module, "config") or _written_for_sdpa(type(module.config).__module__)
    reason = _fallback_reason(options)
    if not reason and module.training and wanting_gradients((q, k, v, options.get("s_aux"))):
        reason = "the model is training, and the kernels have no gradient"
    if not reason:
        return _on_kernel(module, like_sdpa, q, k, v, mask, options, counted=True)
    causal, window = _pattern(module, like_sdpa, q, k, options)
    if mask is None and causal:
        mask = q.new_ones((q.shape[2], k.shape[2]), dtype=torch.bool)
        diagonal = 0 if q.shape[2] > 1 else k.shape[2] - 1
        mask = mask.tril(diagonal) if window is None else mask.tril(diagonal).triu(diagonal + 1 - window)
    out, weights = masks.attend_exactly(
        *(masks.count_fallback(q, reason), k, v, None if mask is None else _fitted(mask, q, k)),
        *(options.get("scaling"), options.get("softcap"), options.get("s_aux")),
        bias=options.get("position_bias"),
        dropout=options.get("dropout") or 0.0,
        weigh=bool(options.get("output_attentions")),
    )
    return out.transpose(1, 2).contiguous(), weights


def _stock_function(stock: str, module: nn.Module) -> Any:
    if stock == "sdpa":
        return AttentionInterface._global_mapping[stock]
    return sys.modules[_eager_home(type(module))].eager_attention_forward


@torch.compiler.assume_constant_result
def _eager_home(cls: type) -> str:
    return next(base.__module__ for base in cls.__mro__ if base.__module__.startswith("transformers."))


def attend_if_able(
    stock: str, module: nn.Module, /, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    q, k, v = autocast(query), autocast(key), autocast(value)
    unusual = attention_mask is not None and not (
        attention_mask.dtype is torch.bool or attention_mask.is_floating_point()
    )
    wanting = wanting_gradients((options.get("s_aux"), attention_mask))
    if unusual or wanting or _unknown(options) or _fallback_reason(options) or attention_fallback_reason(q, k, v):
        return _stock_function(stock, module)(module, query, key, value, attention_mask, **options)
    return _on_kernel(module, stock == "sdpa", q, k, v, attention_mask, options, counted=False)
