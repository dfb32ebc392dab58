"""ATen's private operators, most of which appear in traced graphs."""

import torch

_aten = torch.ops.aten

UNSAFE_VIEW = _aten._unsafe_view.default
TO_COPY = _aten._to_copy.default
ASSERT_METADATA = _aten._assert_tensor_metadata.default
# The fast paths of nn.MultiheadAttention and nn.TransformerEncoderLayer.
multi_head_attention, encoder_layer = torch._native_multi_head_attention, torch._transformer_encoder_layer_fwd

zero_all = torch._foreach_zero_
