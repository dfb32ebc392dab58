"""`wl.compute_groups`: green contexts, which are disjoint sets of a GPU's SMs, each behind a stream of its own."""

import math
import threading
import weakref
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from warploom.runtime.checks import whole
from warploom.runtime.target import Target, describe_gpu, group_streams, hopper_gpu

# Contexts and streams are never destroyed: a captured graph or PyTorch's allocator may use one at any later time.
_splits: dict[tuple[int, tuple[int, ...]], list["ComputeGroup"]] = {}
_by_stream: dict[int, "ComputeGroup"] = {}
_lock = threading.Lock()


class ComputeGroup:
    """A green context of `sms` SMs of `device`. What is launched or captured on `stream` runs on them alone."""

    def __init__(self, context: Any, device: torch.device, part: Target) -> None:
        self._context, self._target = context, part
        self._spare: list[torch.cuda.Stream] = []
        self.device, self.sms = device, part.sms
        self.stream = self._new_stream()

    def __repr__(self) -> str:
        return f"ComputeGroup(sms={self.sms}, device='{self.device}')"

    def _new_stream(self) -> torch.cuda.Stream:
        from warploom.runtime import driver

        raw = driver.green_stream(self._context)
        group_streams[raw], _by_stream[raw] = self._target, self
        return torch.cuda.ExternalStream(raw, self.device)


def compute_groups(split: int | Sequence[int], *, device: torch.device | str | int | None = None) -> list[ComputeGroup]:
    """Divide a GPU's SMs into disjoint groups. Operators called on a group's stream size their grids to it.

    split: a number of groups, which are equal and as large as can be, or a list of each one's number of SMs.
        The same split gives the same groups again. Groups of different splits may share SMs.
    device: the GPU, by default the current one.
    """
    if isinstance(split, list | tuple):
        wanted: int | tuple[int, ...] = tuple(whole("each of split", sms, 1) for sms in split)
    else:
        wanted = whole("split", split, 1)
    if not wanted:
        raise ValueError("split must ask for at least one group")
    gpu = hopper_gpu(device, "compute groups")
    with _lock, torch.cuda.device(gpu):
        torch.cuda.init()
        sizes = _equal_sizes(gpu.index, wanted) if isinstance(wanted, int) else wanted
        if (gpu.index, sizes) not in _splits:
            _splits[gpu.index, sizes] = _make(gpu, sizes)
        return list(_splits[gpu.index, sizes])


def borrow_stream(stream: torch.cuda.Stream, owner: object) -> torch.cuda.Stream | None:
    """Another stream of the same green context, if `stream` has one. It is `owner`'s alone while that lives."""
    if (group := _by_stream.get(stream.cuda_stream)) is None:
        return None
    with _lock:
        another = group._spare.pop() if group._spare else group._new_stream()
    weakref.finalize(owner, group._spare.append, another)
    return another


def _sets(index: int, count: int, sms: int) -> list[Any]:
    from warploom.runtime import driver

    return driver.split_sms(index, count, sms)


def _grain(index: int) -> int:
    """The smallest set that the driver makes. Before CUDA 13 there is no other way to ask."""
    return _sets(index, 1, 1)[0].sm.smCount


def _equal_sizes(index: int, count: int) -> tuple[int, ...]:
    """The GPU's GPCs are uneven, so the driver may make fewer sets than there are SMs for."""
    total, grain = describe_gpu(index).sms, _grain(index)
    for sms in range(total // count // grain * grain, 0, -grain):
        if len(_sets(index, count, sms)) == count:
            return (sms,) * count
    most = len(_sets(index, total // grain, grain))
    raise ValueError(f"split asks for {count} groups, but this GPU makes at most {most}, of {grain} SMs each")


def _make(gpu: torch.device, sizes: tuple[int, ...]) -> list[ComputeGroup]:
    """The driver makes only equal sets, so unequal groups are each joined from several."""
    from warploom.runtime import driver

    whole, grain = describe_gpu(gpu.index), _grain(gpu.index)
    if odd := [sms for sms in sizes if sms % grain]:
        raise ValueError(f"split asks for a group of {odd[0]} SMs, but this GPU's groups hold multiples of {grain}")
    if sum(sizes) > whole.sms:
        raise ValueError(f"split asks for {sum(sizes)} SMs in all, but this GPU has {whole.sms}")
    unit = math.gcd(*sizes)
    sets = _sets(gpu.index, sum(sizes) // unit, unit)
    if len(sets) * unit < sum(sizes):
        raise ValueError(
            f"split asks for {sum(sizes)} SMs in all, but in sets of {unit} this GPU gives only {len(sets) * unit}"
        )
    unused = iter(sets)
    contexts = [driver.green_context(gpu.index, list(islice(unused, sms // unit))) for sms in sizes]
    targets = [whole._replace(sms=sms, grain=grain) for sms in sizes]
    return [ComputeGroup(context, gpu, target) for context, target in zip(contexts, targets, strict=True)]
