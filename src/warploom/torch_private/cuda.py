"""What a warm call asks of CUDA, without torch.cuda's Python wrappers. A CPU build lacks most of it."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = vars(torch._C)

current_device: Callable[[], int] = _C.get("_cuda_getDevice")
device_count: Callable[[], int] = _C.get("_cuda_getDeviceCount", int)  # the runtime's own, and not NVML's
current_raw_stream: Callable[[int], int] = _C.get("_cuda_getCurrentRawStream")  # of the device with this index
is_capturing: Callable[[], bool] = _C.get("_cuda_isCurrentStreamCapturing")
# (shape, strides, dtype), on the current device. Inductor's own code allocates so, in a third of torch.empty's time.
empty_strided: Callable[..., torch.Tensor] = _C["_dynamo"].guards._empty_strided_cuda
fp32_precision: Callable[[str, str], str] = _C["_get_fp32_precision_getter"]  # ("cuda", "matmul") and so on


def capturing(tensor: torch.Tensor) -> bool:
    """Whether work on it would go into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
