"""What a plan needs to know about a GPU, as plain data, so that planning works without one."""

import os
from functools import cache
from typing import NamedTuple

import torch

from warploom.runtime.arch import ARCHS, SM90, Arch
from warploom.torch_private import cuda

# A cluster must fit in one GPC, so larger ones cannot reach every SM. By a cluster's blocks, the share that it can.
_H100_CLUSTER_REACH = (1, 1), (2, 1), (3, 0.89), (4, 0.91), (6, 0.78), (8, 0.91)


class Target(NamedTuple):
    """A GPU, or a green context on one. The defaults are an H100 SXM's, which stand in where nothing was measured."""

    name: str
    sms: int
    read_bandwidth: float  # bytes a second
    grain: int = 0  # for a green context: its SMs come in sets of this many, each of which lies in one GPC
    arch: Arch = SM90
    gpcs: int = 8
    l2_bytes: int = 50 << 20
    tensor_rate: float = 1.0  # of an SM, beside an H100's
    cluster_reach: tuple[tuple[int, float], ...] = _H100_CLUSTER_REACH

    def resident_clusters(self, cluster_blocks: int, blocks_per_sm: int) -> int:
        """How many it is sure to hold at once: none of a size that it lacks."""
        if self.grain and cluster_blocks <= self.arch.max_cluster:  # its sets may all lie in different GPCs
            return self.sms // self.grain * (self.grain * blocks_per_sm // cluster_blocks)
        return int(self.sms * dict(self.cluster_reach).get(cluster_blocks, 0)) * blocks_per_sm // cluster_blocks


H100 = Target("h100-sxm", 132, 3.05e12)
# For planning ahead. Only the H100 SXM's bandwidth is measured; the others scale it by the data sheets' figures.
CARDS = {
    target.name: target
    for target in (
        H100,
        Target("h100-pcie", 114, 1.82e12),
        Target("h100-nvl", 132, 3.55e12),
        Target("h200", 132, 4.37e12),
        Target("h20", 78, 3.64e12),
    )
}
_ACHIEVED_SHARE = 0.91  # of the memory's nominal rate, on the H100 SXM
# By raw stream, the green context that it belongs to. Empty in a process that made none, which then pays for none.
group_streams: dict[int, Target] = {}


def current_group(index: int) -> Target | None:
    """The green context of the device's current stream. The CPU's index is -1."""
    return group_streams.get(cuda.current_raw_stream(index)) if group_streams and index >= 0 else None


def describe(index: int) -> Target:
    """What a launch on the device's current stream has to run on: a green context, or else the whole GPU."""
    return current_group(index) or describe_gpu(index)


@cache
def describe_gpu(index: int) -> Target:
    gpu = torch.cuda.get_device_properties(index)
    nominal = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
    arch = ARCHS.get((gpu.major, gpu.minor), SM90)  # any serves for a GPU that is `unsupported`
    return Target(gpu.name, gpu.multi_processor_count, nominal * _ACHIEVED_SHARE, arch=arch)


@cache
def unsupported(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, or None if they can."""
    if device.type != "cuda" or torch.version.cuda is None:
        return f"the tensors are on {device}, not on an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) not in ARCHS:
        return f"{torch.cuda.get_device_name(device)} is not a Hopper GPU (compute capability 9.0)"
    return None


def checked_device(device: torch.device | str | int | None = None) -> torch.device:
    """A caller's `device` argument, with a GPU's index. By default the current GPU, or else the CPU."""
    chosen = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    if chosen.type == "cpu":
        return torch.device("cpu")
    if (chosen.index or 0) >= (gpus := torch.cuda.device_count()) or chosen.type != "cuda":
        raise ValueError(f"device must be the CPU or one of this machine's {gpus} GPUs, not {chosen}")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def hopper_gpu(device: torch.device | str | int | None, users: str) -> torch.device:
    """The same, for `users` that have no fallback."""
    if not torch.cuda.is_available():
        raise RuntimeError(f"{users} run only on a Hopper GPU, but this machine has no GPU")
    if reason := unsupported(gpu := checked_device(device)):
        raise RuntimeError(f"{users} run only on a Hopper GPU, but {reason}")
    return gpu


def free_bytes(device: torch.device) -> int:
    """Of a GPU's memory, counting what PyTorch's allocator holds idle. For the CPU it is all of the host's."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
