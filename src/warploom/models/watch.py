"""Noticing what has happened to a model since an engine was made of it."""

from itertools import repeat
from typing import Any

from warploom.models.loading import is_hooked
from warploom.ops.checksum.api import checksum


def _changed(what: str) -> RuntimeError:
    return RuntimeError(f"{what} since the engine was made; undo that, or make a new engine")


class ModelWatch:
    """The engine keeps the weights' addresses and calls no module, and cached pages depend on the weights' values."""

    def __init__(self, model: Any) -> None:
        self.modules = [(path or "the model", module, dict(module._modules)) for path, module in model.named_modules()]
        modules = [module for _, module, _ in self.modules]
        self.tables = [table for m in modules for table in (m._modules, m._forward_hooks, m._forward_pre_hooks)]
        self.attributes: list[Any] = list(map(vars, modules))
        self._check_modules()
        self.places = [
            (f"{path}.{name}", module._parameters, name, None if weight is None else weight.data_ptr())
            for path, module, _ in self.modules
            for name, weight in module._parameters.items()
        ]
        self.weights = [weight.detach() for weight in model.parameters()]
        self.nbytes = sum(weight.nbytes for weight in self.weights)

    def _forwards(self) -> list[Any]:
        return list(map(dict.get, self.attributes, repeat("forward")))

    def _check_modules(self) -> None:
        """Too slow for every submission, which holds up the engine's thread, so it notes what it has passed."""
        seen = list(map(dict, self.tables)), self._forwards()
        for path, module, children in self.modules:
            if module._modules != children:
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
        for path, parameters, name, address in self.places:
            weight = parameters.get(name)
            if (None if weight is None else weight.data_ptr()) != address:
                raise _changed(f"{path} has been moved or replaced")
            total += 0 if weight is None or weight.is_inference() else weight._version
        return total
