"""Results against nn.LSTM's."""

import math

import pytest
import torch
from lstm_oracle import check, flat, normal, packed, pair, same, state
from traps import fenced

import warploom as wl
from warploom.ops import dispatch
from warploom.ops.lstm import api
from warploom.ops.lstm.tiling import Tiling
from warploom.runtime.launch import RunnerCache


@pytest.fixture
def force(monkeypatch):
    """So many sequences to a gang, or with None a cell kernel at each step."""

    def force(columns):
        monkeypatch.setattr(dispatch, "_cache", RunnerCache())
        monkeypatch.setattr(api, "choose", lambda sizes, device: columns and Tiling(sizes, columns))

    return force


@pytest.fixture(params=[8, None], ids=["resident", "stepwise"])
def each_path(request, force):
    force(request.param)


@pytest.mark.parametrize("given", [False, True], ids=["zeros", "given"])
@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"batch_first": True}, {"num_layers": 3, "bidirectional": True}], ids=str
)
def test_options_and_initial_states(device, each_path, options, given):
    stock, ours = pair(device, 64, 64, **options)
    x = normal(stock, 11, 13, 64)
    hx = state(stock, 11 if stock.batch_first else 13) if given else None
    kept = [tensor.clone() for tensor in (x, *(hx or ()))]
    y, _ = check(stock, ours, x, hx)
    assert y.stride() == stock(x)[0].stride() and all(map(torch.equal, kept, (x, *(hx or ()))))


@pytest.mark.parametrize("batch_first", [False, True])
def test_unbatched(device, batch_first):
    stock, ours = pair(device, 64, 64, num_layers=2, batch_first=batch_first)
    check(stock, ours, normal(stock, 9, 64))
    check(stock, ours, normal(stock, 1, 64), state(stock))


@pytest.mark.parametrize(
    "lengths", [[9, 9, 7, 4, 4, 4, 2, 1, 1, 1], [3, 12, 1, 7, 12, 5, 2, 9, 4, 4, 8], [5], [256, 2, 255]], ids=len
)
def test_packed_sequences(device, each_path, lengths):
    stock, ours = pair(device, 64, 64, num_layers=2, bidirectional=True, batch_first=True)
    x = packed(stock, lengths, enforce_sorted=lengths == sorted(lengths, reverse=True))
    for hx in None, state(stock, len(lengths)):
        y, _ = check(stock, ours, x, hx)
        assert all(mine is given for mine, given in zip(y[1:], x[1:], strict=True))


def test_packings_of_one_shape_are_told_apart(device):
    stock, ours = pair(device, 64, 64, bidirectional=True)
    for lengths in [6, 3, 3], [6, 5, 1]:
        check(stock, ours, packed(stock, lengths))


@pytest.mark.parametrize(("hidden", "dtype"), [(1, torch.float16), (37, torch.bfloat16), (50, torch.float16)], ids=str)
def test_sizes_that_fill_no_block(device, each_path, hidden, dtype):
    stock, ours = pair(device, 5, hidden, dtype, bidirectional=True)
    check(stock, ours, normal(stock, 7, 19, 5), state(stock, 19))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("hidden", "batch", "columns"),
    [(512, 70, 16), (1024, 70, 32), (1024, 130, 64), (1500, 20, 32), (2048, 17, 16), (2200, 3, None)],
)
def test_large_layers_with_more_jobs_than_teams(force, hidden, batch, columns):
    force(columns)
    stock, ours = pair("cuda", 64, hidden, bidirectional=True)
    x, hx = normal(stock, 21, batch, 64), state(stock, batch)
    expected = check(stock, ours, x, hx)
    assert all(same(ours(x, hx), expected) for _ in range(10))


def test_strided_and_misaligned_arguments(device):
    stock, ours = pair(device, 64, 64)
    x, (h, c) = normal(stock, 6, 5, 64), state(stock, 5)
    shifted = normal(stock, h.numel() + 1)[1:].view_as(h).copy_(h)
    assert same(ours(torch.cat([x, x], -1)[..., 64:], (shifted, c.mT.contiguous().mT)), ours(x, (h, c)))


def test_weights_may_be_misaligned(device, each_path):
    stock, ours = pair(device, 64, 64)
    x = normal(stock, 6, 5, 64)
    ours(x)  # so that a remembered plan is in play
    for weight in ours.weight_hh_l0, ours.bias_hh_l0:
        weight.data = fenced(*weight.shape, dtype=weight.dtype, device=device, shift=1).copy_(weight)
    check(stock, ours, x)


def test_a_nan_stays_in_its_sequence(device, each_path):
    stock, ours = pair(device, 64, 64)
    x, (h, c) = normal(stock, 8, 5, 64), state(stock, 5)
    clean = flat(ours(x, (h, c)))
    x[3, 1, 0] = c[0, 2, 6] = c[0, 3, 7] = math.nan  # the low half of a word, and the high
    exact = stock.to("cpu", torch.float64)(x.cpu().double(), (h.cpu().double(), c.cpu().double()))
    for got, theirs, right in zip(flat(ours(x, (h, c))), flat(exact), clean, strict=True):
        assert torch.equal(got.isnan().cpu(), theirs.isnan()) and 0 < got.isnan().sum() < got.numel()
        assert torch.equal(got[~got.isnan()], right[~got.isnan()])


@pytest.mark.parametrize("scale", [1e-6, 1e4])
def test_tiny_and_saturating_inputs(device, each_path, scale):
    stock, ours = pair(device, 5, 37, torch.bfloat16, bias=False, bidirectional=True)
    check(stock, ours, scale * normal(stock, 7, 19, 5))


def test_an_empty_batch(device):
    stock, ours = pair(device, 64, 64, num_layers=2, bidirectional=True)
    before = wl.stats()
    for hx in None, state(stock, 0):
        assert [part.shape for part in flat(ours(normal(stock, 5, 0, 64), hx))] == [(5, 0, 128), (4, 0, 64), (4, 0, 64)]
    assert wl.stats() == before


def test_the_reference_is_exact_in_fp64():
    stock, ours = pair("cpu", 6, 10, torch.float64, num_layers=2, bidirectional=True)
    x, hx = packed(stock, [2, 5, 3]), state(stock, 3)
    torch.testing.assert_close(flat(ours(x, hx)), flat(stock(x, hx)), rtol=0, atol=1e-14)
