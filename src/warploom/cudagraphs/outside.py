"""Made-up values for the tensors that a function reads besides its arguments.

A write in place changes those under a graph, so what they hold today, such as a gate of zeros, proves nothing.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from warploom.cudagraphs.inspection import dense_in, has_memory
from warploom.ops.aliasing import span

_GAINS = 0.25, 0.75  # positive, as a variance must be, and neither 0 nor 1, which close a gate


class Reads(TorchDispatchMode):
    """Of these `storages`, a later run reads only those from outside."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.storages.update(tensor.untyped_storage() for tensor in dense_in((args, kwargs)))
        return func(*args, **(kwargs or {}))


class StandIns(TorchDispatchMode):
    """Gives each operator made-up copies of the `outside` storages' tensors, which last no longer than its results.

    seeds: shared by the runs that are compared. flag: what every 0 and 1 becomes among integers and booleans.
    """

    supports_higher_order_operators = True

    def __init__(self, outside: Any, device: torch.device, seeds: dict[int, int], flag: bool) -> None:
        super().__init__()
        self._outside, self._device, self._seeds, self._flag = outside, device, seeds, flag

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Other operators may take integers for offsets, which cannot be made up safely.
        counts = torch.Tag.pointwise in getattr(func, "tags", ()) or func is torch.ops.aten._to_copy.default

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
