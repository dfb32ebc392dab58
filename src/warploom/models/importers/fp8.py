"""FP8 with a scale for each block of 128 x 128, as DeepSeek and Qwen publish it, or for each tensor."""

import torch

from warploom.models.importers.eight_bit import BLOCK, BLOCK_SHAPE, TENSOR, EightBit
from warploom.models.importers.layout import Rule, Settings, everything, excluding, names, one_of


def rules(settings: Settings) -> list[Rule]:
    one_of(settings, "fmt", among=["e4m3"], default="e4m3")
    static = one_of(settings, "activation_scheme", among=["dynamic", "static"], default="dynamic") == "static"
    if "weight_block_size" not in settings:  # which means blocks to Transformers, and tensors to vLLM
        strategies = [BLOCK, TENSOR]
    else:
        strategies = [
            BLOCK if one_of(settings, "weight_block_size", among=[BLOCK_SHAPE, (*BLOCK_SHAPE,), None]) else TENSOR
        ]
    layout = EightBit("fp8", torch.float8_e4m3fn, strategies, static)
    return [excluding(names(settings, "ignored_layers", "modules_to_not_convert")), everything(layout)]
