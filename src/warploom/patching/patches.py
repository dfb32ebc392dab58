"""The methods that `wl.optimize` lays over a module's own. They live on the instance, so no other model sees them."""

import contextlib
import inspect
import itertools
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from warploom.compiler.fusion.outcome import Outcome
from warploom.formats.tensor import PackedTensor
from warploom.patching.report import Report
from warploom.torch_private import dynamo
from warploom.torch_private.cuda import capturing
from warploom.torch_private.tensors import has_static_address, mark_static_address
from warploom.torch_private.tracing import compiling_here

if TYPE_CHECKING:
    from warploom.patching.selection import Selection

GRAPH_LIMIT = 64
CACHE_NAMES = "past_key_values", "cache"  # Transformers has renamed the argument
_serials = itertools.count()


class Session:
    """What the patches of one model share."""

    selection: "Selection | None" = None
    unquantized: Mapping[str, str] = {}  # why, by name
    imported = False  # whether its quantised layers hold a checkpoint's values

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.active = True
        self.notes: list[str] = []
        self.patches: list[Patch] = []
        self._report: Report | None = None
        self._users: list[tuple[int, bool]] = []  # each call's thread, and whether it needs the model alone

    @property
    def report(self) -> Report:
        if self._report is None:
            self._report = Report(self.model)
            for note in self.notes:
                self._report._note(note)
            self.forecast()
        return self._report

    def forecast(self) -> None:
        self.report._start(self.selection.experts if self.selection else [], self.unquantized)

    @contextlib.contextmanager
    def used(self, alone: bool = False) -> Iterator[None]:
        """`wl.compare` exchanges the model's weights and modes for a while, which no other call may see."""
        thread = threading.get_ident()
        self._users.append((thread, alone))
        try:
            if any(other != thread and (alone or sole) for other, sole in self._users.copy()):
                raise RuntimeError("wl.compare needs the model to itself, but two threads are using it")
            yield
        finally:
            self._users.remove((thread, alone))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_report": None, "_users": []}


