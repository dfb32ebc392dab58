"""A caller's Transformers model: refusing what the spec would not run as it does, and noticing later changes."""

import copy
from dataclasses import replace
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from warploom.formats.tensor import PackedTensor
from warploom.models.families import FAMILIES, architectures, describe
from warploom.models.spec import ModelSpec, Node, Param, RopeSpec, unsupported
from warploom.ops.checksum.api import checksum
from warploom.runtime.checks import FLOATS
from warploom.torch_private.modules import buffers, children, hook_tables, hooks, parameters
from warploom.torch_private.tensors import version

# Attributes of Transformers' modules, and the fields of a spec that they give.
_ATTRIBUTES = {"variance_epsilon": "eps", "eps": "eps", "scaling": "scale", "attn_logit_softcapping": "softcap"}
_ATTRIBUTES |= {"top_k": "top_k", "norm_topk_prob": "renormalize"}
_DROPOUTS = "p", "attention_dropout"


class LiveModule:
    importer = revision = None

    def __init__(self, module: Any) -> None:
        _check_class(module)
        self.module, self.config, self.name = module, module.config, module.name_or_path
        spec = describe(self.config)
        with torch.device("meta"):
            stock = type(module)(copy.deepcopy(self.config))
        _check_modules(module, stock)
        text = getattr(module.model, "language_model", module.model)
        self._parts = nn.ModuleDict({"model": text, "lm_head": module.lm_head})  # under the spec's names
        self.spec: ModelSpec = _as_built(spec, self._parts)
        first = module.get_input_embeddings().weight
        self.dtype, self.device = first.dtype, first.device
        self._check_weights()
        for rope in filter(None, {layer.rope for layer in spec.layers}):
            _check_rotary(text.rotary_emb, rope)

    def read(self, param: Param) -> Tensor:
        weight = attrgetter(param.name)(self._parts).detach()
        return weight.mT if param.transposed else weight

    def is_tied(self) -> bool:
        return self.module.get_input_embeddings().weight is self.module.get_output_embeddings().weight

    def _check_weights(self) -> None:
        if self.device.type not in ("cpu", "cuda") or self.dtype not in FLOATS:
            raise unsupported(f"weights of {self.dtype} on {self.device}")
        for param in self.spec.params():
            name, shape = param.name, param.stored_shape
            if type(weight := attrgetter(name)(self._parts)) not in (nn.Parameter, Tensor):
                raise unsupported(f"a weight that is a {type(weight).__name__}, as {name} is")
            if weight.shape != shape:
                raise ValueError(f"{name} has shape {list(weight.shape)}, but the configuration's is {list(shape)}")
            if weight.dtype not in (self.dtype, param.fp32 and torch.float32) or weight.device != self.device:
                raise ValueError(
                    f"{name} is {weight.dtype} on {weight.device}, but the embedding is {self.dtype} on {self.device}; "
                    "wl.Engine needs one dtype and one device"
                )


def _as_built(spec: Any, parent: nn.Module) -> Any:
    """A module computes with the constants and biases that it has, whatever its configuration has come to say."""
    if isinstance(spec, tuple) and not isinstance(spec, Param):
        return tuple(_as_built(each, parent) for each in spec)
    if not isinstance(spec, Node):
        return spec
    module = parent.get_submodule(spec.name)
    fields = {name: _as_built(value, module) for name, value in vars(spec).items()}
    fields |= {name: getattr(module, at) for at, name in _ATTRIBUTES.items() if name in fields and hasattr(module, at)}
    if isinstance(module, nn.Linear):
        fields["bias"] = module.bias is not None
    return replace(spec, **fields)


def _full_name(kind: type) -> str:
    return "nothing" if kind is type(None) else f"{kind.__module__}.{kind.__name__}"


