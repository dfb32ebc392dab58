"""What a function uses besides its arguments. A graph holds its addresses, and is stale once it changes."""

import dis
from collections import deque
from collections.abc import Iterable
from functools import lru_cache, partial
from itertools import repeat
from operator import attrgetter, is_
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from warploom.integrations.graphed.arguments import CONSTANTS
from warploom.integrations.graphed.watch import has_memory
from warploom.runtime.settings import settings

_REACH = 4  # steps from the function to a module or tensor; a module's own tree is followed to its leaves
_MODULE_REACH = 2  # from a module, as through a hook and a dict that it closes over
_HOLDER_REACH = 2  # from another object's attribute to a module, as through a dict of pipelines
_LONGEST = 256  # a longer list or dict is taken for data
_LEAVES = (*CONSTANTS, type, ModuleType)
_TREES = "_parameters", "_buffers", "_modules"
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}
_version, _contents = attrgetter("_version"), attrgetter("cell_contents")


@lru_cache
def _globals(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return names.union(*(_globals(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _attributes(item: Any) -> dict[str, Any]:
    """Its class's, its slots and its own. No property is run."""
    found = {}
    for kind in reversed(type(item).__mro__):
        for name, value in list(vars(kind).items()):
            if isinstance(value, MemberDescriptorType) and name != "__dict__":
                found[name] = getattr(item, name, None)
            elif not hasattr(type(value), "__get__"):
                found[name] = value
    own = getattr(item, "__dict__", None)
    return found | own if isinstance(own, dict) else found


def _leads_to_module(item: Any, reach: int) -> bool:
    if isinstance(item, nn.Module):
        return True
    if not reach or isinstance(item, (*_LEAVES, Tensor, FunctionType)):
        return False
    holder = item if isinstance(item, tuple | list | dict) else _attributes(item)
    if len(holder) > _LONGEST:
        return False
    parts = list(holder.values() if isinstance(holder, dict) else holder)  # another thread may be adding to it
    return any(_leads_to_module(part, reach - 1) for part in parts)


class State:
    """Flat lists, so that comparing them runs no Python for each weight."""

    def __init__(self, function: Any, read: Iterable[Tensor] = ()) -> None:
        self.holders: list[dict[Any, Any]] = []
        self.keys: list[Any] = []
        self.owners: list[Any] = []
        self.names: list[str] = []
        self.cells: list[CellType] = []
        self.lists: list[list[Any]] = []
        self.sized: list[Any] = []
        self.tensors: list[Tensor] = []
        queue, seen = deque((item, _REACH) for item in (function, *read)), {}
        while queue:
            item, reach = queue.popleft()
            if id(item) in seen or isinstance(item, _LEAVES):
                continue
            seen[id(item)] = item
            if isinstance(item, Tensor):
                self.tensors.append(item)
            elif isinstance(item, nn.Module):
                queue += ((part, _MODULE_REACH) for part in self._module(item))
            elif reach:
                queue += ((part, reach - 1) for part in self._parts(item))
        self.dense = list(filter(has_memory, self.tensors))
        # Kept, so that a stale graph still reads memory that is its own.
        self.storages = [tensor.untyped_storage() for tensor in self.dense]
        # A graph sees writes to the GPU, but not to a CPU scalar, nor to a weight of which a packed copy was made.
        self.versioned = [t for t in self.dense if (t.is_cpu or isinstance(t, nn.Parameter)) and not t.is_inference()]
        self.objects, self.numbers = self._objects(), self._numbers()

    def _entries(self, holder: dict[Any, Any], keys: Iterable[Any]) -> list[Any]:
        keys = list(keys)
        self.holders += [holder] * len(keys)
        self.keys += keys
        return [holder[key] for key in keys]

    def _module(self, module: nn.Module) -> list[Any]:
        own = vars(module)
        trees = [own[name] for name in _TREES if isinstance(own.get(name), dict)]  # TorchScript has its own
        hooks = [own[name] for name in _HOOKS if name in own]
        self.sized += own, *hooks, *trees
        parts = self._entries(own, own.keys() - _BOOKKEEPING)
        return parts + [part for tree in (*trees, *hooks) for part in self._entries(tree, tree)]

    def _parts(self, item: Any) -> list[Any]:
        if isinstance(item, FunctionType):
            cells = [cell for cell in item.__closure__ or () if cell != CellType()]
            self.cells += cells
            named = self._entries(item.__globals__, _globals(item.__code__) & item.__globals__.keys())
            return [*map(_contents, cells), *named, *(item.__defaults__ or ()), *(item.__kwdefaults__ or {}).values()]
        if isinstance(item, MethodType):
            return [item.__self__, item.__func__]
        if isinstance(item, partial):
            return [item.func, *item.args, *item.keywords.values()]
        if isinstance(item, tuple | list):
            parts = list(item) if len(item) <= _LONGEST else []
            if isinstance(item, list) and any(isinstance(p, Tensor) or _leads_to_module(p, 1) for p in parts):
                self.lists.append(item)
            return parts
        if isinstance(item, dict):
            if _leads_to_module(item, _HOLDER_REACH):
                self.sized.append(item)
            return self._entries(item, item) if len(item) <= _LONGEST else []
        return self._object(item)

    def _object(self, item: Any) -> list[Any]:
        """It may count requests or keep logs, which should not cost a capture."""
        kept = {
            name: value
            for name, value in _attributes(item).items()
            if isinstance(value, Tensor) or name == "__wrapped__" or _leads_to_module(value, _HOLDER_REACH)
        }
        self.owners += [item] * len(kept)
        self.names += kept
        return [*kept.values(), type(item).__call__] if callable(item) else list(kept.values())

    def _objects(self) -> list[Any]:
        found = [*map(dict.get, self.holders, self.keys), *map(_contents, self.cells)]
        if self.owners:
            found += map(getattr, self.owners, self.names, repeat(None))
        for items in self.lists:
            found += items
        return found

    def _numbers(self) -> list[Any]:
        found = [*map(Tensor.data_ptr, self.dense), *map(_version, self.versioned), *map(len, self.sized)]
        return [found, settings.disable, torch._C._get_fp32_precision_getter("cuda", "matmul")]

    def holds(self) -> bool:
        now = self._objects()
        return len(now) == len(self.objects) and all(map(is_, now, self.objects)) and self._numbers() == self.numbers
