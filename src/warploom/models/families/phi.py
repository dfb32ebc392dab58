from typing import Any

from warploom.models.families.common import FIELDS, SLIDING, attention, decoder, mlp, rope, windows
from warploom.models.families.registry import family
from warploom.models.spec import ModelSpec


@family("phi3", "Phi3ForCausalLM", FIELDS | {"original_max_position_embeddings"})
def phi3(config: Any) -> ModelSpec:
    """And Phi-4, which is published as one."""
    layers = [(attention(config, window, fused=True), mlp(config, fused=True)) for window in windows(config, SLIDING)]
    return decoder(config, layers, ropes=[rope(config, partial=True)] * len(layers))
