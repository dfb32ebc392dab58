"""FP8 with a scale for each block of 128 x 128, as DeepSeek and Qwen publish it."""

from typing import Any

from torch import Tensor

from warploom.formats.api import QuantizedWeight, unwrap
from warploom.formats.packed import Weight
from warploom.models.spec import unsupported

SCHEME, K_BLOCK = "fp8", 128
_SETTINGS = {"weight_block_size": [K_BLOCK, K_BLOCK], "activation_scheme": "dynamic", "fmt": "e4m3"}


def check(settings: dict[str, Any]) -> None:
    """Which weights are quantised is read from the checkpoint itself, so `modules_to_not_convert` is not needed."""
    for key, wanted in _SETTINGS.items():
        if settings.get(key, wanted) != wanted:
            raise unsupported(f"a quantization_config whose {key} is {settings[key]!r}", [repr(wanted)])


def keys(name: str) -> list[str]:
    return [name, f"{name}_scale_inv"]  # whatever that suggests, the values are multiplied by them


def weight(values: Tensor, scales: Tensor) -> Weight:
    return unwrap(QuantizedWeight(values, scales, SCHEME, block=(K_BLOCK, K_BLOCK)))
