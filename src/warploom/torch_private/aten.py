"""ATen's private operators, most of which appear in traced graphs."""

import torch

_aten = torch.ops.aten

UNSAFE_VIEW = _aten._unsafe_view.default
TO_COPY = _aten._to_copy.default
ASSERT_METADATA = _aten._assert_tensor_metadata.default
# The fast paths of nn.MultiheadAttention and nn.TransformerEncoderLayer.
multi_head_attention, encoder_layer = torch._native_multi_head_attention, torch._transformer_encoder_layer_fwd

zero_all = torch._foreach_zero_

# Only the benchmarks and probes use these.
scaled_mm, int_mm, grouped_mm = torch._scaled_mm, torch._int_mm, torch._grouped_mm
int4_pack, int4_mm = torch._convert_weight_to_int4pack, torch._weight_int4pack_mm
addmm_activation = torch._addmm_activation
cslt_compress, cslt_sparse_mm = torch._cslt_compress, torch._cslt_sparse_mm
spin = torch.cuda._sleep  # keeps the current stream busy for so many clock cycles
