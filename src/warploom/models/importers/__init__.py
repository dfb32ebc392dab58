"""Quantised checkpoints: a module for each `quant_method`, which runs a checkpoint's own values.

Each has the `SCHEME` of `quantize=` that changes nothing, the `K_BLOCK` columns that share a scale, `check(settings)`,
`keys(name)`, the stored tensors that stand for a weight, and `weight(*tensors)`, which packs them.
"""

from types import ModuleType
from typing import Any

from warploom.models.importers import fp8
from warploom.models.spec import unsupported

IMPORTERS = {"fp8": fp8}


def find_importer(config: Any) -> ModuleType | None:
    if not (given := getattr(config, "quantization_config", None)):
        return None
    settings = given if isinstance(given, dict) else given.to_dict()
    settings = {key: value.lower() if isinstance(value, str) else value for key, value in settings.items()}
    if (method := settings.get("quant_method")) not in IMPORTERS:
        raise unsupported(f"a quantization_config whose quant_method is {method!r}", map(repr, IMPORTERS))
    IMPORTERS[method].check(settings)
    return IMPORTERS[method]
