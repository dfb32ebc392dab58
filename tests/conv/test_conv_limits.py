"""Calls at the edge of what the kernels can count or assume."""

import pytest
import torch
from conv_oracle import HALF, operator, whole
from test_kernels_compile import empty

import warploom as wl
from warploom.runtime.plan import dry_run
from warploom.runtime.target import H100


def kernels_of(*shape):
    """For a weight of this shape, over an image as large as its window."""
    with dry_run(H100, every_size=False) as kernels:
        result = wl.conv2d(empty(1, *shape[1:], dtype=HALF), empty(*shape, dtype=HALF))
    assert result.shape == (1, shape[0], 1, 1)
    return kernels


@pytest.mark.parametrize(
    ("fits", "overflows"),
    [
        ((1, 1, 33_000_000, 1), (1, 1, 70_000_000, 1)),
        ((1, 1, 1, 33_000_000), (1, 1, 1, 300_000_000)),
        ((1, 9, 5700, 5700), (1, 9, 8200, 8200)),
        ((2**19, 1, 50, 50), (2**20, 1, 50, 50)),
        ((1, 2**30 - 2**15, 1, 1), (1, 2**30 + 8, 1, 1)),
    ],
    ids=["tall", "wide", "square", "many filters", "many channels"],
)
def test_a_weight_that_pads_beyond_32_bits_is_left_to_pytorch(fits, overflows):
    assert kernels_of(*fits) and not kernels_of(*overflows)


@pytest.mark.parametrize("out_scale", [0.0, -0.5, float("nan")])
def test_out_scale_must_be_positive_after_a_good_call_too(device, out_scale):
    x, weight = whole(device, 2, 64, 5, 5, dtype=torch.int8), whole(device, 16, 64, 1, 1, dtype=torch.int8)
    operator(x, weight, activation="relu", out_dtype=torch.int8, out_scale=0.5)
    with pytest.raises(ValueError, match=f"out_scale is {out_scale}, but must be positive"):
        operator(x, weight, activation="relu", out_dtype=torch.int8, out_scale=out_scale)
