"""Getting a model, and refusing by name whatever in it the decoder would not run as Transformers does."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError
from torch import nn

from warploom.models.decoder import ACTIVATIONS, FULL, ONE_WINDOW, SLIDING, context_of, fresh_rotary
from warploom.models.weights import BLOCK, skeleton
from warploom.ops.sample.choice import MAX_VOCABULARY
from warploom.runtime.checks import FLOATS

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with the sequence's length
_FP8 = {"quant_method": "fp8", "weight_block_size": list(BLOCK), "activation_scheme": "dynamic", "fmt": "e4m3"}


class Named(NamedTuple):
    """A name, with a dtype in place of the engine's choice."""

    name: str
    dtype: torch.dtype | None

    def __fspath__(self) -> str:
        return self.name


def _unsupported(what: str, supported: Any = ()) -> ValueError:
    return ValueError(
        f"wl.Engine does not implement {what}" + (f"; it has {', '.join(supported)}" if supported else "")
    )


def _layer_types(config: Any) -> tuple[str, ...]:
    """Those that the model's masks follow. Transformers' cache follows any, and so gives answers of its own."""
    window = getattr(config, "sliding_window", None)
    if config.model_type == "llama" and window is not None and window < context_of(config):
        raise _unsupported(f"sliding_window {window} in a Llama; that is a Mistral")
    if window is None or config.model_type == "llama":
        return (FULL,)
    return (SLIDING,) if config.model_type in ONE_WINDOW else (FULL, SLIDING)


def is_fp8(config: Any) -> bool:
    """Of a configuration that has been checked."""
    return bool(getattr(config, "quantization_config", None))


def _check_fp8(given: Any) -> None:
    """Which weights are quantised is read from the checkpoint itself, so `modules_to_not_convert` is not needed."""
    found: dict[str, Any] = _FP8 | {"quant_method": None} | (given if isinstance(given, dict) else given.to_dict())
    for key, wanted in _FP8.items():
        if (value := found[key].lower() if isinstance(found[key], str) else found[key]) != wanted:
            raise _unsupported(f"a quantization_config whose {key} is {value!r}", [repr(wanted)])


def check_config(config: Any) -> None:
    if config.model_type not in ARCHITECTURES:
        raise _unsupported(f"model_type {config.model_type!r}", ARCHITECTURES)
    rope, layer_types = config.rope_parameters, _layer_types(config)
    choices = [("hidden_act", config.hidden_act, ACTIVATIONS), ("rope_type", rope.get("rope_type"), ROPE_TYPES)]
    choices += [("layer_types", kind, layer_types) for kind in getattr(config, "layer_types", None) or ()]
    for option, value, supported in choices:
        if value not in supported:
            raise _unsupported(f"{option} {value!r}", supported)
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise _unsupported(f"partial_rotary_factor {rope['partial_rotary_factor']}")
    if getattr(config, "attention_chunk_size", None):
        raise _unsupported("attention_chunk_size")
    if is_fp8(config):
        _check_fp8(config.quantization_config)
    if not getattr(config, "is_causal", True):
        raise _unsupported("is_causal=False")
    if config.vocab_size > MAX_VOCABULARY:
        raise _unsupported(f"a vocab_size above {MAX_VOCABULARY}")


