"""What a plan needs to know about a card, as plain data, so that planning works without one."""

from functools import cache
from typing import NamedTuple

import torch

HOPPER = (9, 0)


class Target(NamedTuple):
    name: str
    sms: int
    read_bandwidth: float  # bytes a second
    grain: int = 0  # for a compute group: its SMs come in sets of this many, each of which lies in one GPC

    def clusters_in_group(self, cluster_blocks: int, blocks_per_sm: int) -> int:
        """How many a compute group is sure to hold at once. Its sets may all lie in different GPCs."""
        return self.sms // self.grain * (self.grain * blocks_per_sm // cluster_blocks)


H100 = Target("h100-sxm", 132, 3.05e12)
# For planning ahead. Only the H100 SXM's bandwidth is measured; the others scale it by the data sheets' figures.
CARDS = {
    card.name: card
    for card in (
        H100,
        Target("h100-pcie", 114, 1.82e12),
        Target("h100-nvl", 132, 3.55e12),
        Target("h200", 132, 4.37e12),
        Target("h20", 78, 3.64e12),
    )
}
_ACHIEVED_SHARE = 0.91  # of the memory's nominal rate, on the H100 SXM
# By raw stream, the compute group that it belongs to. Empty in a process that made none, which then pays for none.
group_streams: dict[int, Target] = {}


def current_group(index: int) -> Target | None:
    """The compute group of the device's current stream. The CPU's index is -1."""
    return group_streams.get(torch._C._cuda_getCurrentRawStream(index)) if group_streams and index >= 0 else None


def describe(index: int) -> Target:
    """What a launch on the device's current stream has to run on: a compute group, or else the whole card."""
    return current_group(index) or describe_card(index)


@cache
def describe_card(index: int) -> Target:
    card = torch.cuda.get_device_properties(index)
    nominal = 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8
    return Target(card.name, card.multi_processor_count, nominal * _ACHIEVED_SHARE)


@cache
def unsupported(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, or None if they can."""
    if device.type != "cuda" or torch.version.cuda is None:
        return f"the tensors are on {device}, not on an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) != HOPPER:
        return f"{torch.cuda.get_device_name(device)} is not a Hopper GPU (compute capability 9.0)"
    return None


def hopper_gpu(device: torch.device | str | int | None, users: str) -> torch.device:
    """A caller's `device` argument, with its index, for `users` that have no fallback."""
    if not torch.cuda.is_available():
        raise RuntimeError(f"{users} need a Hopper GPU, but this machine has no GPU")
    gpu = torch.device("cuda" if device is None else device)
    if gpu.type != "cuda" or (gpu.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device must be one of this machine's {torch.cuda.device_count()} GPUs, not {gpu}")
    gpu = torch.device("cuda", torch.cuda.current_device() if gpu.index is None else gpu.index)
    if reason := unsupported(gpu):
        raise RuntimeError(f"{users} need a Hopper GPU, but {reason}")
    return gpu


def free_bytes(device: torch.device) -> int:
    """Of a GPU's memory, counting what PyTorch's allocator holds idle."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
