"""The callable that `wl.graphed` returns."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import warploom.ops.library  # noqa: F401  (defines the operator that raises in backward)
from warploom.cudagraphs.arguments import Given, Template, identify
from warploom.cudagraphs.inspection import warn
from warploom.cudagraphs.pool import OrderedPool, open_pool
from warploom.cudagraphs.signature import Call, Signature
from warploom.cudagraphs.state import Modules, Unwatchable
from warploom.ops.gradients import GradientGuard
from warploom.runtime import capture
from warploom.runtime.checks import whole
from warploom.runtime.target import current_group, group_streams
from warploom.torch_private.cuda import capturing
from warploom.torch_private.pytree import tree_unflatten
from warploom.torch_private.tracing import compiling_here, is_jit_tracing

MAX_SIGNATURES = 16
MAX_CACHED_CALLS = 4096
MAX_RECAPTURES = 8  # calls in a row that found their graph stale
_preparing: set[int] = set()  # the thread that captures, in which a graphed function inside another runs eagerly


class Graphed:
    """Call it as the function."""

    def __init__(
        self, function: Callable[..., Any], batches: list[int], lengths: list[int], watch: list[nn.Module] | None
    ) -> None:
        self.__wrapped__, self._batches, self._lengths, self._watch = function, batches, lengths, watch
        self._lock = threading.Lock()
        self._pools: dict[Hashable, OrderedPool | None] = {}
        self._signatures: list[Signature] = []
        self._calls: dict[Hashable, Call] = {}
        self._changes = 0  # of the state, since a call last found it unchanged

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphed, (self.__wrapped__, self._batches, self._lengths, self._watch)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if compiling_here() or is_jit_tracing() or (_preparing and threading.get_ident() in _preparing):
            return self.__wrapped__(*args, **kwargs)
        key, tensors, opaque = identify(args, kwargs)
        with self._lock:
            call = None if opaque else self._calls.get(key)
            if call and not call.pool.capturing():
                outputs = self._replay(call, tensors)
                # Asked while the GPU works. A stale graph has harmed nothing, and its results are dropped.
                if call.captured.state.holds():
                    self._changes = 0
                    return self._deliver(call, outputs, tensors)
                call = None  # so that its pool can be freed
            if call := self._prepare(Given(args, kwargs, self._batches, self._lengths)):
                return self._deliver(call, self._replay(call, tensors), tensors)
        return self.__wrapped__(*args, **kwargs)

    def warmup(self, /, *args: Any, **kwargs: Any) -> None:
        """Capture every bucket for calls like this one, which may have any batch and length but 0."""
        if threading.get_ident() in _preparing:
            return
        given = Given(args, kwargs, self._batches, self._lengths)
        if not (given.tensors or given.opaque) or 0 in given.sizes:
            warn("warmup captures nothing: give it a call's tensors, with a batch and length above 0")
        with self._lock:
            if self._is_graphable(given) and self._pool(given):
                self._build(given, Signature.warm_up)

    def _replay(self, call: Call, tensors: list[Tensor]) -> list[Tensor]:
        pool, inputs, replay, outputs, _ = call
        if pool.current_stream() != pool.stream:
            pool.follow()
        try:
            for target, tensor in zip(inputs, tensors):  # noqa: B905 - a keyword would cost as much as the loop
                target.copy_(tensor.detach() if tensor.requires_grad else tensor)
            replay()
        except BaseException:  # values left behind would be a later call's padding
            self._forget()
            raise
        return [output.clone() for output in outputs]

    def _deliver(self, call: Call, outputs: list[Tensor], tensors: list[Tensor]) -> Any:
        read, results = call.captured.read, call.captured.graph.result
        if torch.is_grad_enabled() and (wanting := [t for t in (*tensors, *read) if t.requires_grad]):
            outputs = [GradientGuard.apply(output, *wanting) for output in outputs]
        leaves, structure = results.leaves, results.structure
        if outputs and structure.is_leaf():
            return outputs[0]
        remaining = iter(outputs)
        return tree_unflatten([next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)

    def _forget(self) -> None:
        for pool in filter(None, self._pools.values()):
            pool.synchronize()
        self._pools, self._signatures, self._calls = {}, [], {}

    def _is_graphable(self, given: Given) -> bool:
        """Whether a graph could serve the call, if it had the right size."""
        tensors = given.tensors
        if not tensors or 0 in given.sizes or self._changes >= MAX_RECAPTURES or capturing(tensors[0]):
            return False
        subclassed = any(isinstance(item, Tensor) for item in given.opaque)
        return not subclassed and all(tensor.layout is torch.strided for tensor in tensors)

    def _prepare(self, given: Given) -> Call | None:
        """None if the call is to run eagerly."""
        if not (self._is_graphable(given) and (bucket := given.bucket()) and self._pool(given)):
            return None
        changes, known = self._changes, self._signature(given)
        # Asked without the process's lock, which another thread may hold for long.
        lacking = known.lacks_graph(given.sizes, bucket) if known else self._has_room()
        if lacking and not self._build(given, Signature.serve):
            return None
        if self._changes == changes:
            self._changes = 0
        if not (signature := self._signature(given)) or not (call := signature.call(given.sizes, bucket)):
            return None
        if len(self._calls) == MAX_CACHED_CALLS:
            del self._calls[next(iter(self._calls))]
        self._calls[given.key] = call
        return call

    def _pool(self, given: Given) -> OrderedPool | None:
        device = next((tensor.device for tensor in given.tensors if not tensor.is_cpu), given.tensors[0].device)
        place = device, current_group(device.index) if group_streams and device.type == "cuda" else None
        if place not in self._pools:
            self._pools[place] = open_pool(device)
        if not (pool := self._pools[place]):
            return None
        if given.opaque:
            raise TypeError(
                f"an argument is a {type(given.opaque[0]).__name__}, in which graphed could not see a change: pass "
                "tensors and plain values in tuples, lists or dicts, and bind anything else with functools.partial"
            )
        for index, tensor in enumerate(given.tensors):
            if tensor.device != device:
                raise ValueError(f"tensor argument {index} is on {tensor.device}, but another is on {device}")
        if pool.current_stream() != pool.stream:
            pool.follow()
        return pool

    def _signature(self, given: Given) -> Signature | None:
        """An axis that was once seen to differ from the batch is not the batch when it happens to match."""
        fitting = [each for each in self._signatures if each.template.fits(given)]
        return min(fitting, key=lambda each: len(each.template.axes), default=None)

    def _has_room(self) -> bool:
        if not (room := len(self._signatures) < MAX_SIGNATURES):
            warn(
                f"has seen {MAX_SIGNATURES} call signatures, which is the limit, and runs new ones eagerly. "
                "Pass a number that keeps changing as a tensor."
            )
        return room

    def _drop_stale(self) -> None:
        states = {captured.state for signature in self._signatures for captured in signature.graphs.values()}
        if all(state.holds() for state in states):
            return
        self._forget()
        self._changes += 1
        if self._changes == MAX_RECAPTURES:
            warn(
                "runs the function eagerly from now on, since a weight or variable that it uses has changed before "
                f"each of {MAX_RECAPTURES} calls. Pass it as a tensor argument, or name the modules to check in watch=."
            )

    def _build(self, given: Given, work: Callable[[Signature, Given], None]) -> bool:
        """Have the call's signature capture graphs. False if it is to run eagerly."""
        with _capture_modes():
            self._drop_stale()
            if self._changes >= MAX_RECAPTURES:
                return False
            if not (signature := self._signature(given) or self._new_signature(given)) or signature.eager:
                return False
            try:
                work(signature, given)
            except Unwatchable as cause:
                signature.eager = True
                warn(f"runs such calls eagerly, because {cause}. To replay them, name the modules to check in watch=.")
            except BaseException:  # see GraphPool
                self._forget()
                raise
            finally:
                for watched in filter(None, (each.watched for each in self._signatures)):
                    watched.refresh()  # what the function itself has changed is no news
        return not signature.eager

    def _new_signature(self, given: Given) -> Signature | None:
        if not self._has_room() or not (pool := self._pool(given)):
            return None
        template = Template(given)
        watched = None if self._watch is None else Modules(self._watch, template.device)
        signature = Signature(self.__wrapped__, template, pool, watched)
        signature.inspect(given.tensors, given.sizes)
        self._signatures.append(signature)
        return signature


