"""A GPU architecture: what all its GPUs have in common. Needs no torch, since pipelines are planned without it."""

from typing import NamedTuple


class Arch(NamedTuple):
    name: str  # as NVRTC takes it
    sm_shared_bytes: int
    reserved_shared_bytes: int  # of those, what the system takes for each block
    sm_registers: int
    sm_warps: int
    max_cluster: int  # blocks


SM90 = Arch("sm_90a", 228 * 1024, reserved_shared_bytes=1024, sm_registers=64 * 1024, sm_warps=64, max_cluster=8)
ARCHS = {(9, 0): SM90}  # by compute capability
