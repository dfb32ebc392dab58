"""Dynamo's guards on one call of a function, without its compiled code, and with the guards that it omits."""

import contextlib
import inspect
import logging
import os
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import reset_code, set_eval_frame
from torch._dynamo import config, symbolic_convert
from torch._dynamo.exc import ObservedAttributeError, ObservedKeyError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase, is_stdlib
from torch._dynamo.variables import GetAttrVariable, VariableTracker, dicts

from warploom.attributes import temporarily
from warploom.torch_private.dynamo import thread_stance
from warploom.torch_private.pytree import tensors_in, tree_leaves

_LOGGING = {getattr(logging.Logger, name) for name in ("debug", "info", "warning", "error", "critical", "log")}
_SETTINGS = {  # A version that lacks one behaves as wanted without it.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # or `weight.data = weight.data.T` would pass
    "use_recursive_dict_tags_for_guards": False,
    "suppress_errors": False,
    "allow_rnn": True,
    "ignore_logger_methods": _LOGGING,
    "ignore_logging_functions": _LOGGING,
    "record_runtime_overhead": False,  # profiler marks, which every check would pay for
}


class _Reached(BaseException):
    """Carries a traced graph's inputs out, before the function's side effects are applied."""


def _stop(*inputs: Any) -> None:
    raise _Reached(inputs)


def _entry(function: Callable[..., Any], args: Any, kwargs: Any, marker: Tensor) -> Any:
    """Dynamo guards only what is used, so every result is, and the marker makes a graph even of no work."""
    if not torch.compiler.is_dynamo_compiling():
        return None
    results = tree_leaves(function(*args, **kwargs))
    return marker.clone(), [leaf.clone() if isinstance(leaf, Tensor) else f"{leaf}" for leaf in results]


class Trace:
    """Of a call with at least one tensor. The function never runs. Dynamo raises unless it is one graph."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        # Dynamo keeps its cache in the code object, and its graphs in the globals.
        scope = dict(globals())
        self._entry = FunctionType(_entry.__code__.replace(), scope)
        weakref.finalize(self, reset_code, self._entry.__code__).atexit = False
        self._call = function, args, kwargs, tensors_in((args, kwargs))[0]
        methods: list[tuple[type, str]] = []  # Dynamo does not notice when a class's method is replaced

        def backend(graph: Any, examples: Any) -> Callable[..., Any]:
            methods.extend(_traced_methods())
            return _stop

        with _tracing():  # the inputs are None if Dynamo is switched off
            self.traced_inputs = self._run(torch.compile(self._entry, backend=backend, fullgraph=True, dynamic=False))
        self._methods = [(cls, name, getattr(cls, name, None)) for cls, name in methods]
        scope |= {name: _stop for name in scope if name.startswith("__compiled_fn")}  # without Dynamo's slow wrapper

    def inputs(self) -> Sequence[Any] | None:
        """What the graph would now be given, or None if a guard fails."""
        for cls, name, method in self._methods:
            if getattr(cls, name, None) != method:
                return None
        before = set_eval_frame(False)  # never traces. Unlike torch._dynamo.run, it heeds no thread's stance.
        try:
            return self._run(self._entry)
        finally:
            set_eval_frame(before)

    def _run(self, entry: Callable[..., Any]) -> Any:
        """In the modes of a capture, since one graph serves all."""
        cached = torch.is_autocast_cache_enabled()
        with torch._C._InferenceMode(False):  # which also restores the gradient mode
            torch._C._set_grad_enabled(False)
            torch.set_autocast_cache_enabled(False)
            try:
                return entry(*self._call)
            except _Reached as reached:
                return reached.args[0]
            finally:
                torch.set_autocast_cache_enabled(cached)


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    with (
        config.patch({name: value for name, value in _SETTINGS.items() if hasattr(config, name)}),
        # torch 2.11 fails to put the logging functions in its metrics, and would log a traceback for every trace.
        temporarily(logging.getLogger("torch._dynamo.metrics_context"), "disabled", True),
        # Dynamo drops every guard on the standard library's globals, and os.getenv reads one.
        temporarily(symbolic_convert, "is_stdlib", lambda module: module is not os and is_stdlib(module)),
        thread_stance("default"),
        _guarding_failed_lookups(),
        _guarding_vars(),
    ):
        yield


def _guarding_failed_lookups() -> contextlib.AbstractContextManager[None]:
    """A lookup that raises gets the guard that Dynamo gives to `in` or `hasattr`, so no other key matters."""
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

    return temporarily(InstructionTranslatorBase, "exception_handler", guard_and_handle)


def _guarding_vars() -> contextlib.AbstractContextManager[None]:
    """`get` and `in` raise nothing, and on an object's `__dict__` they install no guard."""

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
    if getattr(owner.source, "member", None) == "__dict__":  # for which `in` installs nothing
        absent = partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=key.as_python_constant())
        install_guard(owner.source.base.make_guard(absent))
    elif hasattr(table := getattr(owner, "_base_vt", owner), "install_dict_contains_guard"):
        table.call_method(translator, "__contains__", [key], {})


def _guard_attribute(owner: Any, name: str) -> None:
    if "attr" in inspect.signature(GuardBuilder.HASATTR).parameters:
        install_guard(owner.source.make_guard(partial(GuardBuilder.HASATTR, attr=name)))
    else:  # torch 2.11
        install_guard(AttrSource(owner.source, name).make_guard(GuardBuilder.HASATTR))


def _traced_methods() -> set[tuple[type, str]]:
    """From a backend, while Dynamo's trace is at hand."""
    trace = InstructionTranslator.current_tx().output
    traced = {id(code) for code in trace.tracing_context.traced_code}
    defined = {(cls, name) for cls in _classes() for name, code in _methods(cls) if id(code) in traced}
    # The class of an object that only inherits a method may be given one of its own.
    used = {type(vars(variable).get("value")) for variable in trace.side_effects.id_to_variable.values()}
    return defined | {(cls, name) for base, name in defined for cls in used if base in cls.__mro__}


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
