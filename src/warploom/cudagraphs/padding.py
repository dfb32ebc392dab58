"""Whether a bucket's padding shows in a function's results, which are compared bit for bit.

Two paddings of one size show whether its values are read. The call without any shows whether its size is.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from warploom.cudagraphs.arguments import BATCH, LENGTH, Pattern, Results, Sizes, Template, corner
from warploom.cudagraphs.inspection import dense_in, has_memory
from warploom.ops.aliasing import span
from warploom.runtime.launch import on_references
from warploom.torch_private.aten import TO_COPY
from warploom.torch_private.dispatcher import OpOverload, TorchDispatchMode, by_name, direct_call
from warploom.torch_private.pytree import tree_leaves, tree_map, tree_map_only

# These would end the CUDA context over a value that they dislike.
_ASSERTING = "_assert_async", "bernoulli", "binary_cross_entropy", "multinomial", "poisson"
_TF32_BITS = -1 << 13  # of a float32
_GAINS = 0.25, 0.75  # positive, as a variance must be, and neither 0 nor 1, which close a gate
_LOUD = 8  # the second padding's floats, as a multiple of the made-up arguments'


class Padding(NamedTuple):
    """Of a bucket where it does not show."""

    shortest: int  # the least length for which that is known
    patterns: list[Pattern]  # of the results


class _Shows(Exception):
    """The function gives another answer, or none, once its arguments are padded."""


class _Run(NamedTuple):
    results: Results
    values: list[Tensor]  # those, and the floats that were turned into integers on the way; then again with stand-ins


def _alike(a: _Run, b: _Run, plain: _Run) -> bool:
    """Within the part that `plain`, the run without padding, has."""
    axes = [[value.dim() for value in run.values] for run in (a, b, plain)]
    if not (a.results.outline == b.results.outline and axes[0] == axes[1] == axes[2]):
        return False
    parts = [(corner(x, p.shape), corner(y, p.shape)) for x, y, p in zip(a.values, b.values, plain.values, strict=True)]
    return all(x.shape == y.shape and x.dtype == y.dtype and _equal(x, y) for x, y in parts)


def _equal(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())


class Trials:
    """Their values are mostly made up, since a caller's may be zeros, or never be negative until later."""

    def __init__(self, call: Callable[[Sequence[Tensor]], Results], template: Template, bucket: Sizes) -> None:
        self._call, self._template, self._bucket = call, template, bucket
        self._padded = {at for at, pattern in enumerate(template.patterns) if BATCH in pattern or LENGTH in pattern}
        self._mask: int | None = None  # the argument whose zeros hide the other arguments' padding
        self._shapes: dict[Sizes, list[Pattern]] = {}
        self._seeds: dict[int, int] = {}
        self._generator = torch.Generator(template.device).manual_seed(0)

    def verdict(self, least: Sizes, tensors: Sequence[Tensor], sizes: Sizes) -> Padding | None:
        """None if it shows. least: the smallest sizes that the bucket serves. tensors, sizes: of a real call."""
        batch, length = self._bucket
        try:
            shortest = self._shortest(least)
            self._compare(least._replace(length=shortest), 1)
            for near in Sizes(batch - 1, length), Sizes(batch, length - 1):
                if near.batch >= least.batch and near.length >= shortest:
                    self._compare(near, -1)
            own = Sizes(*map(min, sizes, self._bucket))
            if own.batch >= least.batch and own.length >= shortest and own != self._bucket:
                pairs = zip(tensors, self._template.patterns, strict=True)
                self._compare(own, 1, [corner(tensor, own.fill(pattern)) for tensor, pattern in pairs])
            padding = Padding(shortest, self._patterns())
        except _Shows:
            return None
        with contextlib.suppress(_Shows):
            if least.length == 1 < shortest:
                self._compare(least, 1)
                return Padding(1, self._patterns())
        return padding

    def _run(self, tensors: Sequence[Tensor], sign: int, steady: bool = False) -> _Run:
        """First with the outside tensors as they are, so that no cache of the function's is filled from stand-ins."""
        copies, results = [tensor.clone() for tensor in tensors], None
        try:
            with Probe(steady) as probe:
                results = self._call(copies)
            with Probe(steady) as other, StandIns(probe.storages, self._template.device, self._seeds, sign > 0):
                others = self._call(tensors)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) and not (steady or results):  # the graph would not fit either
                raise
            raise _Shows from error
        return _Run(results, results.tensors + probe.deciding + others.tensors + other.deciding)

    def _made_up(self, sizes: Sizes, sign: int, loud: bool = False) -> list[Tensor]:
        """Integers are 1, or 2 in the second padding, which mean something as masks and as indices."""
        tensors = self._template.padded(sizes)
        for tensor in tensors:
            if tensor.is_floating_point() or tensor.is_complex():
                noise = torch.rand(tensor.shape, generator=self._generator, device=tensor.device, dtype=torch.float32)
                tensor.copy_(sign * (_LOUD * (1 + noise) if loud else noise))
            else:
                tensor.fill_(1 + loud)
        return tensors

    def _shortest(self, least: Sizes) -> int:
        """No shorter than any window of the function's. 1 is tried apart, since squeeze() changes axes there."""
        length = min(max(least.length, 2), self._bucket.length)
        while length < self._bucket.length:
            try:
                self._run(self._made_up(least._replace(length=length), 1), 1)
                break
            except _Shows:
                length = min(2 * length, self._bucket.length)
        return length

    def _compare(self, sizes: Sizes, sign: int, given: Sequence[Tensor] = ()) -> None:
        real, loud = given or self._made_up(sizes, sign), self._made_up(self._bucket, sign, loud=True)

        def unpadded(steady: bool = False) -> _Run:
            return self._run(self._template.padded(sizes, real), sign, steady)

        def padded(filled: Iterable[int] = (), steady: bool = False) -> _Run:
            tensors = self._template.padded(self._bucket, real)
            for at in filled:
                corner(tensors[at].copy_(loud[at]), real[at].shape).copy_(real[at])
            return self._run(tensors, sign, steady)

        def hides(at: int) -> bool:
            """The other arguments' padding shows only where this one's is not zero."""
            hidden = not real[at].is_floating_point() and _alike(zeros, padded(self._padded - {at}), plain)
            return hidden and not _alike(padded([at]), padded(self._padded), plain)

        zeros, plain = padded(), unpadded()  # in this order, a table that grows is the same for both
        self._shapes |= {sizes: plain.results.shapes, self._bucket: zeros.results.shapes}
        if not _alike(zeros, padded(self._padded - {self._mask}), plain):
            self._mask = next(filter(hides, sorted(self._padded)), None) if self._mask is None else None
            if self._mask is None:
                raise _Shows
        if not (_alike(plain, zeros, plain) or _alike(steady := unpadded(True), padded(steady=True), steady)):
            raise _Shows

    def _patterns(self) -> list[Pattern]:
        """Each axis of a result must be fixed, or be the batch or the length."""
        batches, lengths = zip(*self._shapes, strict=True)

        def axis(seen: tuple[int | str, ...]) -> int | str:
            if len(set(seen)) == 1:
                return seen[0]
            if seen not in (batches, lengths):
                raise _Shows
            return BATCH if seen == batches else LENGTH

        return [tuple(map(axis, zip(*shapes, strict=True))) for shapes in zip(*self._shapes.values(), strict=True)]


