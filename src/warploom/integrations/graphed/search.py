"""Where a function keeps the modules, tensors and variables that it uses besides its arguments."""

import contextlib
import dis
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from warploom.integrations.graphed.arguments import CONSTANTS

_REACH = 4  # steps from the function to a module or tensor; a module's own tree is followed to its leaves
_MODULE_REACH = 2  # from a module, as through a hook and a dict that it closes over
_HOLDER_REACH = 2  # from another object's attribute to a module, as through a dict of pipelines
_LONGEST = 256  # a longer list or dict is taken for data
_LEAVES = (*CONSTANTS, type, ModuleType)
_TREES = "_parameters", "_buffers", "_modules"
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_BOOKKEEPING = vars(nn.Module()).keys() - {"training"}


class Places:
    """Flat lists, so that comparing them runs no Python for each weight."""

    def __init__(self) -> None:
        self.holders: list[dict[Any, Any]] = []
        self.keys: list[Any] = []
        self.owners: list[Any] = []
        self.names: list[str] = []
        self.vacancies: list[tuple[Any, str]] = []  # attributes that are None, and may get a module or tensor
        self.cells: list[CellType] = []
        self.lists: list[list[Any]] = []
        self.sized: list[Any] = []
        self.tensors: list[Tensor] = []


class _Attribute(NamedTuple):
    owner: Any
    name: str
    value: Any
    reach: int


@lru_cache
def _loaded(code: CodeType, how: str) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname == how}
    return names.union(*(_loaded(inner, how) for inner in code.co_consts if isinstance(inner, CodeType)))


def _attributes(item: Any) -> dict[str, Any]:
    """Its class's, its slots and its own. No property is run."""
    found = {}
    for kind in reversed(type(item).__mro__):
        for name, value in list(vars(kind).items()):
            if isinstance(value, MemberDescriptorType) and name != "__dict__":
                found[name] = getattr(item, name, None)
            elif hasattr(type(value), "__get__"):
                found.pop(name, None)
            else:
                found[name] = value
    own = getattr(item, "__dict__", None)
    return found | own if isinstance(own, dict) else found


def _held(item: Any, reach: int) -> Iterator[nn.Module | Tensor]:
    """The modules and tensors within reach. Another search's places do not count: each capture replaces them."""
    with contextlib.suppress(Exception):  # a dead proxy, or an object with a __getattr__ of its own
        if isinstance(item, nn.Module | Tensor):
            yield item
        elif reach and not isinstance(item, (*_LEAVES, FunctionType, Places)):
            holder = item if isinstance(item, tuple | list | dict) else _attributes(item)
            if len(holder) <= _LONGEST:
                for part in list(holder.values() if isinstance(holder, dict) else holder):  # other threads may add
                    yield from _held(part, reach - 1)


def _leads_to_module(item: Any, reach: int) -> bool:
    return any(isinstance(each, nn.Module) for each in _held(item, reach))


