"""Offsets past 2^31 elements, on a GPU. On the CPU the same tests run small."""

import pytest
import torch
from lstm import lstm_oracle
from operator_cases import CASES, assert_near, names
from traps import assert_accurate, fenced

import warploom as wl

pytestmark = pytest.mark.heavy


@pytest.fixture
def far(device):
    yield 2**31 if device == "cuda" else 2**22
    torch.cuda.empty_cache()  # for the processes that share the card


def test_a_last_row_that_lies_far_from_the_first(device, far):
    """Its index and its stride both fit in 32 bits."""
    arena = torch.empty(far + 2**20, dtype=torch.int16, device=device)
    for name in names("weights", "route", "grouped_linear", "moe", "conv2d", "sparse_conv3d"):
        case = CASES[name](device)
        x, *rest = case.given
        pitch = (far // (len(x) - 1) // 1024 + 1) * 1024
        apart = arena.view(x.dtype).as_strided(x.shape, (pitch, *x.stride()[1:])).copy_(x)
        assert_near(case.function(apart, *rest), case(), name)


def test_an_lstms_gates(device, far):
    (stock, ours), steps, tail = lstm_oracle.pair(device, 64, 64), 33, slice(-5, None)
    x = lstm_oracle.normal(stock, steps, far // (steps * 4 * 64) + 9, 64)
    got, last = lstm_oracle.flat(ours(x)), x[:, tail].contiguous()
    theirs = lstm_oracle.flat(stock(last))
    for part, *right in zip(got, theirs, lstm_oracle.flat(stock.double()(last.double())), strict=True):
        assert_accurate(part[:, tail], *right)


def test_a_voxel_maps_table(device, far):
    """On a diagonal, the last of 4,096 taps finds the voxel that is 8 further on. Only that tap has weights."""
    count = far // 4095 + 9 if device == "cuda" else 20
    coordinates = torch.arange(count, device=device)[:, None] * torch.tensor([0, 1, 1, 1], device=device)
    features = fenced(count, 64, device=device)
    weight = features.new_zeros(64, 16, 16, 16, 64).movedim(4, 1)
    weight[..., -1, -1, -1].fill_diagonal_(1)
    got = wl.sparse_conv3d(features, wl.voxel_map(coordinates, 16), weight)
    assert torch.equal(got[:-8], features[8:]) and not got[-8:].any()
