"""Memory in which a stray read spoils the result and a stray write shows. Every bit is set, which is NaN or -1."""

import contextlib
import math
from unittest import mock

import torch

from warploom.runtime import launch

FENCE = 512  # bytes, which also keeps PyTorch's alignment
CHUNK = 1 << 20
LAYOUTS = ("dense",) * 6 + ("padded", "padded", "sliced", "misaligned", "odd rows", "transposed", "stepped")


def poison(nbytes, device):
    return torch.full((nbytes + -nbytes % FENCE,), 255, dtype=torch.uint8, device=device)


def lay_out(shape, itemsize, layout, slack, order=None):
    """Strides, offset and span, in elements. `order` lists the axes from the outermost, and `slack` is at least 1."""
    order, vector = list(order or range(len(shape))), 16 // itemsize
    if layout == "transposed":
        order[-2:] = order[:-3:-1]
    strides, span = [0] * len(shape), 1 + slack * (layout == "stepped")
    for rank, axis in enumerate(reversed(order)):
        strides[axis] = span
        span *= max(1, shape[axis]) + slack * (layout == "sliced" and rank > 0)
        if rank == 0 and layout in ("padded", "sliced"):
            span += -span % vector + slack * vector
        elif rank == 0 and layout == "odd rows":
            span = span + 2 * slack | 1
    return strides, (2 * slack - 1) % vector * (layout == "misaligned"), span


class Memory:
    """The tensors of one case."""

    def __init__(self, device):
        self.device, self.kept, self.chunks = device, [], []

    def place(self, name, values, layout, slack, order=None, written=False, fence=None):
        """A fenced copy of each of `values`, all with the same strides and alignment. fence: in place of poison."""
        size = values.element_size()
        strides, offset, span = lay_out(values.shape[1:], size, layout, slack, order)
        pitch = (span + offset) * size + FENCE
        pitch += -pitch % FENCE
        whole = poison(len(values) * pitch + FENCE, self.device).view(values.dtype)
        if fence is not None:
            whole.fill_(fence)
        placed = whole.as_strided(values.shape, (pitch // size, *strides), FENCE // size + offset).copy_(values)
        self.keep(name, placed, written)
        return placed

    def keep(self, name, tensor, written=False):
        """No byte of its storage may change, but for its own elements if it is `written`."""
        whole = torch.empty(0, dtype=torch.uint8, device=self.device).set_(tensor.untyped_storage())
        self.kept.append((name, whole, whole.clone(), tensor if written else None))

    def allocate(self, shape, strides, dtype):
        nbytes = math.prod(shape) * dtype.itemsize
        if not self.chunks or self.used + nbytes + 2 * FENCE > len(self.chunks[-1][0]):
            self.chunks.append((poison(4 * nbytes + CHUNK, self.device), [0]))
            self.used = FENCE
        (chunk, fences), start = self.chunks[-1], self.used
        self.used += nbytes + -nbytes % FENCE + FENCE
        fences += start + nbytes, self.used - FENCE
        return chunk.view(dtype).as_strided(shape, strides, start // dtype.itemsize)

    @contextlib.contextmanager
    def standing_in(self):
        """For every way in which the operators get unwritten memory, for results and for scratch."""

        def new_empty(like, *shape, dtype=None):
            shape = tuple(shape[0]) if isinstance(shape[0], tuple | list) else shape
            if like.is_meta:
                return torch.empty(shape, dtype=dtype or like.dtype, device="meta")
            return self.allocate(shape, lay_out(shape, 1, "dense", 1)[0], dtype or like.dtype)

        with (
            mock.patch.object(launch, "allocate", self.allocate),
            mock.patch.object(torch.Tensor, "new_empty", new_empty),
        ):
            yield

    def faults(self):
        """What may have gone wrong, each with a flag on the device."""
        for name, whole, before, written in self.kept:
            if written is not None:
                before.view(written.dtype).as_strided(written.shape, written.stride(), written.storage_offset()).copy_(
                    written
                )
            yield f"{name} or its fence changed", (whole != before).any()
        for chunk, fences in self.chunks:
            starts = torch.tensor(fences).to(self.device, non_blocking=True)
            yield "wrote outside a result or the scratch", (chunk.unfold(0, FENCE, 1)[starts] != 255).any()
