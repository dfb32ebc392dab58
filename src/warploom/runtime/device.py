"""What a plan needs to know about a card, as plain data, so that planning works without one."""

from functools import cache
from typing import NamedTuple

import torch

HOPPER = (9, 0)


class Device(NamedTuple):
    name: str
    sms: int
    read_bandwidth: float  # bytes a second


H100 = Device("h100-sxm", 132, 3.05e12)
# For planning ahead. Only the H100 SXM's bandwidth is measured; the others scale it by the data sheets' figures.
CARDS = {
    card.name: card
    for card in (
        H100,
        Device("h100-pcie", 114, 1.82e12),
        Device("h100-nvl", 132, 3.55e12),
        Device("h200", 132, 4.37e12),
        Device("h20", 78, 3.64e12),
    )
}
_ACHIEVED_SHARE = 0.91  # of the memory's nominal rate, on the H100 SXM


@cache
def describe(index: int) -> Device:
    card = torch.cuda.get_device_properties(index)
    nominal = 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8
    return Device(card.name, card.multi_processor_count, nominal * _ACHIEVED_SHARE)


@cache
def unsupported(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, or None if they can."""
    if device.type != "cuda" or torch.version.cuda is None:
        return f"the tensors are on {device}, not on an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) != HOPPER:
        return f"{torch.cuda.get_device_name(device)} is not a Hopper GPU (compute capability 9.0)"
    return None


def free_bytes(device: torch.device) -> int:
    """Of a GPU's memory, counting what PyTorch's allocator holds idle."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
