"""A model's arguments as one flat dictionary, however they were passed. torch.compile traces through this."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

PLAIN = (bool, int, float, str, type(None))
Leaves = dict[str, Any]  # by path, such as "x" or "features[0]"
Size = int | str  # an axis's one size, or else one of these
ANY, SEVERAL = "any", "2 or more"
_LEAST = {ANY: 1, SEVERAL: 2}  # never 0: a trace cannot hear a model ask for that, since SymPy answers at once


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _walk(value: Any, path: str, visit: Callable[[str, Any], Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _walk(item, f"{path}[{key!r}]", visit) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_walk(item, f"{path}[{index}]", visit) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return visit(path, value)


@dataclasses.dataclass
class Signature:
    """What a forward takes, and once it is traced, what the trace holds for."""

    positional: list[str]
    defaults: dict[str, Any]
    sizes: dict[str, list[Size]] = dataclasses.field(default_factory=dict)  # of each tensor
    integers: dict[str, torch.dtype] = dataclasses.field(default_factory=dict)  # the tensors that are not floats
    constants: Leaves = dataclasses.field(default_factory=dict)
    results: Any = None  # their pytree structure

    def __deepcopy__(self, memo: Any) -> "Signature":
        """It never changes after the trace, and copying a pytree structure warns."""
        return self

    @classmethod
    def of(cls, model: nn.Module) -> "Signature":
        parameters = inspect.signature(model.forward).parameters.values()
        return cls(
            [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD],
            {each.name: each.default for each in parameters if isinstance(each.default, PLAIN)},
        )

    def name(self, index: int) -> str:
        return self.positional[index] if index < len(self.positional) else f"argument {index}"

    def map(self, given: Arguments, visit: Callable[[str, Any], Any]) -> Arguments:
        args = tuple(_walk(value, self.name(index), visit) for index, value in enumerate(given.args))
        return Arguments(args, {name: _walk(value, name, visit) for name, value in given.kwargs.items()})

    def leaves(self, given: Arguments) -> Leaves:
        """Without those that only repeat a default."""
        found: Leaves = {}

        def visit(path: str, value: Any) -> None:
            if path in found:
                raise TypeError(f"{path} is given twice")
            if not (isinstance(value, PLAIN) and path in self.defaults and value == self.defaults[path]):
                found[path] = value

        self.map(given, visit)
        return found

    def fits(self, path: str, tensor: Tensor) -> bool:
        sizes = self.sizes[path]
        return tensor.dim() == len(sizes) and all(
            tensor.shape[axis] >= _LEAST[size] if isinstance(size, str) else tensor.shape[axis] == size
            for axis, size in enumerate(sizes)
        )

    def tensors(self, leaves: Leaves) -> list[Tensor]:
        """The traced graph's inputs."""
        if len(leaves) != len(self.sizes) + len(self.constants) or any(
            path not in self.sizes and path not in self.constants for path in leaves
        ):
            wanted, found = ", ".join([*self.sizes, *self.constants]), ", ".join(leaves) or "nothing"
            raise TypeError(f"the model was calibrated with {wanted}, but is given {found}")
        for path, constant in self.constants.items():
            if isinstance(leaves[path], Tensor) or leaves[path] != constant:
                raise ValueError(f"{path} must be {constant!r}, as it was when the model was calibrated")
        for path, sizes in self.sizes.items():
            tensor = leaves[path]
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{path} must be a tensor, not a {type(tensor).__name__}")
            if (None if tensor.is_floating_point() else tensor.dtype) != self.integers.get(path):
                kind = self.integers.get(path, "floating-point")
                raise TypeError(f"{path} is {tensor.dtype}, but was {kind} when the model was calibrated")
            if not self.fits(path, tensor):
                raise ValueError(
                    f"{path} has shape {list(tensor.shape)}, but the calibrated model takes "
                    f"[{', '.join(str(size) for size in sizes)}] and nothing empty: the first batch decides a size "
                    "that the model's weights or Python code depend on"
                )
        return [leaves[path] for path in self.sizes]