@contextlib.contextmanager
def _capture_modes() -> Iterator[None]:
    """Weights that autocast has cached would be freed under the graph."""
    cached = torch.is_autocast_cache_enabled()
    with capture.lock, torch.inference_mode(False), torch.no_grad():
        _preparing.add(threading.get_ident())
        torch.set_autocast_cache_enabled(False)
        try:
            yield
        finally:
            torch.set_autocast_cache_enabled(cached)
            _preparing.clear()


def graphed(
    fn: Callable[..., Any],
    max_batch: int = 64,
    *,
    lengths: Iterable[int] | None = None,
    watch: Iterable[nn.Module] | None = None,
) -> Graphed:
    """`fn` replayed from CUDA graphs. Call the result as `fn`; its `warmup(*example)` captures every bucket ahead.

    Results are new tensors. Calls above the limits, empty ones and those on the CPU run `fn` itself.

    fn: a function or module, which may be compiled. Its arguments and results are tensors and plain values (numbers,
        strings, None, dtypes), nested in tuples, lists, dicts or any registered pytree type.
    max_batch: dimension 0 is padded with zeros up to the next power of two, or to this. Where padding would change
        the results, each size gets a graph of its own.
    lengths: the sizes up to which dimension 1 is padded likewise, such as (128, 512).
    watch: check only these modules' weights, layers, hooks and `training` flags, and freeze all else. By default Dynamo
        traces `fn`, and every call checks all that it reads.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, not {type(fn).__name__}")
    max_batch = whole("max_batch", max_batch, 1)
    if lengths is not None and (not isinstance(lengths, Iterable) or getattr(lengths, "ndim", 1) != 1):
        raise TypeError(f"lengths must list sizes, such as (128, 512), not be {lengths!r}")
    sizes = [] if lengths is None else sorted({whole("each of lengths", length, 1) for length in lengths})
    if lengths is not None and not sizes:
        raise ValueError("lengths is empty: list a size, or pass None")
    batches = [*(1 << power for power in range((max_batch - 1).bit_length())), max_batch]
    return Graphed(fn, batches, sizes, None if watch is None else _checked_modules(watch))


def _checked_modules(watch: Any) -> list[nn.Module]:
    """A container module could be listed, but would then go unwatched itself."""
    if isinstance(watch, nn.Module) or not isinstance(watch, Iterable):
        raise TypeError(f"watch must list modules, such as [model], not be a {type(watch).__name__}")
    modules = list(watch)
    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(f"watch must list modules, but holds a {type(module).__name__}")
    return modules