class Search:
    """Fills in `places`. `read` has the tensors that the function was seen to read."""

    def __init__(self, places: Places, read: Iterable[Tensor]) -> None:
        self._places, self._read = places, {id(tensor): tensor for tensor in read}
        self._seen: dict[int, Any] = {}
        self._mentioned: set[str] = set()  # the attributes that the functions' code loads
        self._undecided: list[_Attribute] = []
        self._selective: set[int] = set()  # dicts of which only the used entries count

    def run(self, function: Any) -> None:
        queue = deque((item, _REACH) for item in (function, *self._read.values()))
        while queue:
            self._visit(queue)
            queue += self._indirect()
        for owner, name, value, _ in self._undecided:
            if value is None and name in self._mentioned:
                self._places.vacancies.append((owner, name))

    def _visit(self, queue: deque[tuple[Any, int]]) -> None:
        while queue:
            item, reach = queue.popleft()
            if id(item) in self._seen or isinstance(item, _LEAVES):
                continue
            self._seen[id(item)] = item
            if isinstance(item, Tensor):
                self._places.tensors.append(item)
            elif isinstance(item, nn.Module):
                queue += ((part, _MODULE_REACH) for part in self._module(item))
            elif reach:
                queue += ((part, reach - 1) for part in self._parts(item, reach - 1))

    def _entries(self, holder: dict[Any, Any], keys: Iterable[Any]) -> list[Any]:
        keys = list(keys)
        self._places.holders += [holder] * len(keys)
        self._places.keys += keys
        return [holder[key] for key in keys]

    def _module(self, module: nn.Module) -> list[Any]:
        own = vars(module)
        trees = [own[name] for name in _TREES if isinstance(own.get(name), dict)]  # TorchScript has its own
        hooks = [own[name] for name in _HOOKS if name in own]
        self._places.sized += own, *hooks, *trees
        parts = self._entries(own, own.keys() - _BOOKKEEPING)
        return parts + [part for tree in (*trees, *hooks) for part in self._entries(tree, tree)]

    def _parts(self, item: Any, reach: int) -> list[Any]:
        if isinstance(item, FunctionType):
            cells = [cell for cell in item.__closure__ or () if cell != CellType()]
            self._places.cells += cells
            self._mentioned |= _loaded(item.__code__, "LOAD_ATTR") | _loaded(item.__code__, "LOAD_METHOD")
            named = self._entries(item.__globals__, _loaded(item.__code__, "LOAD_GLOBAL") & item.__globals__.keys())
            return [
                *(cell.cell_contents for cell in cells),
                *named,
                *(item.__defaults__ or ()),
                *(item.__kwdefaults__ or {}).values(),
            ]
        if isinstance(item, MethodType):
            return [item.__self__, item.__func__]
        if isinstance(item, partial):
            return [item.func, *item.args, *item.keywords.values()]
        if isinstance(item, tuple | list):
            parts = list(item) if len(item) <= _LONGEST else []
            if isinstance(item, list) and any(isinstance(p, Tensor) or _leads_to_module(p, 1) for p in parts):
                self._places.lists.append(item)
            return parts
        if isinstance(item, dict):
            if _leads_to_module(item, _HOLDER_REACH):
                self._places.sized.append(item)
            entries = list(item.items()) if len(item) <= _LONGEST else []
            if id(item) in self._selective:
                entries = [(key, value) for key, value in entries if self._used(value)]
                self._selective.update(id(value) for _, value in entries)
            return self._entries(item, (key for key, _ in entries))
        return self._object(item, reach)

    def _object(self, item: Any, reach: int) -> list[Any]:
        """It may count requests or keep logs, which should not cost a capture."""
        parts = [type(item).__call__] if callable(item) else []
        for name, value in _attributes(item).items():
            if name == "__wrapped__" or list(_held(value, 0)):
                parts.append(self._attribute(item, name, value))
            else:
                self._undecided.append(_Attribute(item, name, value, reach))
        return parts

    def _attribute(self, owner: Any, name: str, value: Any) -> Any:
        self._places.owners.append(owner)
        self._places.names.append(name)
        return value

    def _used(self, value: Any) -> list[nn.Module | Tensor]:
        return [each for each in _held(value, _HOLDER_REACH) if isinstance(each, nn.Module) or id(each) in self._read]

    def _indirect(self) -> list[tuple[Any, int]]:
        """The other attributes that matter. Those that the code names go first, so that a request which only points
        back at their model is known for one."""
        chosen = [each for each in self._undecided if each.name in self._mentioned and self._used(each.value)]
        chosen = chosen or [each for each in self._undecided if any(map(self._unseen_but_run, self._used(each.value)))]
        taken = set(map(id, chosen))
        self._undecided = [each for each in self._undecided if id(each) not in taken]
        self._selective.update(id(each.value) for each in chosen)  # a dict may keep counts beside its models
        return [(self._attribute(owner, name, value), reach) for owner, name, value, reach in chosen]

    def _unseen_but_run(self, item: nn.Module | Tensor) -> bool:
        if id(item) in self._seen or isinstance(item, Tensor):
            return False
        return any(id(tensor) in self._read for tensor in (*item.parameters(), *item.buffers()))
