"""What a trace relies on and Dynamo does not guard: a class's methods, and that a key or attribute is missing."""

import contextlib
import inspect
import os
import traceback
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from warploom.attributes import temporarily


@contextlib.contextmanager
def guarding_misses() -> Iterator[None]:
    """A lookup that raises gets the guard that Dynamo gives to `in` or `hasattr`, so no other key matters."""
    from torch._dynamo import symbolic_convert
    from torch._dynamo.exc import ObservedAttributeError, ObservedKeyError
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase, is_stdlib
    from torch._dynamo.variables import VariableTracker

    handle = InstructionTranslatorBase.exception_handler

    def guard_and_handle(translator: Any, error: Any) -> None:
        for frame, _ in traceback.walk_tb(error.__traceback__):  # only Dynamo's frames tell what was sought where
            lookup = frame.f_locals
            owner, key, name = lookup.get("self"), lookup.get("arg", lookup.get("key")), lookup.get("name")
            key = lookup["args"][0] if type(name) is str and name == "__getitem__" and "args" in lookup else key
            if not isinstance(owner, VariableTracker) or not owner.source:
                continue
            if isinstance(error, ObservedKeyError) and isinstance(key, VariableTracker):
                _guard_key(translator, owner, key)
            elif isinstance(error, ObservedAttributeError) and "getattr" in frame.f_code.co_name and type(name) is str:
                _guard_attribute(owner, name)
        handle(translator, error)

    with (
        temporarily(InstructionTranslatorBase, "exception_handler", guard_and_handle),
        _guarding_vars(),
        # Dynamo drops every guard on the standard library's globals, and os.getenv reads one.
        temporarily(symbolic_convert, "is_stdlib", lambda module: module is not os and is_stdlib(module)),
    ):
        yield


def _guarding_vars() -> contextlib.AbstractContextManager[None]:
    """`get` and `in` raise nothing, and on an object's `__dict__` they install no guard."""
    from torch._dynamo.variables import GetAttrVariable, dicts

    def guard_if_missing(table: Any, translator: Any, sought: Any, **_: Any) -> None:
        key = sought[0] if isinstance(sought, list) else sought.vt  # as torch 2.13 and 2.16 pass it
        if table.source and key not in table:
            _guard_key(translator, table, key)

    def guard_and_call(table: Any, translator: Any, name: str, args: list[Any], kwargs: Any) -> Any:
        asks = table.source and table.name == "__dict__" and name in ("get", "__contains__")
        if asks and not table.obj.has_key_in_generic_dict(translator, args[0].as_python_constant()):
            _guard_key(translator, table, args[0])
        return call(table, translator, name, args, kwargs)

    call = GetAttrVariable.call_method
    if hasattr(dicts, "DunderDictVariable"):
        return temporarily(dicts.DunderDictVariable, "install_dict_contains_guard", guard_if_missing)
    return temporarily(GetAttrVariable, "call_method", guard_and_call)  # torch 2.11


def _guard_key(translator: Any, owner: Any, key: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard

    if getattr(owner.source, "member", None) == "__dict__":  # for which `in` installs nothing
        absent = partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=key.as_python_constant())
        install_guard(owner.source.base.make_guard(absent))
    elif hasattr(table := getattr(owner, "_base_vt", owner), "install_dict_contains_guard"):
        table.call_method(translator, "__contains__", [key], {})


def _guard_attribute(owner: Any, name: str) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    if "attr" in inspect.signature(GuardBuilder.HASATTR).parameters:
        install_guard(owner.source.make_guard(partial(GuardBuilder.HASATTR, attr=name)))
    else:  # torch 2.11
        install_guard(AttrSource(owner.source, name).make_guard(GuardBuilder.HASATTR))


class Unguarded:
    def __init__(self) -> None:
        self._methods: set[tuple[type, str]] = set()
        self._seen = self._read()

    def note(self) -> None:
        """From a backend, while Dynamo's trace is at hand."""
        from torch._dynamo.symbolic_convert import InstructionTranslator

        trace = InstructionTranslator.current_tx().output
        traced = {id(code) for code in trace.tracing_context.traced_code}
        defined = {(cls, name) for cls in _classes() for name, code in _methods(cls) if id(code) in traced}
        # The class of an object that only inherits a method may be given one of its own.
        used = {type(vars(variable).get("value")) for variable in trace.side_effects.id_to_variable.values()}
        self._methods = defined | {(cls, name) for base, name in defined for cls in used if base in cls.__mro__}
        self._seen = self._read()

    def _read(self) -> list[Any]:
        return [getattr(cls, name, None) for cls, name in self._methods]

    def holds(self) -> bool:
        return self._read() == self._seen


def _classes() -> list[type]:
    """All of the process's, since a trace tells only the code that it went through."""
    found: list[type] = [object]
    for cls in found:
        children: list[type] = type.__subclasses__(cls)
        found += [child for child in children if child.__base__ is cls]
    return found


def _methods(cls: type) -> Iterator[tuple[str, CodeType]]:
    for name, member in vars(cls).copy().items():
        function = member.__func__ if type(member) is staticmethod or type(member) is classmethod else member
        if type(function) is FunctionType:
            yield name, function.__code__
