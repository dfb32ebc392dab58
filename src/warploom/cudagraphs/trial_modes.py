"""The dispatch modes under which the trials of a padding run a function on made-up values."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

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