class Probe(TorchDispatchMode):
    """Keeps made-up values from ending the CUDA context, and notes what the run reads.

    steady: compute each operator in float64 and round that coarsely. The order of a sum, which follows the kernel
        and so the sizes, then changes no bit.
    """

    supports_higher_order_operators = True

    def __init__(self, steady: bool) -> None:
        super().__init__()
        self.steady = steady
        self.deciding: list[Tensor] = []  # the inputs of argmax and its like, whose results hide most changes
        self.storages: weakref.WeakSet[Any] = weakref.WeakSet()  # of these, a later run reads only those from outside

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.storages.update(tensor.untyped_storage() for tensor in dense_in((args, kwargs)))
        if self.steady and (ours := direct_call(func)):  # its reference is made of PyTorch's operators
            with _references(), Probe(steady=True):
                return ours(*args, **kwargs)
        if not isinstance(func, OpOverload) or func.namespace != "aten":
            return func(*args, **kwargs)
        name, named = func.overloadpacket.__name__, by_name(func, args, kwargs)
        if name in _ASSERTING:
            raise RuntimeError(f"{name} cannot be given made-up values")
        named |= _within_bounds(named)
        result = func(**named)
        inputs, outputs = dense_in(named), dense_in(result)
        floats, old = [t for t in inputs if t.is_floating_point()], {t.untyped_storage() for t in inputs}
        if not floats or name.startswith("new_") or name.endswith("_like"):  # these read no values
            return result
        attends = name.startswith("_scaled_dot_product")
        if not attends and any(output.numel() and not output.is_floating_point() for output in outputs):
            self.deciding += floats
        if self.steady and not any(output.untyped_storage() in old for output in outputs):
            with contextlib.suppress(RuntimeError):  # no such kernel, or no room: at worst, padding seems to show
                doubles = tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, named)
                if attends:
                    _round_into(outputs[0], _attend(doubles), coarsely=True)
                else:
                    coarsely = torch.Tag.pointwise not in func.tags
                    tree_map(lambda target, value: _round_into(target, value, coarsely), result, func(**doubles))
        return result


