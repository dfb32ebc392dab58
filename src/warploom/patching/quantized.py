"""Quantises a model's modules where they are. Each keeps its identity, and so its hooks and its wrappers."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from warploom.attributes import temporarily
from warploom.compiler.fusion.outcome import fallback_reason
from warploom.formats.api import QuantizedWeight, quantize
from warploom.formats.chunks import check_finite
from warploom.ops.linear.api import linear
from warploom.ops.moe.api import moe
from warploom.runtime.tracing import compiling_here

_FIXED = "wl.optimize has quantised this weight, and only load_state_dict can change it; merge any adapter beforehand"
_WRITES = "__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"


class _ReadOnly(Tensor):
    """A dequantised copy, in which a change would be lost without a word."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
        first = next(iter(tree_leaves((args, kwargs))), None)
        if isinstance(first if in_place else kwargs.get("out"), cls):
            raise RuntimeError(_FIXED)
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
            aliased = (
                isinstance(first, cls)
                and type(result) is Tensor
                and result.untyped_storage() is first.untyped_storage()
            )
            return result.as_subclass(cls) if aliased else result


class Quantized(nn.Module):
    """Goes in front of a module's own class. The weights are not parameters, which `.half()` would round."""

    _names: ClassVar[tuple[str, ...]] = ("weight",)
    _transposed: ClassVar[bool] = False
    _packed: dict[str, QuantizedWeight]
    _dtype: torch.dtype  # that the weights would have
    _as_stock = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs) if self._as_stock else self._run(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError

    @classmethod
    def _pack(cls, weight: Tensor, scheme: str) -> QuantizedWeight:
        return quantize(weight.T if cls._transposed else weight, scheme)

    def _keep(self, packed: dict[str, QuantizedWeight]) -> None:
        self._packed = packed
        for tensor in tree_leaves(packed):  # or Inductor's CUDA graphs would copy it at every step
            vars(tensor)["_dynamo_static_input_type"] = "unguarded"

    def _dense(self, name: str) -> Tensor:
        weight = self._packed[name].dequantize(self._dtype)
        return weight.T if self._transposed else weight

    def _read(self, name: str) -> Tensor:
        """For code that uses a layer's weight without calling the layer."""
        if compiling_here():
            weight = self._packed[name]
            dense = (weight.data.float() * weight.scales[..., None]).to(self._dtype)
            return dense.T if self._transposed else dense
        return self._dense(name).as_subclass(_ReadOnly)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._names:
            raise RuntimeError(_FIXED)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        like = fn(torch.empty(0, dtype=self._dtype, device=self._packed[self._names[0]].device))
        self._keep({name: weight.to(like.device) for name, weight in self._packed.items()})
        self._dtype = like.dtype
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """As the stock model would load them, and on the host, since the GPU may have no room."""
        destination.update({prefix + name: self._dense(name).contiguous().cpu() for name in self._names})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, *faults: list[str]
    ) -> None:
        missing, _, errors = faults
        given = {name: state.pop(prefix + name, None) for name in self._names}  # from the loader's own copy
        for name, old in self._packed.items():
            if (values := given[name]) is None:
                missing.append(prefix + name)
                continue
            try:
                new = self._pack(values.to(old.device), old.scheme)
                if new.shape != old.shape:
                    raise ValueError(f"its shape, {list(values.shape)}, is not the model's")
            except (TypeError, ValueError) as error:
                errors.append(f"cannot quantise {prefix}{name}: {error}")
                continue
            old.data.copy_(new.data)
            old.scales.copy_(new.scales)
        super()._load_from_state_dict(state, prefix, metadata, strict, *faults)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, type(self).__bases__, self.__getstate__()

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        self._keep(self._packed)


def _autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor


class _Linear(Quantized):
    bias: Tensor | None

    def _run(self, input: Tensor) -> Tensor:
        """On a matrix, which is what the backend can fuse."""
        x, bias = _autocast(input), None if self.bias is None else _autocast(self.bias)
        product = linear(x.reshape(-1, x.shape[-1]), self._packed["weight"], bias)
        return product.view(*x.shape[:-1], product.shape[-1])


class _Conv1D(_Linear):
    _transposed = True


