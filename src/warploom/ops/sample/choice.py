"""How one row is sampled, as the bytes that the kernel reads."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

# The fields of Choices, as in row.cuh. All zeros is greedy: a top-k of 0 keeps all, and a penalty of 0 is none.
CHOICE = struct.Struct("<ffiiQfi")
WORDS = CHOICE.size // 4
MAX_VOCABULARY = 2**24  # the kernel counts tokens in fp32
BYTE_BITS = 8
MASK_BITS = 32  # token t is bit t % 32 of a mask's word t // 32, which is set if the token is allowed

# The fields of Adjustments, as in adjust.cuh. They follow a row's choice, and all zeros leaves the row alone.
ADJUSTMENT = struct.Struct("<ifiifi")
ADJUSTED_WORDS = WORDS + ADJUSTMENT.size // 4
NONE = -1  # in place of a row of offsets or masks

MOST_TOP = 20
SCORE_WORDS = 1 + 2 * MOST_TOP  # a token's logprob in fp32, and then the likeliest tokens, each followed by its own


class Choices(NamedTuple):
    """Each is [rows, 1]."""

    temperature: Tensor
    top_p: Tensor
    top_k: Tensor
    position: Tensor
    seed: Tensor
    penalty: Tensor
    seen_row: Tensor  # which bitmap holds the tokens that the penalty applies to


class Adjustments(NamedTuple):
    """Each is [rows]."""

    active: Tensor
    margin: Tensor  # how far below the largest a logit may be, which is min-p
    offsets_row: Tensor
    changed_token: Tensor  # whose offset is first replaced
    changed_offset: Tensor
    mask_row: Tensor


def score_words(top: int) -> int:
    return 1 + 2 * top


def unpack_adjustments(adjustments: Tensor) -> Adjustments:
    """Of int32 [rows, ADJUSTED_WORDS - WORDS]."""
    _, margin, _, _, changed_offset, _ = adjustments.view(torch.float32).unbind(1)
    active, _, offsets_row, changed_token, _, mask_row = adjustments.long().unbind(1)
    return Adjustments(active, margin, offsets_row, changed_token, changed_offset, mask_row)


def unpack(choices: Tensor) -> Choices:
    """Of int32 [rows, WORDS]."""
    temperature, top_p, _, _, _, _, penalty, _ = choices.view(torch.float32).split(1, 1)
    _, _, top_k, position, _, _, _, seen_row = choices.long().split(1, 1)
    return Choices(temperature, top_p, top_k, position, choices.view(torch.int64)[:, 2:3], penalty, seen_row)
