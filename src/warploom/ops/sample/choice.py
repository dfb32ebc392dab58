"""How one row is sampled, as the bytes that the kernel reads."""

import struct

import torch

# Temperature, top-p, top-k, position and seed, as in kernel.cuh. All zeros is greedy, and a top-k of 0 keeps all.
CHOICE = struct.Struct("<ffiiQ")
WORDS = CHOICE.size // 4
MAX_VOCABULARY = 2**24  # the kernel counts tokens in fp32


def unpack(choices: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The five columns of int32 [rows, WORDS], each [rows, 1]."""
    numbers, longs = choices.view(torch.float32), choices.view(torch.int64)
    return numbers[:, 0:1], numbers[:, 1:2], choices[:, 2:3].long(), choices[:, 3:4].long(), longs[:, 2:3]