@contextlib.contextmanager
def _references() -> Iterator[None]:
    """For this thread alone. One operator may call another."""
    added = {threading.get_ident()} - on_references
    on_references.update(added)
    try:
        yield
    finally:
        on_references.difference_update(added)


def _within_bounds(named: dict[str, Any]) -> dict[str, Any]:
    """An index out of range would end the CUDA context too."""
    table, index, indices = named.get("self", named.get("weight")), named.get("index"), named.get("indices")
    if not isinstance(table, Tensor):
        return {}
    if isinstance(index, Tensor):
        return {"index": index % (table.shape[named["dim"]] if "dim" in named else table.numel())}
    if isinstance(indices, Tensor) and "weight" in named:
        return {"indices": indices % len(table)}
    if isinstance(indices, list | tuple) and all(_is_position(each) for each in tree_leaves(indices)):
        return {"indices": [i if i is None else i % size for i, size in zip(indices, table.shape, strict=False)]}
    return {}


def _is_position(index: Any) -> bool:
    return index is None or (isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64))


def _attend(named: dict[str, Any]) -> Tensor:
    """The fused kernels have no float64."""
    q, k, v = named["query"], named["key"], named["value"]
    mask, causal = named.get("attn_bias", named.get("attn_mask")), named.get("is_causal", False)
    return scaled_dot_product_attention(
        q, k, v, mask, named.get("dropout_p", 0.0), causal, scale=named.get("scale"), enable_gqa=True
    )


def _round_into(target: Any, value: Any, coarsely: bool) -> None:
    """Among a large model's values, some sum would lie on the edge between two float32s."""
    if isinstance(target, Tensor) and isinstance(value, Tensor) and target.is_floating_point():
        target.copy_((value.float().view(torch.int32) & _TF32_BITS).view(torch.float32) if coarsely else value)


class StandIns(TorchDispatchMode):
    """Gives each operator made-up copies of the `outside` storages' tensors, which last no longer than its results.

    A write in place changes those under a graph, so what they hold today, such as a gate of zeros, proves nothing.
    seeds: shared by the runs that are compared. flag: what every 0 and 1 becomes among integers and booleans.
    """

    supports_higher_order_operators = True

    def __init__(self, outside: Any, device: torch.device, seeds: dict[int, int], flag: bool) -> None:
        super().__init__()
        self._outside, self._device, self._seeds, self._flag = outside, device, seeds, flag

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Other operators may take integers for offsets, which cannot be made up safely.
        counts = torch.Tag.pointwise in getattr(func, "tags", ()) or func is TO_COPY

        def stand_in(tensor: Tensor) -> Tensor:
            if not has_memory(tensor) or tensor.device != self._device or tensor.untyped_storage() not in self._outside:
                return tensor
            if tensor.is_floating_point() or tensor.is_complex():
                return self._floats(tensor) if tensor.numel() else tensor
            if counts or tensor.dtype is torch.bool:
                return tensor.masked_fill(tensor == (not self._flag), self._flag)
            return tensor

        args, kwargs = tree_map_only(Tensor, stand_in, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _floats(self, like: Tensor) -> Tensor:
        """A matrix is scaled as a new layer's is, so that a deep model neither overflows nor fades."""
        generator = torch.Generator(self._device).manual_seed(self._seeds.setdefault(like.data_ptr(), len(self._seeds)))
        bound = (3 * len(like) / like.numel()) ** 0.5 if sum(size > 1 for size in like.shape) > 1 else None
        dtype = like.dtype if like.element_size() > 1 else torch.float16  # float8 has no random numbers
        values = torch.empty(span(like) // like.element_size(), dtype=dtype, device=self._device)
        values.uniform_(*((-bound, bound) if bound else _GAINS), generator=generator)
        return values.to(like.dtype).as_strided(like.shape, like.stride())
