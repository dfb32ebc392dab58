"""Noticing what has happened to a model since an engine was made of it."""

from itertools import repeat
from typing import Any

from torch import nn

from warploom.ops.checksum.api import checksum
from warploom.torch_private.modules import children, hook_tables, hooks, parameters
from warploom.torch_private.tensors import version


def _is_foreign(function: Any) -> bool:
    """Transformers' hooks only record outputs, and `wl.optimize` keeps a model's meaning."""
    if function is None:
        return False
    home = getattr(function, "__module__", None) or ""
    return not home.startswith(("transformers.utils.", "warploom.")) or _is_foreign(getattr(function, "covered", None))


def is_hooked(module: nn.Module) -> bool:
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
        self.places = [
            (f"{path}.{name}", parameters(module), name, None if weight is None else weight.data_ptr())
            for path, module, _ in self.modules
            for name, weight in parameters(module).items()
        ]
        self.weights = [weight.detach() for weight in model.parameters()]
        self.nbytes = sum(weight.nbytes for weight in self.weights)

    def _forwards(self) -> list[Any]:
        return list(map(dict.get, self.attributes, repeat("forward")))

    def _check_modules(self) -> None:
        """Too slow for every submission, which holds up the engine's thread, so it notes what it has passed."""
        seen = list(map(dict, self.tables)), self._forwards()
        for path, module, before in self.modules:
            if children(module) != before:
                raise _changed(f"a part of {path} has been replaced")
            if is_hooked(module):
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