def _check_class(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Transformers model, a name or a folder, not {type(model).__name__}")
    if hasattr(type(model), "get_base_model"):
        raise unsupported(f"the PEFT wrapper {type(model).__name__}: pass model.merge_and_unload()")
    family = FAMILIES.get(getattr(getattr(model, "config", None), "model_type", ""))
    if not family or type(model) is not getattr(transformers, family.architecture):
        raise unsupported(_full_name(type(model)), architectures())
    if getattr(model.config, "quantization_config", None):
        raise unsupported("a loaded model with a quantization_config: pass the checkpoint's name or folder")
    if any(isinstance(tensor, PackedTensor) for tensor in model.buffers()):
        raise unsupported("a model that wl.optimize has quantised: pass the original, or its name, with quantize=")


def _check_modules(model: nn.Module, stock: nn.Module) -> None:
    found, wanted = (dict(each.named_modules(remove_duplicate=False)) for each in (model, stock))
    for name in found | wanted:
        ours, theirs = type(found.get(name)), type(wanted.get(name))
        if ours is not theirs:
            raise unsupported(f"{_full_name(ours)} at {name}, where the configuration has {_full_name(theirs)}")
        if _is_hooked(found[name]):
            raise unsupported(f"the hook or replaced forward on {name or 'the model'}")
        for key, value in vars(wanted[name]).items():
            if _is_constant(key, value) and (own := getattr(found[name], key, None)) != value:
                raise unsupported(f"{name}.{key} = {own}, where the configuration has {value}")


def _is_constant(attribute: str, value: Any) -> bool:
    """One that a module computes with, and that a spec takes from the configuration."""
    return (type(value) is float or attribute == "use_rope") and attribute not in (*_ATTRIBUTES, *_DROPOUTS)


def _check_rotary(own: Any, rope: RopeSpec) -> None:
    """The model's own frequencies may have been rounded to 16 bits, or never made."""
    prefix = f"{rope.layer_type}_" if rope.layer_type else ""
    frequencies = getattr(own, prefix + ("original_inv_freq" if rope.long else "inv_freq"))
    if frequencies.is_meta:
        return
    found = frequencies.float().cpu()
    wanted = found.new_tensor(rope.frequencies)
    alike = found.shape == wanted.shape and torch.allclose(found, wanted, rtol=2**-7, atol=2**-23)
    if not alike or getattr(own, f"{prefix}attention_scaling") != rope.scale:
        raise unsupported("a model.rotary_emb that differs from config.rope_parameters: give those to from_pretrained")


def _is_foreign(function: Any) -> bool:
    """Transformers' hooks only record outputs, and `wl.optimize` keeps a model's meaning."""
    if function is None:
        return False
    home = getattr(function, "__module__", None) or ""
    return not home.startswith(("transformers.utils.", "warploom.")) or _is_foreign(getattr(function, "covered", None))


def _is_hooked(module: nn.Module) -> bool:
    return any(map(_is_foreign, (*hooks(module), vars(module).get("forward"))))


def _changed(what: str) -> RuntimeError:
    return RuntimeError(f"{what} since the engine was made; undo that, or make a new engine")


class ModelWatch:
    """The engine keeps the weights' addresses and calls no module, and cached pages depend on the weights' values."""

    def __init__(self, model: Any) -> None:
        self.modules = [(path or "the model", module, dict(children(module))) for path, module in model.named_modules()]
        modules = [module for _, module, _ in self.modules]
        self.tables = [table for m in modules for table in (children(m), *hook_tables(m))]
        self.attributes: list[Any] = list(map(vars, modules))
        self._check_modules()
        stored = {id(weight): weight for weight in model.state_dict(keep_vars=True).values()}  # some are buffers
        self.places = [
            (f"{path}.{name}", table, name, None if weight is None else weight.data_ptr())
            for path, module, _ in self.modules
            for table in (parameters(module), buffers(module))
            for name, weight in table.items()
            if weight is None or id(weight) in stored
        ]
        self.weights = [weight.detach() for weight in stored.values()]
        self.nbytes = sum(weight.nbytes for weight in self.weights)

    def _forwards(self) -> list[Any]:
        return list(map(dict.get, self.attributes, repeat("forward")))

    def _check_modules(self) -> None:
        """Too slow for every submission, which holds up the engine's thread, so it notes what it has passed."""
        seen = list(map(dict, self.tables)), self._forwards()
        for path, module, before in self.modules:
            if children(module) != before:
                raise _changed(f"a part of {path} has been replaced")
            if _is_hooked(module):
                raise _changed(f"{path} has got a hook or another forward")
        self.passed = seen

    def checksum(self) -> int:
        """Of every value. It waits for the device."""
        return int(checksum(self.weights))

    def version(self) -> int:
        """Differs after a write that autograd counts, which one through `.data` is not. Raises after other changes."""
        if (self.tables, self._forwards()) != self.passed:
            self._check_modules()
        total = 0
        for path, table, name, address in self.places:
            weight = table.get(name)
            if (None if weight is None else weight.data_ptr()) != address:
                raise _changed(f"{path} has been moved or replaced")
            total += 0 if weight is None or weight.is_inference() else version(weight)
        return total
