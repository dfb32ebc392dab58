"""The precision in which references compute."""

import torch


def exact_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which a reference computes."""
    return torch.promote_types(dtype, torch.float32)


def without_autocast(x: torch.Tensor) -> torch.autocast:
    """Autocast would take a reference's matmuls back to 16 bits."""
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False)


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """What autocast would give PyTorch's own GEMM."""
    kind = tensor.device.type
    spared = kind == "meta" or tensor.dtype is torch.float64 or not torch.is_autocast_enabled(kind)
    return tensor if spared else tensor.to(torch.get_autocast_dtype(kind))