def is_name(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def read_config(name: str) -> Any:
    if (Path(name).exists() or name.startswith((".", "/"))) and not Path(name, "config.json").is_file():
        raise FileNotFoundError(f"model is {name!r}, which is not a folder with a config.json")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    check_config(config)
    if config.architectures and ARCHITECTURES[config.model_type] not in config.architectures:
        raise _unsupported(config.architectures[0], ARCHITECTURES.values())
    return config


def check_keys(name: str, missing: Collection[str], unused: Iterable[str]) -> None:
    if missing:
        raise ValueError(f"{name} lacks {len(missing)} of the model's weights, such as {min(missing)}")
    # Such as the scales of a quantised checkpoint that says so only in a file of its own.
    if unused := sorted(key for key in unused if key.startswith(("model.layers.", "lm_head."))):
        raise _unsupported(f"{unused[0]}, which {name} holds but its config.json does not describe")


def read(name: str, config: Any, dtype: torch.dtype) -> Any:
    """The whole model, into the host's memory, with an empty generation_config."""
    try:
        model, found = getattr(transformers, ARCHITECTURES[config.model_type]).from_pretrained(
            name,
            dtype=dtype,
            use_safetensors=True,
            output_loading_info=True,
            generation_config=transformers.GenerationConfig(),
        )
    except (TypeError, ArithmeticError) as error:  # from the model's constructor
        raise ValueError(f"cannot build {name} from its config.json: {error}") from error
    except (SafetensorError, RuntimeError) as error:  # a damaged file, or weights of other shapes
        raise ValueError(f"cannot load the weights of {name}: {error}") from error
    check_keys(name, found["missing_keys"], found["unexpected_keys"])
    return model


def _is_foreign(function: Any) -> bool:
    """Transformers' hooks only record outputs, and `wl.optimize` keeps a model's meaning."""
    if function is None:
        return False
    home = getattr(function, "__module__", None) or ""
    return not home.startswith(("transformers.utils.", "warploom.")) or _is_foreign(getattr(function, "covered", None))


def is_hooked(module: nn.Module) -> bool:
    added = *module._forward_hooks.values(), *module._forward_pre_hooks.values(), vars(module).get("forward")
    return any(map(_is_foreign, added))


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Transformers model, a name or a folder, not {type(model).__name__}")
    kind = type(model).__name__
    if hasattr(type(model), "get_base_model"):
        raise _unsupported(f"the PEFT wrapper {kind}: pass model.merge_and_unload()")
    if kind not in ARCHITECTURES.values() or type(model) is not getattr(transformers, kind):
        raise _unsupported(f"{type(model).__module__}.{kind}", ARCHITECTURES.values())
    if is_fp8(model.config):
        raise _unsupported("a loaded model with a quantization_config: pass an FP8 checkpoint's name or folder")
    if any(type(module).__module__.startswith("warploom.") for module in model.modules()):
        raise _unsupported("a model that wl.optimize has quantised: pass the original, or its name, with quantize=")
    check_config(model.config)
    stock = skeleton(model)
    found, wanted = (dict(each.named_modules(remove_duplicate=False)) for each in (model, stock))
    for name in found | wanted:
        kinds = [type(modules.get(name)) for modules in (found, wanted)]
        if kinds[0] is not kinds[1]:
            ours, theirs = (
                f"{each.__module__}.{each.__name__}" if each is not type(None) else "nothing" for each in kinds
            )
            raise _unsupported(f"{ours} at {name}, where the configuration has {theirs}")
        if is_hooked(found[name]):
            raise _unsupported(f"the hook or replaced forward on {name or 'the model'}")
    _check_weights(model, {name: weight.shape for name, weight in stock.named_parameters(remove_duplicate=False)})
    _check_rotary(model)


def _check_rotary(model: Any) -> None:
    """The model's own frequencies may have been rounded to 16 bits, or never made."""
    own, fresh = model.model.rotary_emb, fresh_rotary(model)
    if own.inv_freq.is_meta:
        return
    found, wanted = own.inv_freq.float().cpu(), fresh.inv_freq.float()
    alike = found.shape == wanted.shape and torch.allclose(found, wanted, rtol=2**-7, atol=2**-23)
    if not alike or own.attention_scaling != fresh.attention_scaling:
        raise _unsupported("a model.rotary_emb that differs from config.rope_parameters: give those to from_pretrained")


def _check_weights(model: Any, shapes: dict[str, torch.Size]) -> None:
    first = model.model.embed_tokens.weight
    if first.device.type not in ("cpu", "cuda") or first.dtype not in FLOATS:
        raise _unsupported(f"weights of {first.dtype} on {first.device}")
    for name, weight in model.named_parameters(remove_duplicate=False):
        if type(weight) is not nn.Parameter:
            raise _unsupported(f"a weight that is a {type(weight).__name__}, as {name} is")
        if weight.shape != shapes.get(name, weight.shape):
            raise ValueError(f"{name} has shape {list(weight.shape)}, but the configuration's is {list(shapes[name])}")
        if (weight.dtype, weight.device) != (first.dtype, first.device):
            raise ValueError(
                f"{name} is {weight.dtype} on {weight.device}, but the embedding is {first.dtype} on {first.device}; "
                "wl.Engine needs one dtype and one device"
            )
