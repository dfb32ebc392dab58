"""What a function uses besides its arguments. A graph has fixed all of it, and is stale once any of it changes."""

import contextlib
import ctypes
import logging
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, compress
from operator import attrgetter, is_
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import reset_code, set_eval_frame
from torch.nn.modules import module as module_globals
from torch.utils._pytree import tree_leaves

from warploom.attributes import temporarily
from warploom.cudagraphs.arguments import CONSTANTS
from warploom.cudagraphs.inspection import has_memory, users_line
from warploom.runtime.settings import settings
from warploom.torch_private.dynamo import own_stance
from warploom.torch_private.dynamo_guards import Unguarded, guarding_misses

_LOGGING = {getattr(logging.Logger, name) for name in ("debug", "info", "warning", "error", "critical", "log")}
_TRACING = {  # Dynamo's settings. A version that lacks one behaves as wanted without it.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # or `weight.data = weight.data.T` would pass
    "use_recursive_dict_tags_for_guards": False,
    "suppress_errors": False,
    "allow_rnn": True,
    "ignore_logger_methods": _LOGGING,
    "ignore_logging_functions": _LOGGING,
}
_TABLES = "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"
_BOOKKEEPING = vars(nn.Module()).keys()
_version = attrgetter("_version")


class Unwatchable(Exception):
    """No graph is known to stay right. The message continues "because"."""


class Memory:
    """Where some tensors lie, and whether they have been written in a way that a graph on `device` would not see."""

    def __init__(self, items: Sequence[Any], device: torch.device) -> None:
        self._dense = [isinstance(item, Tensor) and has_memory(item) and item.device == device for item in items]
        self._other = [not dense for dense in self._dense]
        self.tensors: list[Tensor] = list(compress(items, self._dense))
        # A compiler may have made a packed copy of a weight.
        self._weights = [t for t in self.tensors if isinstance(t, nn.Parameter) and not t.is_inference()]
        self._kept = list(items), [tensor.untyped_storage() for tensor in self.tensors]  # so no address is reused
        self._seen = self._read(items)

    def _read(self, items: Sequence[Any]) -> list[Any]:
        """Runs no Python for each weight."""
        return [
            [*map(Tensor.data_ptr, compress(items, self._dense))],
            [*map(_version, self._weights)],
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
    parts = item.__tensor_flatten__()[0] if hasattr(item, "__tensor_flatten__") else ()
    return id(item), item.is_inference() or item._version, [_value(getattr(item, name)) for name in parts]


def _switches() -> list[Any]:
    """What holds for the whole process, and Dynamo does not guard."""
    precision = torch._C._get_fp32_precision_getter
    hooks = *module_globals._global_forward_hooks, *module_globals._global_forward_pre_hooks
    return [settings.disable, precision("cuda", "matmul"), precision("cuda", "conv"), hooks]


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


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """torch 2.11 fails to put the logging functions in its metrics, and would log a traceback for every trace."""
    config, metrics = torch._dynamo.config, logging.getLogger("torch._dynamo.metrics_context")
    known = {name: value for name, value in _TRACING.items() if hasattr(config, name)}
    with temporarily(metrics, "disabled", True), config.patch(known), own_stance("default"), guarding_misses():
        yield


def _from_cache(entry: Callable[..., Any], *args: Any) -> Any:
    """Never traces, and so gives None once a guard fails. Unlike torch._dynamo.run, it heeds no thread's stance."""
    before = set_eval_frame(False)
    try:
        return entry(*args)
    finally:
        set_eval_frame(before)


class Guards:
    """All that one call reads, at any distance. Dynamo traces the function, and never runs it."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, device: torch.device) -> None:
        # Dynamo keeps its cache in the code object, and its graphs in the globals.
        entry = FunctionType(_entry.__code__.replace(), dict(globals()))
        weakref.finalize(self, reset_code, entry.__code__).atexit = False
        self._call = function, args, kwargs, torch.zeros((), device="cpu")
        self._unguarded = unguarded = Unguarded()

        def backend(graph: Any, examples: Any) -> Callable[..., Any]:
            unguarded.note()
            return _stop

        try:
            with _tracing():
                inputs = self._inputs(torch.compile(entry, backend=backend, fullgraph=True, dynamic=False))
        except Exception as error:
            raise Unwatchable(f"Dynamo cannot trace the function: {_explain(error)}") from error
        if inputs is None:
            raise Unwatchable("Dynamo is switched off")
        self._cached, self.memory = partial(_from_cache, entry), Memory(inputs, device)

    def _inputs(self, entry: Callable[..., Any]) -> Any:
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

    def holds(self) -> bool:
        inputs = self._inputs(self._cached)
        return inputs is not None and self.memory.holds(inputs) and self._unguarded.holds()


def _explain(error: Exception) -> str:
    stack: traceback.StackSummary = getattr(error, "real_stack", None) or traceback.StackSummary()
    cause = str(error).strip().partition("\n")[0]
    return f"{cause}, at {users_line((frame.filename, frame.lineno) for frame in stack[::-1])}"


class Modules:
    """The trees of the modules that the caller has named: all that they hold, but for plain values."""

    def __init__(self, roots: Sequence[nn.Module], device: torch.device) -> None:
        self._roots, self._device = roots, device
        self.note()

    def note(self) -> None:
        """Take what they hold now as right."""
        owns = [vars(module) for root in self._roots for module in root.modules()]
        self._tables = [own[name] for own in owns for name in _TABLES if name in own]
        places = [(own, name) for own in owns for name in _watched(own)]
        self._owners, self._names = [own for own, _ in places], [name for _, name in places]
        self._held = self._objects()
        tensors = [leaf for leaf in tree_leaves(self._held) if isinstance(leaf, Tensor)]
        self._tensors, self.memory = tensors, Memory(tensors, self._device)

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