class _Experts(Quantized):
    _names = "gate_up_proj", "down_proj"
    _activation: str

    def _run(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, gate_up, down = _autocast(hidden_states), self._packed["gate_up_proj"], self._packed["down_proj"]
        weights = top_k_weights if top_k_weights.dtype is x.dtype else top_k_weights.float()
        return moe(x, gate_up, down, top_k_index, weights, activation=self._activation).to(hidden_states.dtype)


def _reader(name: str) -> property:
    return property(lambda module: module._read(name))


@functools.cache
def _mixed(kind: Any, stock: type) -> Any:
    readers = {name: _reader(name) for name in kind._names}
    return type(f"Quantized{stock.__name__}", (kind, stock), {"__module__": __name__, **readers})


def _blank(kind: Any, stock: type) -> Any:
    return object.__new__(_mixed(kind, stock))


def is_experts(module: nn.Module) -> bool:
    return type(module).__module__.startswith(("transformers.", __name__)) and hasattr(module, "has_gate")


def _kind(module: nn.Module) -> type[Quantized] | None:
    if isinstance(module, nn.Linear):
        return _Linear
    if (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return _Conv1D
    return _Experts if is_experts(module) else None


def _why_not(module: nn.Module, kind: type[Quantized], owners: Counter[int]) -> str | None:
    if kind is _Linear and type(module) is not nn.Linear:
        return f"it is a {type(module).__name__}, and no plain Linear"
    if kind is _Experts:
        from warploom.patching.selection import experts_fallback_reason

        if reason := experts_fallback_reason(module):
            return reason
    for weight in map(module._parameters.get, kind._names):
        if type(weight) is not nn.Parameter or weight.is_meta or not weight.numel():
            return "its weight is not a plain parameter in memory"
        if owners[id(weight)] > 1:
            return "its weight is tied to another module's"
        if reason := fallback_reason("moe" if kind is _Experts else "linear", weight):
            return reason
    # wl.optimize's own is the only one that is known to call the class's.
    forward = vars(module).get("forward")
    return "its forward has been replaced" if getattr(forward, "covered", forward) else None


def _spared(model: nn.Module) -> dict[nn.Module, str]:
    """Layers that are small, and that rounding would harm the most."""
    spared: dict[nn.Module, str] = {}
    for parent in model.modules():
        for name, child in parent.named_children():
            if name in getattr(parent, "adapter_layer_names", ()):
                spared |= dict.fromkeys(child.modules(), "it belongs to an adapter")
            elif name in ("gate", "router", "shared_expert_gate") and "experts" in parent._modules:
                spared |= dict.fromkeys(child.modules(), "it routes tokens to experts")
    return spared


def choose(model: nn.Module) -> tuple[list[nn.Module], dict[str, str]]:
    """The modules to quantise, and why each other that might be is not. Raises unless it can all be done."""
    owners = Counter(id(weight) for module in model.modules() for weight in module._parameters.values())
    chosen, skipped, spared = [], {}, _spared(model)
    for path, module in model.named_modules():
        if isinstance(module, Quantized) or not (kind := _kind(module)):
            continue
        if reason := spared.get(module) or _why_not(module, kind, owners):
            skipped[path or type(model).__name__] = reason
            continue
        for name, weight in module.named_parameters(path, recurse=False):
            check_finite(name, weight.detach())
        chosen.append(module)
    if not chosen and not scheme_of(model):
        why = next((f"{name} is left because {reason}" for name, reason in skipped.items()), "it has no linear layer")
        raise ValueError(f"quantize can do nothing for this model: {why}")
    return chosen, skipped


@torch.inference_mode(False)  # or load_state_dict could not write to the results
def convert(module: Any, scheme: str) -> None:
    kind: Any = _kind(module)
    packed = {name: kind._pack(getattr(module, name), scheme) for name in kind._names}
    if kind is _Experts:
        from warploom.integrations.transformers.experts import _activation

        module._activation = _activation(module)
    module._dtype = getattr(module, kind._names[0]).dtype
    for name in kind._names:
        delattr(module, name)
    module.__class__ = _mixed(kind, module.__class__)
    module._keep(packed)


def scheme_of(model: nn.Module) -> str | None:
    found = (module._packed.values() for module in model.modules() if isinstance(module, Quantized))
    return next((weight.scheme for weights in found for weight in weights), None)


@contextlib.contextmanager
def as_stock(model: nn.Module, dtype: torch.dtype | None = None) -> Iterator[None]:
    """Each quantised module runs its own class's code, on weights that are dequantised for the call."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, Quantized):
                stack.enter_context(temporarily(module, "_as_stock", True))
                stack.enter_context(temporarily(module, "_dtype", dtype or module._dtype))
        yield
