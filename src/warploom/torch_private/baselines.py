"""PyTorch's private kernels that the benchmarks and probes use. No operator depends on them."""

import torch

scaled_mm, int_mm, grouped_mm = torch._scaled_mm, torch._int_mm, torch._grouped_mm
addmm_activation = torch._addmm_activation
cslt_compress, cslt_sparse_mm = torch._cslt_compress, torch._cslt_sparse_mm
spin = torch.cuda._sleep  # keeps the current stream busy for so many clock cycles
