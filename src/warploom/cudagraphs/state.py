"""What a function uses besides its arguments. A graph has fixed all of it, and is stale once any of it changes."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from warploom.cudagraphs.arguments import CONSTANTS
from warploom.cudagraphs.inspection import has_memory, users_lines
from warploom.formats.tensor import PackedTensor
from warploom.runtime.settings import settings
from warploom.torch_private import modules
from warploom.torch_private.cuda import fp32_precision
from warploom.torch_private.dynamo_guards import Trace
from warploom.torch_private.pytree import tensors_in
from warploom.torch_private.subclasses import inner_tensors
from warploom.torch_private.tensors import version

_BOOKKEEPING = vars(nn.Module()).keys()


class Unwatchable(Exception):
    """No graph is known to stay right. The message continues "because"."""


class Memory:
    """Where some tensors lie, and whether they have been written in a way that a graph on `device` would not see."""

    def __init__(self, items: Sequence[Any], device: torch.device) -> None:
        self._dense = [isinstance(item, Tensor) and has_memory(item) and item.device == device for item in items]
        self._packed = [isinstance(item, PackedTensor) and item.device == device for item in items]
        self._other = [not (dense or packed) for dense, packed in zip(self._dense, self._packed, strict=True)]
        parts = chain.from_iterable(map(inner_tensors, compress(items, self._packed)))
        self.tensors: list[Tensor] = [*compress(items, self._dense), *parts]
        # A compiler may have made a packed copy of a weight.
        self._weights = [t for t in self.tensors if isinstance(t, nn.Parameter) and not t.is_inference()]
        storages = [tensor.untyped_storage() for tensor in self.tensors]
        self._kept = list(items), storages, [*map(vars, compress(items, self._packed))]  # so no address is reused
        self._seen = self._read(items)

    def _read(self, items: Sequence[Any]) -> list[Any]:
        """Runs no Python for each weight."""
        return [
            [*map(Tensor.data_ptr, compress(items, self._dense))],
            [*map(id, map(vars, compress(items, self._packed)))],  # its parts change only with its __dict__
            [*map(version, self._weights)],
            [*map(_value, compress(items, self._other))],
            _switches(),
        ]

    def holds(self, items: Sequence[Any]) -> bool:
        return self._read(items) == self._seen


def _value(item: Any) -> Any:
    """What a graph takes from the CPU, it takes by value. Tensors of other layouts are known by their identity."""
    if not isinstance(item, Tensor):
        return repr(item)
    if has_memory(item) and item.is_cpu:
        packed = item.detach().contiguous()
        return ctypes.string_at(packed.data_ptr(), packed.nbytes)
    if has_memory(item):
        return item.data_ptr()
    parts = [_value(part) for part in inner_tensors(item) if part is not item]
    return id(item), item.is_inference() or version(item), parts


def _switches() -> list[Any]:
    """What holds for the whole process, and Dynamo does not guard."""
    hooks = [*chain(*modules.GLOBAL_HOOK_TABLES)]
    return [settings.disable, fp32_precision("cuda", "matmul"), fp32_precision("cuda", "conv"), hooks]


class Guards:
    """All that one call reads, at any distance."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, device: torch.device) -> None:
        try:
            self._trace = Trace(function, args, kwargs)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            line = users_lines(getattr(error, "real_stack", None) or ())[0]
            raise Unwatchable(f"Dynamo cannot trace the function: {cause}, at {line}") from error
        if self._trace.traced_inputs is None:
            raise Unwatchable("Dynamo is switched off")
        self.memory = Memory(self._trace.traced_inputs, device)

    def holds(self) -> bool:
        inputs = self._trace.inputs()
        return inputs is not None and self.memory.holds(inputs)


class Modules:
    """All that some trees of modules hold, but for plain values.

    whole: objects of which every attribute matters, even a plain value or a new one.
    """

    def __init__(self, roots: Sequence[nn.Module], device: torch.device, whole: Iterable[object] = ()) -> None:
        self._roots, self._device, self._whole = roots, device, list(map(vars, whole))
        self.refresh()

    def refresh(self) -> None:
        """Take what they hold now as right."""
        members = [module for root in self._roots for module in root.modules()]
        self._tables = [*self._whole, *chain.from_iterable(map(modules.tables, members))]
        places = [(own, name) for own in map(vars, members) for name in _watched(own)]
        self._owners, self._names = [own for own, _ in places], [name for _, name in places]
        self._held = self._objects()
        self._tensors = list(dict.fromkeys(tensors_in(self._held)))
        self.memory = Memory(self._tensors, self._device)

    def _objects(self) -> list[Any]:
        entries = chain.from_iterable(table.values() for table in self._tables)
        return [*entries, *map(dict.get, self._owners, self._names)]

    def holds(self) -> bool:
        held = self._objects()
        return len(held) == len(self._held) and all(map(is_, held, self._held)) and self.memory.holds(self._tensors)


def _watched(own: dict[str, Any]) -> set[str]:
    """None may make way for a tensor or a module."""
    objects = {name for name, value in own.items() if value is None or not isinstance(value, CONSTANTS)}
    return objects - _BOOKKEEPING | {"training", "forward"}
