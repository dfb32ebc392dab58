"""The experts of gpt-oss, in blocks of 32 e2m1 values that each have a power of two for a scale."""

import torch

from warploom.formats.api import QuantizedWeight, unwrap
from warploom.formats.chunks import refuse
from warploom.formats.format import Shape
from warploom.formats.packed import PackedWeight
from warploom.models.importers.layout import Layout, Role, Rule, Settings, Tensors, everything, excluding, names
from warploom.runtime.integers import ceil_div

GROUP = 32
_E8M0_NAN = 255


class Mxfp4(Layout):
    scheme = "mxfp4"

    def roles(self, shape: Shape) -> dict[str, Role]:
        blocks = *shape[:-1], ceil_div(shape[-1], GROUP)
        return {
            "weight_blocks": Role([torch.uint8], [(*blocks, GROUP // 2)]),
            "weight_scales": Role([torch.uint8, torch.float8_e8m0fnu], [blocks]),
        }

    def check(self, tensors: Tensors, shape: Shape) -> None:
        role = list(self.roles(shape))[1]
        refuse(role, tensors[role].view(torch.uint8), lambda chunk: chunk == _E8M0_NAN, "which stands for NaN")

    def pack(self, tensors: Tensors, shape: Shape) -> PackedWeight:
        values, scales = (tensors[role] for role in list(self.roles(shape))[:2])
        data = values.reshape(*shape[:-1], -1).view(torch.int32)
        return unwrap(QuantizedWeight(data, scales, self.scheme)).narrow(-1, 0, shape[-1])


def rules(settings: Settings) -> list[Rule]:
    return [excluding(names(settings, "modules_to_not_convert")), everything(Mxfp4())]
