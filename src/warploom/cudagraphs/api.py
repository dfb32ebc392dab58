"""The callable that `wl.graphed` returns."""

import contextlib
import sys
import threading
import traceback
import warnings
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import product, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_unflatten

from warploom.cudagraphs.arguments import Sizes, Template, corner, describe, measure
from warploom.cudagraphs.pool import Lane, inside_capture, open_lane
from warploom.cudagraphs.signature import Captured, Kind
from warploom.cudagraphs.state import Modules, Unwatchable
from warploom.ops.gradients import GradientGuard
from warploom.runtime import capture
from warploom.runtime.checks import whole
from warploom.runtime.target import current_group, group_streams
from warploom.runtime.tracing import compiling_here

MAX_KINDS = 16
MAX_EXACT = 64  # graphs of one kind, for sizes whose padding shows
MAX_CACHED_RUNNERS = 4096
RESTLESS = 8  # calls in a row that found their graph stale
_preparing: set[int] = set()  # the thread that captures, in which a graphed function inside another runs plainly


class _Call(NamedTuple):
    """A graph's tensors, cut to one call's sizes."""

    lane: Lane
    inputs: list[Tensor]
    replay: Callable[[], None]
    outputs: list[Tensor]
    captured: Captured


class _Arguments(NamedTuple):
    """Of a call that no remembered one is like."""

    form: Hashable  # its key, but for shapes
    tensors: list[Tensor]
    strangers: list[Any]
    sizes: Sizes
    given: tuple[tuple[Any, ...], dict[str, Any]]


