"""FP8 from NVIDIA's Model Optimizer, whose two configuration files each say all that is needed."""

import torch

from warploom.models.importers.eight_bit import ROW, TENSOR, EightBit
from warploom.models.importers.layout import Rule, Settings, everything, excluding, names, one_of

_LAYOUTS = {
    "fp8": EightBit("fp8", torch.float8_e4m3fn, [TENSOR], static=True),
    "fp8_per_channel_per_token": EightBit("fp8", torch.float8_e4m3fn, [ROW]),
}


def rules(settings: Settings) -> list[Rule]:
    settings = {**(settings.get("quantization") or {}), **settings}
    layout = _LAYOUTS[one_of(settings, "quant_algo", among=_LAYOUTS)]
    return [excluding(names(settings, "exclude_modules", "ignore")), everything(layout)]
