"""PackedTensor: a packed weight where PyTorch expects a tensor, as in a module. Reads dequantise, and writes raise."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from warploom.formats.packed import PackedWeight
from warploom.formats.registry import FORMATS
from warploom.torch_private import subclasses
from warploom.torch_private.aten import TO_COPY
from warploom.torch_private.dispatcher import by_name, parameters
from warploom.torch_private.pytree import tree_leaves, tree_map_only
from warploom.torch_private.tensors import mark_static_address, shares_storage, without_subclass_overrides

aten = torch.ops.aten
# PyTorch functions that have a kernel for a PackedTensor. Each returns NotImplemented for a call that it cannot take.
OVERRIDES: dict[Callable[..., Any], Callable[..., Any]] = {}


def _refuse_write(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "wl.optimize has quantised this weight, and only load_state_dict can change it: merge any adapter beforehand, "
        "or write to a .clone() and load that"
    )


class _Protected(Tensor):
    """Writes are caught at the dispatcher, which every operator passes, whether from Python, C++ or a traced graph."""

    @classmethod
    @subclasses.never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        given = by_name(func, args, kwargs)
        written = [given.get(each.name) for each in parameters(func) if each.alias_info and each.alias_info.is_write]
        if func.namespace == "c10d" and func.name().endswith("_"):  # the collectives' schemas mark nothing
            written = args
        if any(isinstance(tensor, _Protected) for tensor in tree_leaves(written)):
            _refuse_write()
        protected = bool(args) and isinstance(args[0], _Protected)
        args, kwargs = tree_map_only(_Protected, dense_of, (args, kwargs))
        result = func(*args, **kwargs)
        if not protected:
            return result
        return tree_map_only(Tensor, lambda out: read_only(out) if shares_storage(out, args[0]) else out, result)

    # The ways to a tensor's memory that go round the dispatcher.
    data = property(subclasses.never_compiled(lambda self: read_only(dense_of(self))), _refuse_write)
    __dlpack__ = apply_ = _refuse_write

    def numpy(self, *, force: bool = False) -> Any:
        array = dense_of(self).numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return dense_of(self).tolist()

    def __format__(self, spec: str) -> str:
        return format(dense_of(self), spec) if self.dim() == 0 else super().__format__(spec)


class ReadOnly(_Protected, subclasses.PlainAsParameter):
    """A dequantised weight or a view of one, in which a change would be lost. Its copies and pickles are plain."""

    __torch_function__ = subclasses.no_torch_function

    def __new__(cls, dense: Tensor) -> Any:
        return subclasses.make_alias(cls, dense)

    def __init__(self, dense: Tensor) -> None:
        self.dense = dense

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.dense)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self.dense, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense.__reduce_ex__(protocol)


class _TracedReadOnly(ReadOnly):
    """Dynamo cannot look inside a subclass that has memory of its own, so a graph holds this in its place."""

    def __new__(cls, dense: Tensor) -> Any:
        layout = dense.shape, dense.stride(), dense.storage_offset()
        return subclasses.make_wrapper(cls, *layout, dtype=dense.dtype, device=dense.device)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["dense"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> ReadOnly:
        return read_only(inner["dense"])


def read_only(dense: Tensor) -> ReadOnly:
    return ReadOnly(dense) if type(dense) is Tensor else _TracedReadOnly(dense)


class PackedTensor(_Protected):
    """It has the dense weight's shape and dtype. A cast changes only that dtype, and never a stored value or scale.

    transposed: it stands for the weight's transpose [..., K, N], as GPT-2's layers and gpt-oss's experts hold it.
    """

    def __new__(cls, weight: PackedWeight, dtype: torch.dtype, transposed: bool = False) -> Any:
        return subclasses.make_wrapper(cls, _turned(weight.shape, transposed), dtype=dtype, device=weight.device)

    def __init__(self, weight: PackedWeight, dtype: torch.dtype, transposed: bool = False) -> None:
        self.format_name, self.transposed = weight.format.name, transposed
        self.context = self.format_name, dtype, transposed  # guards ask at every call, and `.dtype` is slow here
        self.part_names = [f"part{index}" for index in range(len(weight.parts))]
        vars(self).update(zip(self.part_names, weight.parts, strict=True))
        if type(weight.parts[0]) is Tensor:  # and not a tracer's
            subclasses.forbid_data_access(self, "a quantised weight has no dense memory; .clone() gives its values")
            for part in weight.parts:
                mark_static_address(part)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return self.part_names, self.context

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> "PackedTensor":
        name, dtype, transposed = context
        parts = tuple(inner[attribute] for attribute in sorted(inner))
        return PackedTensor(PackedWeight(FORMATS[name], parts, _turned(shape, transposed)), dtype, transposed)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor({self.format_name}, shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.to(copy=True)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return PackedTensor, (packed_of(self), self.dtype, self.transposed)

    def share_memory_(self) -> "PackedTensor":
        for part in packed_of(self).parts:
            part.share_memory_()
        return self

    @classmethod
    @subclasses.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in OVERRIDES and (result := OVERRIDES[func](*args, **kwargs)) is not NotImplemented:
            return result
        with without_subclass_overrides():
            return func(*args, **kwargs)

    @classmethod
    @subclasses.never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """What a module does to its tensors leaves them packed."""
        kwargs, tensor = kwargs or {}, args[0]
        if func is aten.copy_.default and isinstance(tensor, cls) and _layout(args[1]) == _layout(tensor):
            for mine, theirs in zip(packed_of(tensor).parts, packed_of(args[1]).parts, strict=True):
                mine.copy_(theirs)
            return tensor
        if func.overloadpacket is aten.to:  # which arrives whole in inference mode
            return func.decompose(*args, **kwargs)
        if func is TO_COPY and (dtype := kwargs.get("dtype") or tensor.dtype).is_floating_point:
            moved = packed_of(tensor).to(kwargs.get("device") or tensor.device, copy=True)
            return cls(moved, dtype, tensor.transposed)
        if func in (aten.detach.default, aten.alias.default):
            with _outside_inference_mode():
                return cls(tree_map_only(Tensor, func, packed_of(tensor)), tensor.dtype, tensor.transposed)
        return super().__torch_dispatch__(func, types, args, kwargs)


torch.serialization.add_safe_globals([PackedTensor])


def _turned(shape: Any, transposed: bool) -> Any:
    return (*shape[:-2], shape[-1], shape[-2]) if transposed else shape


def _layout(tensor: Tensor) -> Any:
    if not isinstance(tensor, PackedTensor):
        return None
    parts = [(part.shape, part.dtype) for part in packed_of(tensor).parts]
    return tensor.format_name, tensor.transposed, tensor.shape, parts


def _outside_inference_mode() -> Any:
    """For what PyTorch will take for a view, and so give a version counter."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()


# Functions, because Dynamo takes a subclass's methods for Tensor's.
def packed_of(tensor: PackedTensor) -> PackedWeight:
    parts, shape = [getattr(tensor, name) for name in tensor.part_names], tuple(tensor.shape)
    return PackedWeight(FORMATS[tensor.format_name], tuple(parts), _turned(shape, tensor.transposed))


def dense_of(tensor: Tensor) -> Tensor:
    """Its values in a plain tensor, which the caller must not write."""
    if not isinstance(tensor, PackedTensor):
        return tensor.dense if isinstance(tensor, ReadOnly) else tensor
    with _outside_inference_mode():
        dense = packed_of(tensor).dequantize(tensor.dtype)
        return dense.mT.contiguous() if tensor.transposed else dense
