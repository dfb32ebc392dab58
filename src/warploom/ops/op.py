"""`@op`: an operator is declared once, as a class whose annotated fields are its arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

import torch

from warploom.ops import library
from warploom.ops.call import Call
from warploom.ops.dispatch import collect_kernels, run
from warploom.ops.fields import fields_of, generate

_Declared = TypeVar("_Declared", bound=type[Call])


@dataclass_transform(eq_default=False)
def op(name: str, *, results: int = 1) -> Callable[[_Declared], _Declared]:
    """Makes a subclass of `Call` a dataclass, and registers it as `warploom::name`, which returns so many tensors.

    See fields.py for what a field may be. A subclass of an operator is a variant of it, with a schema of its own.
    """

    def declare(cls: _Declared) -> _Declared:
        declared = list(fields_of(dataclass(eq=False)(cls)))
        cls.operator, cls.results = getattr(cls, "operator", name), results
        cls.leaves = [leaf for field in declared for leaf in field.members or [field]]
        slots = [leaf for leaf in cls.leaves if leaf.is_tensor]
        cls.mutable = tuple(slot for slot, leaf in enumerate(slots) if leaf.mutable)
        for leaf in slots[: max(cls.mutable, default=-1) + 1]:
            assert leaf.type is torch.Tensor and not leaf.many, f"{leaf.name} must come after every Mutable field"
        for method in generate(cls, declared, cls.leaves).items():
            setattr(cls, *method)

        def kernel(*arguments: Any) -> Any:
            call = cls.unflatten(*arguments)
            return run(call, call.tensors())

        def fake(*arguments: Any) -> Any:
            call = cls.unflatten(*arguments)
            if call.tensors()[0].device.type == "meta":
                collect_kernels(call.repacked())
            return call.empty()

        schema = (pair for leaf in cls.leaves if not leaf.eager for pair in leaf.parameters().items())
        parameters = ", ".join(f"{kind} {parameter}" for parameter, kind in schema)
        library.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * results)})", kernel, fake)
        cls.overload = getattr(torch.ops.warploom, name).default
        return cls

    return declare