def _enter(function: Callable[..., Any], unmasked: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if unmasked:  # made inside the graph, the same mask can be proved to hide nothing
        kwargs = {**kwargs, "attention_mask": torch.ones_like(kwargs["attention_mask"])}
    return function(*args, **kwargs)


def _is_weight(item: Any) -> bool:
    return isinstance(item, nn.Parameter | PackedTensor) or has_static_address(item)  # as its parts have


class _Compiled:
    """torch.compile with a cache of its own, since Dynamo counts graphs and learns shapes by code object."""

    def __init__(self, report: Report, **settings: Any) -> None:
        # Not at the top: importing torch 2.11's Inductor starts CUDA, which a child that is forked later cannot use.
        from warploom.compiler.backend import backend, compile_and_report

        self.report, self.graphs_seen = report, 0
        self.calls: list[Any] | None = None  # while it is a list: each graph that runs, its arguments and outputs
        self.synchronises = False  # whether the host reads a tensor's values in some graph

        def warploom(graph: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
            self.synchronises |= any(node.meta.get("unbacked_bindings") for node in graph.graph.nodes)
            return self._reporting(inputs, *compile_and_report(graph, inputs, **settings))

        vars(warploom).update(vars(backend))
        name = f"warploom_{next(_serials)}"
        self.code = _enter.__code__.replace(co_name=name, co_qualname=name)
        self.entry = torch.compile(types.FunctionType(self.code, globals()), backend=warploom, **settings)

    def _reporting(self, inputs: Sequence[Any], compiled: Any, outcomes: list[Outcome]) -> Callable[..., Any]:
        """After a graph break, one graph serves every layer of a kind, so a call with new weights is reported too."""
        self.report._graphs += 1
        sources = [item.source for item in outcomes if item.source is not None]
        telling = next((source for source in sources if _is_weight(inputs[source])), None)
        seen: set[int | None] = set()

        def run(*args: Any) -> Any:
            key = None if telling is None else id(args[telling])
            if key not in seen:
                seen.add(key)
                self.report._record(args, outcomes)
            outputs = compiled(*args)
            if self.calls is not None:
                self.calls.append((compiled, args, outputs))
            return outputs

        return run

    def __call__(self, function: Callable[..., Any], unmasked: bool, /, *args: Any, **kwargs: Any) -> Any:
        limit = max(dynamo.config.recompile_limit, GRAPH_LIMIT)
        # Without the guards, a hook that is added after the first call would never run.
        with dynamo.configured(recompile_limit=limit, skip_nnmodule_hook_guards=False):
            result = self.entry(function, unmasked, args, kwargs)
        if self.graphs_seen != self.report._graphs:
            self.graphs_seen = self.report._graphs
            if dynamo.graph_count(self.code) >= limit:
                message = (
                    f"The model has compiled {limit} times, which is the limit: new call signatures will run without "
                    "warploom. Set TORCH_LOGS=recompiles to see why, or raise torch._dynamo.config.recompile_limit."
                )
                self.report._note(message)
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return result


class Patch:
    """Stands in for one method. A copied or unpickled model gets patches of its own, which compile afresh."""

    method: str

    def __init__(self, module: nn.Module, session: Session) -> None:
        self.module, self.session = module, session
        self.covered = vars(module).get(self.method)  # accelerate and tensor parallelism patch instances too
        self.compiled: dict[str, _Compiled] = {}
        vars(module)[self.method] = self
        session.patches.append(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "compiled": {}}

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` chooses what to pass by reading it."""
        return inspect.signature(self.original())

    @property
    def __code__(self) -> types.CodeType:
        """torch.export reads the name and line of a forward."""
        code: types.CodeType = getattr(type(self.module), self.method).__code__
        return code

    def original(self) -> Callable[..., Any]:
        if self.covered is not None:
            return self.covered
        return partial(getattr(type(self.module), self.method), self.module)

    def forget(self) -> None:
        """Drop all that has been compiled, which may hold on to weights."""
        self.compiled.clear()

    def remove(self) -> None:
        """If another library has since wrapped the patch, it stays in place, and its idle session makes it inert."""
        self.forget()
        if vars(self.module).get(self.method) is self:
            del vars(self.module)[self.method]
            if self.covered is not None:
                vars(self.module)[self.method] = self.covered

    def compiler(self, **settings: Any) -> _Compiled:
        key = repr(settings)
        if key not in self.compiled:
            self.compiled[key] = _Compiled(self.session.report, **settings)
        return self.compiled[key]


class Forward(Patch):
    method = "forward"
    shortcut: Callable[[dict[str, Any]], Any] | None = None  # gives the output of a call from `generate`, or None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if compiling_here():
            if self.session.selection:
                self.session.selection.guard()
            return self.original()(*args, **kwargs)
        with self.session.used():
            return self._run(args, kwargs) if self.session.active else self.original()(*args, **kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.shortcut and (output := self.shortcut(kwargs)) is not None:
            return output
        if self.session.selection:
            self.session.selection.follow()
        _move_cache_lengths(kwargs, self.module)
        return self.compiler()(self.original(), self._hides_nothing(kwargs), *args, **kwargs)

    def _hides_nothing(self, kwargs: dict[str, Any]) -> bool:
        """Eager Transformers makes this check, and its synchronisation, to reach the faster unmasked attention."""
        mask = kwargs.get("attention_mask")
        if type(mask) is not Tensor or mask.dim() != 2 or mask.is_meta or mask.is_floating_point():
            return False
        if hasattr(self.module, "generate") or capturing(mask):
            return False
        return bool((mask == 1).all())


class Decoding(Patch):
    """With a static cache, `generate` compiles the decode step itself, and would do so with plain Inductor."""

    method = "get_compiled_call"

    def __call__(self, compile_config: Any = None) -> Callable[..., Any]:
        chosen = compile_config or self.module._default_compile_config()  # type: ignore[operator]
        settings = chosen.to_dict()
        if not self.session.active or settings.pop("backend") not in ("inductor", "warploom"):
            return self.original()(compile_config)
        return partial(self._step, self.compiler(**settings))

    def _step(self, compiled: _Compiled, /, *args: Any, **kwargs: Any) -> Any:
        _mark_cache_static(kwargs)
        with self.session.used():
            return compiled(self.module, False, *args, **kwargs)


def cache_in(kwargs: dict[str, Any]) -> Any:
    return next((kwargs[name] for name in CACHE_NAMES if name in kwargs), None)


def _static_layers(kwargs: dict[str, Any]) -> list[Any]:
    cache = cache_in(kwargs)
    parts = getattr(cache, "self_attention_cache", cache), getattr(cache, "cross_attention_cache", None)
    return [layer for part in parts for layer in getattr(part, "layers", ()) if getattr(layer, "is_compileable", False)]


def _move_cache_lengths(kwargs: dict[str, Any], module: nn.Module) -> None:
    """A new static cache keeps its length on the CPU until first written, which would put CPU code in the graph."""
    for layer in _static_layers(kwargs):
        length = getattr(layer, "cumulative_length", None)
        if isinstance(length, Tensor) and not getattr(layer, "is_initialized", True):
            layer.cumulative_length = length.to(getattr(module, "device", length.device))


def _mark_cache_static(kwargs: dict[str, Any]) -> None:
    """CUDA graphs need the cache's addresses marked as fixed, which Transformers omits when the prefill is compiled."""
    for layer in _static_layers(kwargs):
        for tensor in vars(layer).values():
            if isinstance(tensor, Tensor):
                mark_static_address(tensor)
