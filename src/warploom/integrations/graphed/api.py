"""The callable that `wl.graphed` returns."""

import contextlib
import threading
import warnings
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_unflatten

from warploom.integrations.graphed.arguments import LENGTH, ROWS, Sizes, Template, corner, describe, measure
from warploom.integrations.graphed.kind import Kind, Unpaddable
from warploom.integrations.graphed.lane import Lane, inside_capture, open_lane
from warploom.integrations.graphed.results import Results
from warploom.integrations.graphed.state import State
from warploom.ops.checks import whole
from warploom.ops.routing import GradientGuard
from warploom.runtime.device import current_group, group_streams

MAX_KINDS = 16
MAX_REMEMBERED = 4096
_RESTLESS = 8
_capture_lock = threading.Lock()  # PyTorch allows one capture at a time
_preparing: set[int] = set()  # the thread that holds it, in which a graphed function inside another runs plainly


class _Call(NamedTuple):
    """A graph's tensors, cut to one call's sizes."""

    lane: Lane
    inputs: list[Tensor]
    replay: Callable[[], None]
    outputs: list[Tensor]
    results: Results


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

    def __init__(self, function: Callable[..., Any], rows: list[int], lengths: list[int]) -> None:
        self.__wrapped__, self._rows, self._lengths = function, rows, lengths
        self._lock = threading.Lock()
        self._lanes: dict[Hashable, Lane | None] = {}
        self._kinds: dict[Hashable, list[Kind]] = {}
        self._calls: dict[Hashable, _Call] = {}
        self._state = State(None)
        self._changes = 0  # of the state, since a call last found it unchanged

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphed, (self.__wrapped__, self._rows, self._lengths)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or torch._C._is_tracing() or (_preparing and threading.get_ident() in _preparing):
            return self.__wrapped__(*args, **kwargs)
        key, tensors, strangers = _identify(args, kwargs)
        with self._lock:
            call = None if strangers else self._calls.get(key)
            if call and not call.lane.capturing():
                outputs = self._replay(call, tensors)
                # Asked while the GPU works. A stale graph has harmed nothing, and its results are dropped.
                if self._state.holds():
                    self._changes = 0
                    return self._deliver(call, outputs, tensors)
            if call := self._prepare(key, tensors, strangers, args, kwargs, everything=False):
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
            self._prepare(key, tensors, strangers, args, kwargs, everything=True)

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
        if torch.is_grad_enabled() and (wanting := [t for t in (*tensors, *self._state.tensors) if t.requires_grad]):
            outputs = [GradientGuard.apply(output, *wanting) for output in outputs]
        leaves, structure = call.results.leaves, call.results.structure
        if outputs and structure.is_leaf():
            return outputs[0]
        remaining = iter(outputs)
        return tree_unflatten([next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)

    def _forget(self) -> None:
        for lane in filter(None, self._lanes.values()):
            lane.finish()
        self._lanes, self._kinds, self._calls, self._state = {}, {}, {}, State(None)

    def _prepare(
        self,
        key: tuple[Any, ...],
        tensors: list[Tensor],
        strangers: list[Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        everything: bool,
    ) -> _Call | None:
        """None if the call is to run plainly."""
        sizes = measure(tensors, bool(self._lengths))
        bucket = self._bucket(sizes)
        if not tensors or 0 in sizes or not (bucket or everything) or inside_capture(tensors[0].device):
            return None
        if any(isinstance(item, Tensor) for item in strangers) or any(t.layout is not torch.strided for t in tensors):
            return None
        if not self._state.holds():
            self._forget()
            self._changes += 1
            if self._changes == _RESTLESS:
                message = "graphed captures on every call, since a weight or variable that the function uses changes"
                warnings.warn(f"{message} each time. Pass it as a tensor argument.", RuntimeWarning, stacklevel=3)
        if not (lane := self._lane(tensors, strangers)):
            return None
        form = tuple(item for item in key if not isinstance(item, torch.Size))
        kind = self._kind(form, tensors, sizes, lane, lambda: Template(args, kwargs, sizes, bool(self._lengths)))
        if not kind or kind.plain:
            return None
        axes = kind.template.axes
        rows, lengths = self._rows if ROWS in axes else [1], self._lengths if LENGTH in axes else [1]
        if bucket and not everything:
            wanted = [bucket if LENGTH in axes else bucket._replace(length=1)]
        else:  # the largest first, so that the others fit in its memory
            wanted = [Sizes(*pair) for pair in product(rows[::-1], lengths[::-1])]
        if kind.needs_work(sizes, wanted):
            try:
                self._build(
                    kind, tensors, sizes, [(b, Sizes(_least(rows, b[0]), _least(lengths, b[1]))) for b in wanted]
                )
            except Unpaddable as cause:
                kind.plain = True
                warnings.warn(f"graphed runs such calls eagerly, because {cause}", RuntimeWarning, stacklevel=3)
                return None
            except BaseException:  # see Lane.capture
                self._forget()
                raise
        return None if everything else self._remember(key, kind, sizes, wanted[0])

    def _bucket(self, sizes: Sizes) -> Sizes | None:
        """None above the limits."""
        axes = list(zip((self._rows, self._lengths or [1]), sizes, strict=True))
        if any(size > buckets[-1] for buckets, size in axes):
            return None
        return Sizes(*(buckets[bisect_left(buckets, size)] for buckets, size in axes))

    def _lane(self, tensors: list[Tensor], strangers: list[Any]) -> Lane | None:
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
        place = device, current_group(device.index) if group_streams and device.type == "cuda" else None
        if place not in self._lanes:
            self._lanes[place] = open_lane(device)
        if not (lane := self._lanes[place]):
            return None
        if strangers:
            raise TypeError(
                f"an argument is a {type(strangers[0]).__name__}, in which graphed could not see a change: pass "
                "tensors and plain values in tuples, lists or dicts, and bind anything else with functools.partial"
            )
        for index, tensor in enumerate(tensors):
            if tensor.device != device:
                raise ValueError(f"tensor argument {index} is on {tensor.device}, but another is on {device}")
        if lane.current_stream() != lane.stream:
            lane.follow()
        return lane

    def _kind(
        self, form: Hashable, tensors: list[Tensor], sizes: Sizes, lane: Lane, template: Callable[[], Template]
    ) -> Kind | None:
        """An axis that was once seen to differ from the batch is not the batch when it happens to match."""
        if fitting := [kind for kind in self._kinds.get(form, ()) if kind.template.fits(tensors, sizes)]:
            return min(fitting, key=lambda kind: len(kind.template.axes))
        if sum(map(len, self._kinds.values())) == MAX_KINDS:
            message = (
                f"graphed has seen {MAX_KINDS} kinds of call, which is the limit, and runs new kinds eagerly. "
                "Pass a number that keeps changing as a tensor."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)
            return None
        kind = Kind(self.__wrapped__, template(), lane)
        with self._working():
            kind.inspect(tensors, sizes)
            self._kinds.setdefault(form, []).append(kind)
            self._note_state()
        return kind

    def _build(self, kind: Kind, tensors: list[Tensor], sizes: Sizes, wanted: Sequence[tuple[Sizes, Sizes]]) -> None:
        with self._working():
            for bucket, least in wanted:
                if bucket not in kind.graphs:
                    kind.capture(bucket, least)
                    self._note_state()
                    kind.kept.update(self._state.storages)  # a table that it caches may grow for the next bucket
                kind.compare(tensors, sizes, bucket, least)

    def _note_state(self) -> None:
        read = [tensor for kinds in self._kinds.values() for kind in kinds for tensor in kind.watch.read.values()]
        self._state = State(self.__wrapped__, read)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Weights that autocast has cached would be freed under the graph."""
        cached = torch.is_autocast_cache_enabled()
        with _capture_lock, torch.inference_mode(False), torch.no_grad():
            _preparing.add(threading.get_ident())
            torch.set_autocast_cache_enabled(False)
            try:
                yield
            finally:
                torch.set_autocast_cache_enabled(cached)
                _preparing.clear()
                if not self._state.holds():  # what the function itself changes is no news
                    self._note_state()

    def _remember(self, key: Hashable, kind: Kind, sizes: Sizes, bucket: Sizes) -> _Call:
        def cut(tensors: list[Tensor], patterns: list[Any]) -> list[Tensor]:
            with torch.inference_mode(False):
                return [corner(t, sizes.fill(pattern)) for t, pattern in zip(tensors, patterns, strict=True)]

        if len(self._calls) == MAX_REMEMBERED:
            del self._calls[next(iter(self._calls))]
        replay, inputs, results, patterns = kind.graphs[bucket]
        call = _Call(kind.lane, cut(inputs, kind.template.patterns), replay, cut(results.tensors, patterns), results)
        self._calls[key] = call
        return call


def _least(buckets: list[int], bucket: int) -> int:
    return max((size for size in buckets if size < bucket), default=0) + 1


def graphed(fn: Callable[..., Any], max_batch: int = 64, *, lengths: Iterable[int] | None = None) -> Graphed:
    """`fn`, a function or module of tensors, replayed from CUDA graphs. `.warmup(*example)` captures them ahead.

    Dimension 0 is padded with zeros up to a power of two or `max_batch`, so rows must be independent.
    lengths: the sizes up to which dimension 1 is padded likewise.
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
    return Graphed(fn, [*(1 << power for power in range((max_batch - 1).bit_length())), max_batch], sizes)
