"""Importing this registers the backend `"warploom"` with torch.distributed."""

import torch.distributed as dist

from warploom.integrations.distributed.group import BACKEND, RoutingGroup
from warploom.runtime.versions import require
from warploom.torch_private.c10d import batch_p2p_on_inner_groups

__all__: list[str] = []

require("torch")
dist.Backend.register_backend(BACKEND, RoutingGroup, extended_api=True, devices=["cpu", "cuda"])
batch_p2p_on_inner_groups()