def _identify(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Tensor], list[Any]]:
    key: list[Any] = [torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")]
    tensors: list[Tensor] = []
    strangers: list[Any] = []
    describe((args, kwargs) if kwargs else args, key, tensors, strangers)
    if kwargs:
        key.append(...)
    if group_streams and tensors:
        key.append(current_group(tensors[0].get_device()))
    return tuple(key), tensors, strangers


class Graphed:
    """Call it as the function."""

    def __init__(
        self, function: Callable[..., Any], rows: list[int], lengths: list[int], watch: list[nn.Module] | None
    ) -> None:
        self.__wrapped__, self._rows, self._lengths, self._watch = function, rows, lengths, watch
        self._lock = threading.Lock()
        self._lanes: dict[Hashable, Lane | None] = {}
        self._kinds: dict[Hashable, list[Kind]] = {}
        self._calls: dict[Hashable, _Call] = {}
        self._changes = 0  # of the state, since a call last found it unchanged

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphed, (self.__wrapped__, self._rows, self._lengths, self._watch)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if compiling_here() or torch._C._is_tracing() or (_preparing and threading.get_ident() in _preparing):
            return self.__wrapped__(*args, **kwargs)
        key, tensors, strangers = _identify(args, kwargs)
        with self._lock:
            call = None if strangers else self._calls.get(key)
            if call and not call.lane.capturing():
                outputs = self._replay(call, tensors)
                # Asked while the GPU works. A stale graph has harmed nothing, and its results are dropped.
                if call.captured.state.holds():
                    self._changes = 0
                    return self._deliver(call, outputs, tensors)
                call = None  # so that its pool can be freed
            if call := self._prepare(key, self._arguments(key, tensors, strangers, args, kwargs)):
                return self._deliver(call, self._replay(call, tensors), tensors)
        return self.__wrapped__(*args, **kwargs)

    def warmup(self, /, *args: Any, **kwargs: Any) -> None:
        """Capture every bucket for calls like this one, which may have any batch and length but 0."""
        if threading.get_ident() in _preparing:
            return
        key, tensors, strangers = _identify(args, kwargs)
        if not (tensors or strangers) or 0 in measure(tensors, bool(self._lengths)):
            message = "graphed's warmup captures nothing: give it a call's tensors, with a batch and length above 0"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        with self._lock:
            if given := self._arguments(key, tensors, strangers, args, kwargs):
                self._build(given, None)

    def _replay(self, call: _Call, tensors: list[Tensor]) -> list[Tensor]:
        lane, inputs, replay, outputs, _ = call
        if lane.current_stream() != lane.stream:
            lane.follow()
        try:
            for target, tensor in zip(inputs, tensors):  # noqa: B905 - a keyword would cost as much as the loop
                target.copy_(tensor.detach() if tensor.requires_grad else tensor)
            replay()
        except BaseException:  # values left behind would be a later call's padding
            self._forget()
            raise
        return [output.clone() for output in outputs]

    def _deliver(self, call: _Call, outputs: list[Tensor], tensors: list[Tensor]) -> Any:
        read, results = call.captured.read, call.captured.graph.result
        if torch.is_grad_enabled() and (wanting := [t for t in (*tensors, *read) if t.requires_grad]):
            outputs = [GradientGuard.apply(output, *wanting) for output in outputs]
        leaves, structure = results.leaves, results.structure
        if outputs and structure.is_leaf():
            return outputs[0]
        remaining = iter(outputs)
        return tree_unflatten([next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)

    def _forget(self) -> None:
        for lane in filter(None, self._lanes.values()):
            lane.finish()
        self._lanes, self._kinds, self._calls = {}, {}, {}

    def _arguments(
        self, key: tuple[Any, ...], tensors: list[Tensor], strangers: list[Any], args: Any, kwargs: Any
    ) -> _Arguments | None:
        """None if no graph can serve the call, whatever its size."""
        sizes = measure(tensors, bool(self._lengths))
        if not tensors or 0 in sizes or self._changes >= RESTLESS or inside_capture(tensors[0].device):
            return None
        if any(isinstance(item, Tensor) for item in strangers) or any(t.layout is not torch.strided for t in tensors):
            return None
        form = tuple(item for item in key if not isinstance(item, torch.Size))
        return _Arguments(form, tensors, strangers, sizes, (args, kwargs))

    def _prepare(self, key: Hashable, given: _Arguments | None) -> _Call | None:
        """None if the call is to run plainly."""
        if not given or not (bucket := self._bucket(given)) or not self._lane(given):
            return None
        changes = self._changes
        if self._lacks_graph(given, bucket) and not self._build(given, bucket):
            return None
        if self._changes == changes:
            self._changes = 0
        kind = self._kind(given)
        sizes = kind.route(given.sizes, bucket) if kind else None
        if not kind or kind.plain or not sizes or not (captured := kind.graphs.get(sizes)):
            return None
        results, padding = captured.graph.result, None if sizes == given.sizes else kind.paddings[bucket]

        def cut(tensors: list[Tensor], patterns: list[Any]) -> list[Tensor]:
            with torch.inference_mode(False):
                return [corner(t, given.sizes.fill(pattern)) for t, pattern in zip(tensors, patterns, strict=True)]

        if len(self._calls) == MAX_CACHED_RUNNERS:
            del self._calls[next(iter(self._calls))]
        inputs = cut(captured.inputs, kind.template.patterns)
        outputs = cut(results.tensors, padding.patterns) if padding else results.tensors
        call = self._calls[key] = _Call(kind.lane, inputs, captured.graph.replay, outputs, captured)
        return call

    def _bucket(self, given: _Arguments) -> Sizes | None:
        """None above the limits."""
        axes = list(zip((self._rows, self._lengths_of(given)), given.sizes, strict=True))
        if any(size > buckets[-1] for buckets, size in axes):
            return None
        return Sizes(*(buckets[bisect_left(buckets, size)] for buckets, size in axes))

    def _lengths_of(self, given: _Arguments) -> list[int]:
        return self._lengths if self._lengths and any(tensor.dim() > 1 for tensor in given.tensors) else [1]

    def _lane(self, given: _Arguments) -> Lane | None:
        device = next((tensor.device for tensor in given.tensors if not tensor.is_cpu), given.tensors[0].device)
        place = device, current_group(device.index) if group_streams and device.type == "cuda" else None
        if place not in self._lanes:
            self._lanes[place] = open_lane(device)
        if not (lane := self._lanes[place]):
            return None
        if given.strangers:
            raise TypeError(
                f"an argument is a {type(given.strangers[0]).__name__}, in which graphed could not see a change: pass "
                "tensors and plain values in tuples, lists or dicts, and bind anything else with functools.partial"
            )
        for index, tensor in enumerate(given.tensors):
            if tensor.device != device:
                raise ValueError(f"tensor argument {index} is on {tensor.device}, but another is on {device}")
        if lane.current_stream() != lane.stream:
            lane.follow()
        return lane

    def _all_kinds(self) -> list[Kind]:
        return [kind for kinds in self._kinds.values() for kind in kinds]

    def _kind(self, given: _Arguments) -> Kind | None:
        """An axis that was once seen to differ from the batch is not the batch when it happens to match."""
        fitting = (kind for kind in self._kinds.get(given.form, ()) if kind.template.fits(given.tensors, given.sizes))
        return min(fitting, key=lambda kind: len(kind.template.axes), default=None)

    def _lacks_graph(self, given: _Arguments, bucket: Sizes) -> bool:
        """Whether there is work to do. Asked without the process's lock, which another thread may hold for long."""
        if not (kind := self._kind(given)):
            return self._has_room()
        if kind.plain or not (sizes := kind.route(given.sizes, bucket)):
            return not kind.plain
        if sizes in kind.graphs:
            return not kind.graphs[sizes].state.holds()
        return sizes == bucket or _has_room_for_exact(kind)

    def _has_room(self) -> bool:
        if not (room := len(self._all_kinds()) < MAX_KINDS):
            _warn(
                f"has seen {MAX_KINDS} kinds of call, which is the limit, and runs new kinds eagerly. "
                "Pass a number that keeps changing as a tensor."
            )
        return room

    def _drop_stale(self) -> None:
        states = {captured.state for kind in self._all_kinds() for captured in kind.graphs.values()}
        if all(state.holds() for state in states):
            return
        self._forget()
        self._changes += 1
        if self._changes == RESTLESS:
            _warn(
                "runs the function eagerly from now on, since a weight or variable that it uses has changed before "
                f"each of {RESTLESS} calls. Pass it as a tensor argument, or name the modules to check in watch=."
            )

    def _build(self, given: _Arguments, bucket: Sizes | None) -> bool:
        """Capture the graph that serves the call, or with no bucket, every bucket's. False if it is to run plainly."""
        if not self._lane(given):
            return False
        with _capturing():
            self._drop_stale()
            if self._changes >= RESTLESS or not (kind := self._kind(given) or self._new_kind(given)) or kind.plain:
                return False
            try:
                if bucket:
                    self._serve(kind, given, bucket)
                else:
                    self._warm_up(kind, given)
            except Unwatchable as cause:
                kind.plain = True
                _warn(f"runs such calls eagerly, because {cause}. To replay them, name the modules to check in watch=.")
            except BaseException:  # see GraphPool
                self._forget()
                raise
            finally:
                for watched in filter(None, (each.watched for each in self._all_kinds())):
                    watched.note()  # what the function itself has changed is no news
        return not kind.plain

    def _new_kind(self, given: _Arguments) -> Kind | None:
        if not self._has_room() or not (lane := self._lane(given)):
            return None
        template = Template(*given.given, given.sizes, bool(self._lengths))
        watched = None if self._watch is None else Modules(self._watch, template.device)
        kind = Kind(self.__wrapped__, template, lane, watched)
        kind.inspect(given.tensors, given.sizes)
        self._kinds.setdefault(given.form, []).append(kind)
        return kind

    def _least(self, given: _Arguments, bucket: Sizes) -> Sizes:
        axes = zip((self._rows, self._lengths_of(given)), bucket, strict=True)
        return Sizes(*(max((size for size in buckets if size < top), default=0) + 1 for buckets, top in axes))

    def _serve(self, kind: Kind, given: _Arguments, bucket: Sizes) -> None:
        if given.sizes != bucket:
            kind.try_padding(bucket, self._least(given, bucket), given.tensors, given.sizes)
        sizes = kind.route(given.sizes, bucket) or bucket
        if sizes not in kind.graphs and (sizes == bucket or _has_room_for_exact(kind)):
            kind.capture(sizes, given.tensors)
            kind.exact += sizes != bucket

    def _warm_up(self, kind: Kind, given: _Arguments) -> None:
        """The largest first, so that the others fit in its memory."""
        rows = self._rows if any(tensor.dim() for tensor in given.tensors) else [1]
        for bucket in map(Sizes._make, product(rows[::-1], self._lengths_of(given)[::-1])):
            kind.try_padding(bucket, self._least(given, bucket), given.tensors, given.sizes)
            if bucket not in kind.graphs and kind.paddings[bucket]:
                kind.capture(bucket, ())
        if own := self._bucket(given):
            self._serve(kind, given, own)


def _has_room_for_exact(kind: Kind) -> bool:
    if not (room := kind.exact < MAX_EXACT):
        _warn(
            f"has captured {MAX_EXACT} exact sizes, which is the limit, and runs new ones eagerly. "
            "Padding shows in the function's results: pad the arguments yourself, to a few sizes."
        )
    return room


def _warn(message: str) -> None:
    """From the caller's line."""
    frames = traceback.walk_stack(sys._getframe())
    ours = sum(1 for _ in takewhile(lambda step: step[0].f_code.co_filename == __file__, frames))
    warnings.warn(f"graphed {message}", RuntimeWarning, stacklevel=ours + 1)


@contextlib.contextmanager
def _capturing() -> Iterator[None]:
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
    """`fn`, a function or module of tensors, replayed from CUDA graphs. `.warmup(*example)` captures them ahead.

    Dimension 0 is padded with zeros up to a power of two or `max_batch`. Where that shows, each size gets a graph.
    lengths: the sizes up to which dimension 1 is padded likewise.
    watch: check only these modules' weights, parts and hooks, and freeze all else. By default Dynamo traces `fn`,
        and every call checks all that it reads.
    Results are new tensors. Larger calls, empty ones and those on the CPU run `fn` itself.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, not {type(fn).__name__}")
    max_batch = whole("max_batch", max_batch, 1)
    if lengths is not None and (not isinstance(lengths, Iterable) or getattr(lengths, "ndim", 1) != 1):
        raise TypeError(f"lengths must list sizes, such as (128, 512), not be {lengths!r}")
    sizes = [] if lengths is None else sorted({whole("each of lengths", length, 1) for length in lengths})
    if lengths is not None and not sizes:
        raise ValueError("lengths is empty: list a size, or pass None")
    rows = [*(1 << power for power in range((max_batch - 1).bit_length())), max_batch]
    return Graphed(fn, rows, sizes, None if watch is None else _checked_modules(watch))


def _checked_modules(watch: Any) -> list[nn.Module]:
    """A container module could be listed, but would then go unwatched itself."""
    if isinstance(watch, nn.Module) or not isinstance(watch, Iterable):
        raise TypeError(f"watch must list modules, such as [model], not be a {type(watch).__name__}")
    modules = list(watch)
    for module in modules:
        if not isinstance(module, nn.Module):
            raise TypeError(f"watch must list modules, but holds a {type(module).__name__}")
    return modules
